"""Reads an OPUS-MT model. Its two vocabularies, if it has two, become one."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import CheckpointError, OptionError
from fsdp_mt.interop.framing import EOS, PAD, SPECIALS, UNK
from fsdp_mt.interop.hf.hf_files import load_model, load_tokenizer
from fsdp_mt.interop.marian import marian_layout
from fsdp_mt.interop.pretrained_model import Original, PretrainedModel, name_rows

_TARGET_TOKEN = re.compile(r">>(\w+)<<")
_FILES = ("vocab.json", "source.spm", "target.spm")
# A symbol that Marian lacks, such as <s>, gets the row of <unk>, and a logit so much lower.
_NEVER = -30.0


class MarianModel(Original):
    """`directions` overrule those that the tokenizer names."""

    def __init__(self, source: str, config: dict[str, Any], directions: Sequence[Pair]) -> None:
        self._source, self._start = source, config["decoder_start_token_id"]
        self._options = marian_layout.from_config(config)
        self._tokenizer = tokenizer = load_tokenizer(source, _FILES)
        if not hasattr(tokenizer, "spm_target"):
            raise CheckpointError(
                f"{source} has a {type(tokenizer).__name__}, and only Marian's own is read."
            )
        self._targets = [m[1] for m in map(_TARGET_TOKEN.fullmatch, tokenizer.encoder) if m]
        self._pairs = self._checked(directions or self._named_directions())
        self._languages = list(dict.fromkeys([*itertools.chain(*self._pairs), *self._targets]))
        self.marked_languages = self._targets or self._languages

        is_shared = config["share_encoder_decoder_embeddings"]
        target = tokenizer.target_encoder if tokenizer.separate_vocabs else tokenizer.encoder
        self._theirs = [
            self._by_id(tokenizer.encoder, config["vocab_size"]),
            self._by_id(target, config["vocab_size" if is_shared else "decoder_vocab_size"]),
        ]
        if self._theirs[0] != self._theirs[1]:
            self._options["share_all_embeddings"] = False
        for symbol, name in ((EOS, "eos_token_id"), (PAD, "pad_token_id")):
            if config[name] != (number := self._theirs[1].index(symbol)):
                raise CheckpointError(
                    f"The {name} of {source} is {config[name]}, but its tokenizer gives {symbol} "
                    f"the id {number}. Save the model with its own tokenizer."
                )
        tokens = (f"__{code}__" for code in self._languages)
        self._symbols = list(dict.fromkeys(itertools.chain(SPECIALS, *self._theirs, tokens)))
        self._rows = [self._rows_in(side) for side in self._theirs]
        known = set(self._theirs[1])
        self._shift = torch.tensor([0 if each in known else _NEVER for each in self._symbols])
        self._model = load_model(source)

    def _named_directions(self) -> list[Pair]:
        """A name may be a list, like "fi+et", or a group, like "mul"."""
        sources, targets = (
            [re.sub(r"\W", "_", code) for code in re.findall(r"[^+\s]+", str(name or ""))]
            for name in (self._tokenizer.source_lang, self._tokenizer.target_lang)
        )
        pairs = list(map(Pair._make, itertools.product(sources, self._targets or targets)))
        if not pairs:
            raise OptionError(
                f"The tokenizer of {self._source} doesn't name its languages. Give the directions "
                "with --langs, like --langs en-de."
            )
        return [pair for pair in pairs if pair.source != pair.target] or pairs

    def _checked(self, pairs: Sequence[Pair]) -> Sequence[Pair]:
        lacking = {pair.target for pair in pairs}.difference(self._targets)
        if lacking and self._targets:
            raise OptionError(
                f"{self._source} has no token for the target language {min(lacking)}. It has "
                f"those of {', '.join(self._targets)}."
            )
        return pairs

    def _by_id(self, vocabulary: Mapping[str, Any], rows: int) -> list[str]:
        """In our spelling."""
        symbols: list[str | None] = [None] * rows
        for symbol, row in vocabulary.items():
            if not isinstance(row, int) or not 0 <= row < rows or symbols[row] is not None:
                raise CheckpointError(
                    f"The tokenizer of {self._source} gives {symbol!r} the id {row!r}, which is "
                    f"not a free one of the model's {rows:,} rows. Save the model with its own "
                    "tokenizer."
                )
            match = _TARGET_TOKEN.fullmatch(symbol)
            symbols[row] = f"__{match[1]}__" if match else symbol
        if absent := [symbol for symbol in (PAD, EOS, UNK) if symbol not in vocabulary]:
            raise CheckpointError(f"The vocabulary of {self._source} has no {absent[0]}.")
        if (unnamed := symbols.count(None)) > rows / 4:
            raise CheckpointError(
                f"The tokenizer of {self._source} has no token for {unnamed:,} of the model's "
                f"{rows:,} rows. Save the model with its own tokenizer."
            )
        named = iter(name_rows([*SPECIALS, *(x for x in symbols if x not in SPECIALS)])[4:])
        return [str(symbol) if symbol in SPECIALS else next(named) for symbol in symbols]

    def _rows_in(self, theirs: list[str]) -> Tensor:
        ids = {symbol: number for number, symbol in enumerate(theirs)}
        return torch.tensor([ids.get(symbol, ids[UNK]) for symbol in self._symbols])

    def published(self) -> PretrainedModel:
        sides = (self._tokenizer.spm_source, self._tokenizer.spm_target)
        subwords = Subwords(*(side.serialized_model_proto() for side in sides))
        weights = self._model.state_dict()
        return PretrainedModel(
            options=self._options,
            weights=marian_layout.from_weights(weights, self._options, self._rows, self._shift),
            source_symbols=self._symbols,
            target_symbols=self._symbols,
            subword_model=subwords.model,
            settings={
                "langs": self._languages,
                "encoder_langtok": "tgt" if self._targets else None,
                "decoder_langtok": False,
            },
            directions=list(map(str, self._pairs)),
            hf_tokenizer=type(self._tokenizer).__name__,
            target_subword_model=subwords.target_model,
            hf_symbols=self._theirs,
        )

    def encode(self, text: str, language: str) -> list[int]:
        marked = f">>{language}<< {text}" if self._targets else text
        found = self._tokenizer(marked)["input_ids"]
        return [self._symbols.index(self._theirs[0][number]) for number in found]

    def logits(self, source: Tensor, target: Tensor) -> Tensor:
        source, target = self._rows[0][source], self._rows[1][target]
        target[:, 0] = self._start if self._options["starts_from_pad"] else target[:, 0]
        found = self._model(input_ids=source, decoder_input_ids=target).logits
        return found[..., self._rows[1]] + self._shift
