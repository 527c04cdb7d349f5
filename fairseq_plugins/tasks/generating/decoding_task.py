"""The part of `fsdp_translation` that decodes."""

import copy
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from fairseq import search
from fairseq.data import Dictionary, LanguagePairDataset
from fairseq.sequence_scorer import SequenceScorer
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from fairseq_plugins.adapters.generator_adapter import AligningGenerator
from fairseq_plugins.config.nodes import get_option
from fairseq_plugins.tasks.generating.command_options import Caller, check_language_model, settle
from fairseq_plugins.tasks.generating.constraints import (
    check_constraints,
    check_search,
    encode_phrase,
)
from fairseq_plugins.tasks.generating.given_targets import GivenTargets
from fairseq_plugins.tasks.generating.searches import AfterLanguageToken, SourceLengthSearch
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.corpus.tags import tags_among
from fsdp_mt.errors import OptionError
from fsdp_mt.translation.backend import check_tag

logger = logging.getLogger(__name__)

_CONSTRAINED = (search.LexicallyConstrainedBeamSearch, search.PrefixConstrainedBeamSearch)


class DecodingTask(TranslationMultiSimpleEpochTask):
    """fairseq's multilingual task, with all the arguments that other tasks decode with."""

    subword_model: bytes | None = None
    target_subword_model: bytes | None = None  # only where the targets have their own
    root: DictConfig | None = None  # the whole config, if fairseq has set the task up
    source_tag: tuple[int, ...] = ()  # the id, if any, with which each text to translate starts
    _input_size = 0  # of the latest sentences that came from no file

    @functools.cached_property
    def subwords(self) -> Subwords | None:
        model = self.subword_model
        return Subwords(model, self.target_subword_model) if model else None

    def use_subwords(self, subwords: Subwords | None) -> None:
        self.subwords = subwords
        self.subword_model = subwords.model if subwords else None
        self.target_subword_model = subwords.target_model if subwords else None

    @functools.cached_property
    def tags(self) -> dict[str, int]:
        """The source's id of each corpus's tag."""
        return tags_among(self.source_dictionary.symbols)

    def tag_id(self, name: str) -> int:
        check_tag(name, list(self.tags))
        return self.tags[name]

    @property
    def language_token(self) -> int | None:
        """The one that the decoder gets, if any."""
        spec = self.args.langtoks["main"][1] or None
        return self.data_manager.get_decoder_langtok(self.args.target_lang, spec)

    @property
    def _first_token(self) -> int | None:
        """The language token, if the model predicts it and doesn't just start from it."""
        return None if self.args.lang_tok_replacing_bos_eos else self.language_token

    @property
    def _caller(self) -> Caller:
        if not self.args.path:
            return "from_pretrained"
        return "fairseq-generate" if self.datasets else "fairseq-interactive"

    @property
    def hidden_tokens(self) -> set[int]:
        """The target's ids that no text shows."""
        dictionary = self.target_dictionary
        symbols = (self.source_dictionary[number] for number in self.tags.values())
        hidden = {dictionary.index(symbol) for symbol in symbols if symbol in dictionary}
        if self.language_token is not None and not self.args.keep_inference_langtok:
            hidden.add(self.language_token)
        return hidden

    def hide_marks(self) -> None:
        """For fairseq's Python interface, which makes its text with the dictionary alone."""
        if hidden := self.hidden_tokens:
            self._replace_in_dictionary("string", _string_without, hidden)

    def _replace_in_dictionary(self, method: str, function: Any, argument: Any) -> None:
        """Have a copy of the target's call `function(original, argument, ...)` as that method."""
        plain = self.target_dictionary
        own = copy.copy(plain)
        setattr(own, method, functools.partial(function, plain, argument))
        self.dicts.update({key: own for key, each in self.dicts.items() if each is plain})

    def get_interactive_tokens_and_lengths(self, lines: list[str], encode_fn: Any) -> Any:
        tokens, lengths = super().get_interactive_tokens_and_lengths(lines, encode_fn)
        self._warn_of_raw_text(
            tokens, "add --bpe sentencepiece --sentencepiece-model DATA/spm.model"
        )
        return tokens, lengths

    def _warn_of_raw_text(self, lines: Iterable[Tensor], remedy: str) -> None:
        if self.subwords and any(self.source_dictionary.unk() in line for line in lines):
            logger.warning(
                "The input has words that are not the model's subwords. For raw text, %s, or use "
                "`fsdp-mt translate`.",
                remedy,
            )

    def build_dataset_for_inference(
        self, src_tokens: list[Tensor], src_lengths: Any, constraints: Any = None
    ) -> Any:
        self._input_size = len(src_tokens)
        if self.root is not None and not self.args.path:  # of `from_pretrained`
            remedy = 'give from_pretrained bpe="sentencepiece" and its sentencepiece_model'
            self._warn_of_raw_text(src_tokens, remedy)
        if self.source_tag:
            src_tokens = [torch.cat([one.new_tensor(self.source_tag), one]) for one in src_tokens]
        if self.args.truncate_source:
            room = room_for_source(self.args, self.args.langtoks["main"][0])
            src_tokens = [torch.cat([each[:-1][: room - 1], each[-1:]]) for each in src_tokens]
        if self.args.keep_source_eos:
            src_tokens = [torch.cat([tokens, tokens[-1:]]) for tokens in src_tokens]
        lengths = [len(tokens) for tokens in src_tokens]
        dataset = super().build_dataset_for_inference(src_tokens, lengths)
        pairs = dataset if isinstance(dataset, LanguagePairDataset) else dataset.dataset
        pairs.constraints, pairs.left_pad_source = constraints, self.args.left_pad_source
        return dataset

    def build_generator(
        self,
        models: Sequence[Any],
        args: Any,
        seq_gen_cls: Any = None,
        extra_gen_cls_kwargs: dict[str, Any] | None = None,
        prefix_allowed_tokens_fn: Any = None,
    ) -> Any:
        if not (self.args.source_lang and self.args.target_lang):
            raise OptionError(
                "The model needs -s and -t, or in Python source_lang and target_lang. It knows "
                f"{', '.join(self.langs)}."
            )
        check_search(args, prefix_allowed_tokens_fn is not None)
        if isinstance(args, DictConfig):  # our own searches are checked once, before training
            settle(self._caller, args, self.root)
        is_typed = self._caller == "fairseq-interactive" and self.root is not None
        if is_typed and getattr(args, "constraints", None) and self.subwords:
            self._replace_in_dictionary("encode_line", encode_phrase, self.subwords.target)
        if getattr(args, "prefix_size", 0) and self.datasets and self.args.left_pad_target:
            raise OptionError("--prefix-size would take the padding of --left-pad-target True.")
        extra = dict(extra_gen_cls_kwargs or {})
        check_language_model(extra.get("lm_model"), self.target_dictionary)
        if seq_gen_cls is None and (alignment := getattr(args, "print_alignment", None)):
            seq_gen_cls, extra["print_alignment"] = AligningGenerator, alignment
            for decoder in (model.decoder for model in models):
                if hasattr(decoder, "need_attn"):  # `from_pretrained` has loaded it without
                    decoder.need_attn = True
        generator = FairseqTask.build_generator(
            self, models, args, seq_gen_cls, extra, prefix_allowed_tokens_fn
        )
        if hidden := self.hidden_tokens:
            generator.symbols_to_strip_from_output |= hidden
        if isinstance(generator, SequenceScorer):
            return generator if self.datasets else GivenTargets(generator, self._targets(args))
        self._mend_search(generator)
        return generator

    def _mend_search(self, generator: Any) -> None:
        dictionary, first = self.target_dictionary, self._first_token
        if isinstance(generator.search, search.LexicallyConstrainedBeamSearch):
            # Or else fairseq fails if all that hold their phrases have ended before the limit.
            generator.search.stop_on_max_len = True
        if first is not None and isinstance(generator.search, _CONSTRAINED):
            generator.search = AfterLanguageToken(dictionary, generator.search, first)
        more = (first is not None) - bool(self.args.langtoks["main"][0]) - len(self.source_tag)
        if generator.match_source_len and more:
            generator.search = SourceLengthSearch(dictionary, more)
            generator.match_source_len, generator.max_len_a, generator.max_len_b = False, 1, 1

    def _targets(self, args: Any) -> list[Tensor]:
        """Those of `score(sources, targets=...)`, encoded as the sources are."""
        lines = OmegaConf.to_container(args).get("targets") if OmegaConf.is_config(args) else None
        if lines is None:
            raise OptionError(
                "There are no translations to score. In Python, call score(sources, targets=...). "
                "For --score-reference, use fairseq-generate."
            )
        lines = [lines] if isinstance(lines, str) else lines
        tokenizer, bpe = (get_option(self.root, name) for name in ("tokenizer", "bpe"))
        for encoder in filter(None, (self.build_tokenizer(tokenizer), self.build_bpe(bpe))):
            lines = list(map(encoder.encode, lines))
        encode = functools.partial(self.target_dictionary.encode_line, add_if_not_exist=False)
        return [encode(line).long() for line in lines]

    @torch.no_grad()
    def inference_step(
        self,
        generator: Any,
        models: Sequence[Any],
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> Any:
        if isinstance(generator, GivenTargets):
            generator.check_count(self._input_size)
        source, first = sample["net_input"]["src_tokens"], self._first_token
        check_constraints(generator, constraints, source.size(1), given=first is not None)
        if first is not None:
            prefix_tokens = _starting_with(source.new_full((len(source), 1), first), prefix_tokens)
        options: dict[str, Any] = {"prefix_tokens": prefix_tokens, "constraints": constraints}
        if self.args.lang_tok_replacing_bos_eos:
            options["bos_token"] = self.language_token
        results = generator.generate(models, sample, **options)
        if constraints is not None and not all(results):
            raise OptionError(
                "No translation holds a sentence's constraints. Drop --no-repeat-ngram-size, or "
                "raise --max-len-b."
            )
        return results


def room_for_source(args: Any, spec: str | None) -> int:
    """The tokens, EOS included, that a source may have before it gets its language token."""
    grows = bool(spec) and (args.keep_source_eos or not args.lang_tok_replacing_bos_eos)
    return args.max_source_positions - grows


def _starting_with(column: Tensor, prefix: Tensor | None) -> Tensor:
    """A prefix from the data has the language token already, and one from a program may not."""
    if prefix is None:
        return column
    return prefix if torch.equal(prefix[:, :1], column) else torch.cat([column, prefix], dim=1)


def _string_without(
    dictionary: Dictionary, hidden: set[int], tokens: Any, *args: Any, **kwargs: Any
) -> str:
    if len(args) < 3:  # or else the caller has said by position what to leave out
        kwargs["extra_symbols_to_ignore"] = hidden.union(
            kwargs.get("extra_symbols_to_ignore") or ()
        )
    return dictionary.string(tokens, *args, **kwargs)
