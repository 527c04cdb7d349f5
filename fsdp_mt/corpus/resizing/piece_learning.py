"""Learns more pieces for a sentencepiece model, each of which joins some of its own.

sentencepiece can't go on from a model. So each old piece is written as one stand-in character, and
sentencepiece is trained on that text. For BPE, that is the same as going on with the merges.
"""

import collections
import functools
import io
import itertools
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sentencepiece

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import OptionError

_SPACE = "\u2581"
_FIRST_STAND_IN = 0x20000  # sentencepiece gives no character from here on a meaning of its own
_SURPLUS = 1.5  # because some candidates are turned down
_MARGIN = 0.1  # by which a unigram piece's score at least beats the sum of its parts'

_Word = tuple[str, ...]


def learn_pieces(
    subwords: Subwords,
    lines: Sequence[str],
    count: int,
    new_characters: set[str],
    old_lines: Sequence[str],
) -> dict[str, float]:
    """Up to `count` pieces for the lines, with their scores, the most useful first.

    Args:
        subwords: it has a piece for each of the `new_characters` already.
        old_lines: text whose segmentation must stay, but where it has one of those characters.
    """
    proto = subwords.proto()
    kind = proto.trainer_spec.ModelType.Name(proto.trainer_spec.model_type).lower()
    if kind not in ("unigram", "bpe") or proto.trainer_spec.treat_whitespace_as_suffix:
        raise OptionError(
            "--new-pieces needs a unigram or a BPE model that marks the starts of words. This "
            "model's subwords are of another kind."
        )
    words = collections.Counter(
        word for pieces in subwords.encode(lines) for word in _words(pieces, new_characters)
    )
    if not (count := min(count, sum(map(len, words)))):
        return {}
    candidates = _scored(_train(words, kind, round(count * _SURPLUS)), proto, kind)
    candidates = _sparing(subwords, candidates, new_characters, old_lines)
    # A piece can lose to shorter ones, or lack one on the way to it.
    splits = subwords.with_pieces(candidates).verbatim().encode(list(candidates))
    reached = (piece for piece, split in zip(candidates, splits, strict=True) if split == [piece])
    return {piece: candidates[piece] for piece in itertools.islice(reached, count)}


def _words(pieces: Sequence[str], new_characters: set[str]) -> Iterator[_Word]:
    """The runs of letters that have several pieces. Digits and punctuation join nothing."""
    runs: list[list[str]] = [[]]
    for piece in pieces:
        if piece.startswith(_SPACE) or not _is_of_letters(piece):
            runs.append([])
        if _is_of_letters(piece):
            runs[-1].append(piece)
    letters = "".join(itertools.chain(*runs)).replace(_SPACE, "")
    is_new_script = 2 * sum(map(new_characters.__contains__, letters)) > len(letters)
    # Amid a new script, a word in an old one is a quotation, and belongs to the old languages.
    wanted = (run for run in runs if not (is_new_script and new_characters.isdisjoint(run)))
    return (tuple(run) for run in wanted if len(run) > 1)


@functools.lru_cache(2**16)
def _is_of_letters(piece: str) -> bool:
    """With marks, and the joiners that some scripts have within words."""
    categories = map(unicodedata.category, piece.removeprefix(_SPACE))
    return all(category[0] in "LM" or category == "Cf" for category in categories)


def _train(words: collections.Counter[_Word], kind: str, count: int) -> list[tuple[_Word, float]]:
    """The parts of each candidate, and its log-probability if the model is a unigram one."""
    parts = sorted({piece for word in words for piece in word})
    stand_ins = {piece: chr(point) for point, piece in enumerate(parts, _FIRST_STAND_IN)}
    rows = []
    for word, uses in words.items():
        text = "".join(stand_ins[piece] for piece in word)
        # The unigram trainer considers only what comes before two different characters.
        rows += [f"{text} .\t1", *[f"{text}\t{uses - 1}"] * (uses > 1)]
    model = io.BytesIO()
    sentencepiece.set_random_generator_seed(1)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(rows),
        input_format="tsv",
        model_writer=model,
        model_type=kind,
        vocab_size=4 + len(parts) + count,  # with <unk>, and three pieces for " ."
        hard_vocab_limit=False,
        character_coverage=1,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        split_by_unicode_script=False,
        max_sentence_length=2**20,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return [
        (tuple(parts[ord(stand_in) - _FIRST_STAND_IN] for stand_in in each.piece), each.score)
        for each in Subwords(model.getvalue()).proto().pieces[1:]
        if len(each.piece) > 1 and "." not in each.piece
    ]


def _scored(found: Sequence[tuple[_Word, float]], proto: Any, kind: str) -> dict[str, float]:
    """On the old model's scale. BPE makes every old merge before any new one."""
    old = {each.piece: each.score for each in proto.pieces}
    lowest, scores = min(old.values()), dict[str, float]()
    for rank, (parts, score) in enumerate(found, 1):
        if (piece := "".join(parts)) not in old:
            least = sum(old.get(part, lowest) for part in parts) + _MARGIN
            scores.setdefault(piece, lowest - rank if kind == "bpe" else max(score, least))
    return scores


def _sparing(
    subwords: Subwords,
    candidates: dict[str, float],
    new_characters: Collection[str],
    lines: Sequence[str],
) -> dict[str, float]:
    """The candidates without those that the lines would use. Others may then take their place."""
    risky = {piece for piece in candidates if not any(map(new_characters.__contains__, piece))}
    while lines and risky:
        splits = subwords.with_pieces(candidates).encode(lines)
        used = [risky.intersection(pieces) for pieces in splits]
        lines, dropped = list(itertools.compress(lines, used)), set().union(*used)
        candidates = {piece: score for piece, score in candidates.items() if piece not in dropped}
    return candidates
