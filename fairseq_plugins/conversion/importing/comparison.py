"""Checks an import against the model and the tokenizer of transformers that it came from."""

import random
from typing import Any

import torch

from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import CheckpointError
from fsdp_mt.interop.pretrained_model import Original

_SENTENCES = 20
_WORDS = 4
_COMMONEST = 2000  # symbols, of which the sentences are made
# The two libraries break ties between equally likely splits in different ways.
_FEWEST_ALIKE = 15
_TOLERANCE = 1e-3  # of the largest logit


@torch.no_grad()
def compare(original: Original, task: FsdpTranslationTask, model: Any) -> str:
    """Refuse an import that reads or computes something else. Returns what was found."""
    subwords, dictionary, draw = task.subwords, task.source_dictionary, random.Random(0)
    words = dictionary.symbols[dictionary.nspecial : _COMMONEST]
    if subwords:
        words = [subwords.decode([piece]).strip() for piece in words]
    words = [word for word in words if word.isalnum() and not word.startswith("madeupword")]
    alike, gaps, sizes, languages = 0, [], [], original.marked_languages or task.langs
    for _ in range(_SENTENCES):
        text, language = " ".join(draw.choices(words or ["a"], k=_WORDS)), draw.choice(languages)
        pieces = subwords.encode([text])[0] if subwords else text.split()
        tokens = torch.tensor([*map(dictionary.index, pieces), dictionary.eos()])
        direction = task.for_direction(Pair(language, language))
        dataset = direction.build_dataset_for_inference([tokens], [len(tokens)])
        source = dataset.collater([dataset[0]])["net_input"]["src_tokens"]
        own = (tokens[:-1] if original.is_general else source[0]).tolist()
        other = original.encode(text, language)
        if _spelling(own, dictionary) != _spelling(other, dictionary):
            raise CheckpointError(
                f"Nothing was written, as the import failed its check: {text!r} gets the ids "
                f"{own}, and from transformers {other}."
            )
        alike += own == other
        source = source[:, : min(model.max_positions()) - 1]
        target = source.roll(1, dims=1)
        theirs = original.logits(source, target)
        gaps.append((model(source, None, target)[0] - theirs).abs().max())
        sizes.append(theirs.abs().max())

    gap, size = (torch.stack(values).max() for values in (gaps, sizes))
    found = (
        f"{alike} of {_SENTENCES} sentences get the ids that transformers gives them, and logits "
        f"differ by {gap:.1e} at most."
    )
    if alike < _FEWEST_ALIKE or not gap <= _TOLERANCE * size:
        raise CheckpointError(f"Nothing was written, as the import failed its check: {found}")
    return f"Checked: {found}"


def _spelling(tokens: list[int], dictionary: Any) -> str:
    return "".join(dictionary[token] for token in tokens)
