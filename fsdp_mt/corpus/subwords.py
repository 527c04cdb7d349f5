"""A sentencepiece model, or one for the sources and one for the targets."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from fsdp_mt.errors import DataError, OptionError

_SPACE = "\u2581"  # as sentencepiece writes it
_MARK = re.compile(r"(<(unk|tag:\w+|pad|/?s)>|__\w+__|madeupword\d+)\Z")


class TooFewPiecesError(OptionError):
    def __init__(self, vocab_size: int, needed: int) -> None:
        super().__init__(
            f"--vocab-size {vocab_size} is too small for this text's characters and the 256 bytes. "
            f"Give at least {needed}."
        )
        self.needed = needed


class Subwords:
    """It encodes sources, and its `target` encodes targets. Only OPUS-MT has a model for each."""

    def __init__(self, model: bytes, target_model: bytes | None = None) -> None:
        self.model, self.target_model = model, None if target_model == model else target_model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._target = Subwords(self.target_model) if self.target_model else None

    @property
    def target(self) -> "Subwords":
        return self._target or self

    @property
    def sides(self) -> list["Subwords"]:
        """Itself, and then the target's if that is another. Only `decode` uses both."""
        return [self, self._target] if self._target else [self]

    @classmethod
    def load(cls, path: Path) -> "Subwords":
        try:
            subwords = cls(path.read_bytes())
            if subwords.model:
                return subwords
        except RuntimeError:
            pass
        raise DataError(f"{path} is not a sentencepiece model. Give --spm its .model file.")

    @classmethod
    def load_both(cls, path: Path) -> "Subwords":
        """What `save` has written."""
        source, beside = cls.load(path), target_file(path)
        return cls(source.model, cls.load(beside).model) if beside.is_file() else source

    def save(self, path: Path) -> None:
        path.write_bytes(self.model)
        if self.target_model:
            target_file(path).write_bytes(self.target_model)

    @classmethod
    def train(cls, sentences: Iterable[str], vocab_size: int, characters: str = "") -> "Subwords":
        """A model of at most `vocab_size` pieces that can spell any text, and changes none.

        Args:
            characters: each gets a piece, whether or not the sentences have it.
        """
        model = io.BytesIO()
        sentencepiece.set_random_generator_seed(1)
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=map(_without_tabs, sentences),
                model_writer=model,
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                normalization_rule_name="identity",  # the default would lose no-break spaces
                byte_fallback=True,
                split_digits=True,
                required_chars=characters,
                bos_id=0,  # these four as in fairseq
                pad_id=1,
                eos_id=2,
                unk_id=3,
                minloglevel=2,
            )
        except RuntimeError as error:
            if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
                raise TooFewPiecesError(vocab_size, int(needed[1])) from error
            raise DataError(f"Can't train {vocab_size} subwords on this text: {error}") from error
        return cls(model.getvalue())

    def proto(self) -> Any:
        """A copy of the model as sentencepiece's `ModelProto`, which `of_proto` takes back."""
        from sentencepiece import sentencepiece_model_pb2

        return sentencepiece_model_pb2.ModelProto.FromString(self.model)

    @classmethod
    def of_proto(cls, proto: Any) -> "Subwords":
        proto.trainer_spec.vocab_size = len(proto.pieces)
        return cls(proto.SerializeToString())

    def with_pieces(self, pieces: Iterable[str] | Mapping[str, float]) -> "Subwords":
        """The model with these after its own. Without scores, they are as unlikely as any."""
        proto = self.proto()
        if not isinstance(pieces, Mapping):
            pieces = dict.fromkeys(pieces, min(piece.score for piece in proto.pieces))
        for piece, score in pieces.items():
            proto.pieces.add(piece=piece, score=score)
        return Subwords.of_proto(proto) if pieces else Subwords(self.model)

    def verbatim(self) -> "Subwords":
        """For the text of pieces, which is normalized already and carries its spaces."""
        proto = self.proto()
        spec = proto.normalizer_spec
        spec.precompiled_charsmap = b""
        spec.add_dummy_prefix = spec.remove_extra_whitespaces = False
        return Subwords.of_proto(proto)

    def characters(self, lines: Iterable[str]) -> set[str]:
        """Those of the lines, once the model has normalized them."""
        return set().union(*(self._processor.normalize(_without_tabs(line)) for line in lines))

    def lost_characters(self, lines: Sequence[str]) -> dict[int, str]:
        """The characters that normalization drops or makes a space, for each line that has any."""
        lost = "".join(filter(self._loses, set("".join(lines))))
        if not lost:
            return {}
        found = map(re.compile(f"[{re.escape(lost)}]").findall, lines)
        return {row: "".join(characters) for row, characters in enumerate(found) if characters}

    def _loses(self, character: str) -> bool:
        if character.isspace() or character == _SPACE:
            return False
        # Digits, because nothing is composed with them.
        return self._processor.normalize(f"0{character}0").replace(_SPACE, "") == "00"

    def pieces(self) -> list[str | None]:
        """The piece of each number, or None for one that doesn't stand for text."""
        processor = self._processor
        return [
            None if processor.is_control(n) or processor.is_unknown(n) else processor.id_to_piece(n)
            for n in range(len(processor))
        ]

    def byte_values(self) -> dict[int, int]:
        """The byte of each number that spells unknown characters. Some models have none."""
        numbers = filter(self._processor.is_byte, range(len(self._processor)))
        return {number: int(self._processor.id_to_piece(number)[1:-1], 16) for number in numbers}

    def encode(self, lines: Sequence[str]) -> list[list[str]]:
        """The pieces of each line. Text that the model can't spell is a piece of its own."""
        return self._processor.encode(list(map(_without_tabs, lines)), out_type=str)

    def encode_line(self, line: str) -> list[str]:
        """As `encode`, which starts threads for each call."""
        return self._processor.encode(_without_tabs(line), out_type=str)

    def encode_as_numbers(self, lines: Sequence[str]) -> list[list[int]]:
        """On one thread, for callers that share the cores out themselves."""
        return self._processor.encode(list(map(_without_tabs, lines)), num_threads=1)

    def decode(self, pieces: Sequence[str]) -> str:
        """One line of text, without the symbols that are no text, such as language tokens."""
        if self._target:  # OPUS-MT's vocabulary also has text that the targets' model lacks
            kept = [piece for piece in pieces if self._target._has(piece) or not _MARK.match(piece)]
            text = self._target._joined(kept).replace(_SPACE, " ").strip(" ")
        else:
            text = self._joined([piece for piece in pieces if len(piece) == 1 or self._has(piece)])
        return re.sub(r"[\0\r\n]", " ", text)  # our readers refuse a file that has a NUL

    def _joined(self, pieces: list[str]) -> str:
        return self._processor.decode_pieces(pieces) if pieces else ""

    def _has(self, piece: str) -> bool:
        return self._processor.piece_to_id(piece) != self._processor.unk_id()


def target_file(path: Path) -> Path:
    """Where the targets' model lies, if the sources' is at `path`."""
    return path.with_name(f"target.{path.name}")


def _without_tabs(line: str) -> str:
    return "" if line.isspace() else line.replace("\t", " ").strip(" \r\n")
