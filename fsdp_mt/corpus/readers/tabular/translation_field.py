"""The `translation` field, in which Hugging Face's data sets keep their sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

FIELD = "translation"


def labelled_texts(record: Mapping[str, Any]) -> tuple[tuple[str, ...], Sequence[Any]]:
    """The labels and values in that field if the record has one, and else the record's own."""
    inner = record.get(FIELD)
    texts = inner if isinstance(inner, dict) else record
    languages, sentences = texts.get("language"), texts.get(FIELD)
    # Two lists, where the rows of a data set have different languages.
    if (
        isinstance(languages, list)
        and isinstance(sentences, list)
        and len(languages) == len(sentences)
    ):
        return tuple(map(str, languages)), sentences
    return tuple(texts), tuple(texts.values())
