"""The language tokens of an NLLB tokenizer that has no tokenizer.json.

Its sentencepiece model lacks them. transformers 5 then overlooks special_tokens_map.json, and it
numbers <mask> before the languages, whereas NLLB-200 has it after them.
"""

import json
import logging
from typing import Any

from packaging.version import Version
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

from fsdp_mt.errors import CheckpointError
from fsdp_mt.interop.hf.hf_files import find_file

logger = logging.getLogger(__name__)

_MASK = "<mask>"
_LISTS = ("extra_special_tokens", "additional_special_tokens")
_PUBLISHED_SYMBOLS = 256_001


def missing_options(tokenizer: Any, source: str, saved_by: str | None) -> dict[str, Any]:
    """Those with which to load the tokenizer again, or none if its files have given each id.

    Args:
        saved_by: the version of transformers in the model's config.
    """
    if not type(tokenizer).__name__.startswith("Nllb") or find_file(source, "tokenizer.json"):
        return {}
    settings, special = (_read(source, x) for x in ("tokenizer_config", "special_tokens_map"))
    numbered = {number: token for token, number in _read(source, "added_tokens").items()}
    for number, token in settings.get("added_tokens_decoder", {}).items():
        numbered[int(number)] = _text(token)
    lists = (file.get(key) for file in (settings, special) for key in _LISTS)
    codes = list(map(_text, next(filter(None, lists), ())))
    if not codes and max(numbered, default=0) <= tokenizer.vocab_size:  # which is <mask> at most
        raise CheckpointError(
            f"{source} has no tokenizer.json, and no other file lists its language codes. Add the "
            "model's own tokenizer.json or special_tokens_map.json."
        )
    if not codes or codes[0] in numbered.values():
        return {}

    count = len(FAIRSEQ_LANGUAGE_CODES)
    is_old = tokenizer.vocab_size == _PUBLISHED_SYMBOLS or Version(saved_by or "4").major < 5
    place = count if is_old and codes[:count] == FAIRSEQ_LANGUAGE_CODES else 0
    tokens = dict.fromkeys([*codes[:place], _MASK, *codes[place:]])
    ids = dict(enumerate(tokens, tokenizer.vocab_size))
    logger.warning(
        "%s has no tokenizer.json, so its languages are numbered in the order of their list, with "
        "%s as %d. If translations come in another language, add the model's own tokenizer.json.",
        *(source, codes[0], next(number for number in ids if ids[number] == codes[0])),
    )
    added = {
        number: {"content": token, "special": number in ids, "normalized": False}
        for number, token in (numbered | ids).items()
        if number >= tokenizer.vocab_size
    }
    return {"added_tokens_decoder": added, "extra_special_tokens": codes}


def _read(source: str, name: str) -> dict[str, Any]:
    path = find_file(source, f"{name}.json")
    try:
        return dict(json.loads(path.read_text(encoding="utf-8"))) if path else {}
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is not a JSON object. Fetch it again.") from error


def _text(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
