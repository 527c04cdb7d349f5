"""Checks the phrases that `--constraints` makes a translation hold."""

import logging
from typing import Any

from fairseq.data import Dictionary
from torch import Tensor

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import OptionError

logger = logging.getLogger(__name__)

_WORD_START = "\u2581"


def encode_phrase(
    dictionary: Dictionary, subwords: Subwords, phrase: str, **options: Any
) -> Tensor:
    """As `encode_line`, but a phrase that would hold <unk> is split into the model's subwords."""
    if any(word not in dictionary for word in phrase.split()):
        is_split = _WORD_START in phrase
        text = phrase.replace(" ", "").replace(_WORD_START, " ") if is_split else phrase
        phrase = " ".join(subwords.encode([text])[0])
    return dictionary.encode_line(phrase, **options)


def check_constraints(generator: Any, packed: Tensor | None, width: int, given: int) -> None:
    """Refuse those with which fairseq's search would end in a failed assertion.

    Args:
        packed: a row for each sentence, with its number of phrases, and then the phrases' tokens
            with a zero after each phrase.
        width: that of the batch's sources.
        given: the number of tokens that each translation must start with.
    """
    is_constrained = getattr(getattr(generator, "search", None), "supports_constraints", False)
    if packed is None:
        if is_constrained:
            raise OptionError(
                "--constraints needs phrases, and binarized data has none. Give them to "
                "fairseq-interactive after tabs, or in Python as inference_step_args."
            )
        return
    if not is_constrained:
        raise OptionError('Constraints need their search. Add constraints="ordered".')
    phrases = packed[:, 1:]
    needed = int(phrases.count_nonzero(dim=1).max()) + given
    limit = min(int(generator.max_len_a * width + generator.max_len_b), generator.max_len - 1)
    if needed > limit:
        raise OptionError(
            f"A sentence's constraints need {needed} tokens, but a translation may have only "
            f"{limit}. Raise --max-len-b, or give fewer."
        )
    if phrases.eq(generator.unk).any():
        logger.warning("A constraint has a word that the model lacks, and asks for <unk> instead.")


def check_search(args: Any, has_allowed_tokens: bool) -> None:
    """fairseq takes the first search that the options name, and drops the constraints."""
    searches = {
        "--sampling": getattr(args, "sampling", False),
        "--diverse-beam-groups": getattr(args, "diverse_beam_groups", -1) > 0,
        "--match-source-len": getattr(args, "match_source_len", False),
        "--diversity-rate": getattr(args, "diversity_rate", -1) > -1,
        "--score-reference": getattr(args, "score_reference", False),
        "--constraints": getattr(args, "constraints", None),
        "prefix_allowed_tokens_fn": has_allowed_tokens,
    }
    named = [name for name, is_on in searches.items() if is_on]
    if len(named) > 1 and (searches["--constraints"] or has_allowed_tokens):
        raise OptionError(f"{named[-1]} can't be combined with {named[0]}. Drop one of them.")
