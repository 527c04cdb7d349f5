"""The task `fsdp_translation`."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary
from fairseq.data.multilingual.multilingual_data_manager import SRC_DICT_NAME, TGT_DICT_NAME
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.tasks import register_task
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from fairseq_plugins.checkpoint_files import read_checkpoint
from fairseq_plugins.checkpoints.differences import vocabulary_differences
from fairseq_plugins.tasks.config import FsdpTranslationConfig, flag, to_stock_args
from fsdp_mt.corpus.folder import SUBWORD_MODEL, binarized_pairs
from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt.errors import CheckpointError, DataError, OptionError

logger = logging.getLogger(__name__)

# The options that say how a trained model must be fed.
_LANGUAGE_SETTINGS = (
    "lang_pairs",
    "langs",
    "encoder_langtok",
    "decoder_langtok",
    "lang_tok_style",
    "lang_tok_replacing_bos_eos",
    "langtoks",
    "langtoks_specs",
)


@register_task("fsdp_translation", dataclass=FsdpTranslationConfig)
class FsdpTranslationTask(TranslationMultiSimpleEpochTask):
    """fairseq's multilingual task, usable under Hydra, whose checkpoints work without the data.

    Its state holds the dictionaries, the subword model and the language settings.
    """

    subword_model: bytes | None = None

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        gen_parser_from_dataclass(parser, FsdpTranslationConfig())

    @classmethod
    def setup_task(cls, cfg: Any, **kwargs: Any) -> "FsdpTranslationTask":
        args = to_stock_args(cfg)
        if args.path:  # fairseq-generate or fairseq-interactive
            state = read_checkpoint(args.path.split(os.pathsep)[0], None).get("task_state") or {}
            if "language_settings" in state:
                task = cls.from_state(args, state)
                task.check_data(Path(args.data.split(os.pathsep)[0]))
                return task

        folders = [Path(folder) for folder in args.data.split(os.pathsep)]
        if args.lang_pairs is None:
            found = {
                pair for folder in folders for pair in binarized_pairs(folder, args.train_subset)
            }
            if not found:
                raise DataError(
                    f"{args.data} has no training data. Make it with `fsdp-mt prepare`."
                )
            args.lang_pairs = [str(pair) for pair in sorted(found)]
        pairs = parse_pairs(",".join(args.lang_pairs))
        if args.langs is None and args.lang_dict is None:
            args.langs = sorted({language for pair in pairs for language in pair})
        # The stock task takes these as text, and reads anything else as False.
        args.left_pad_source, args.left_pad_target = map(
            str, (args.left_pad_source, args.left_pad_target)
        )
        try:
            task = super().setup_task(args, **kwargs)
        except (AssertionError, ValueError) as error:
            raise OptionError(
                f"The task's languages or dictionaries don't agree: {error}"
            ) from error
        if len({pair.target for pair in pairs}) > 1 and not _marks_target(*args.langtoks["main"]):
            logger.warning("No token names the target language. Add --decoder-langtok.")
        if (folders[0] / SUBWORD_MODEL).is_file():
            task.subword_model = (folders[0] / SUBWORD_MODEL).read_bytes()
        return task

    @classmethod
    def from_state(cls, args: argparse.Namespace, state: dict[str, Any]) -> "FsdpTranslationTask":
        """A task that translates `args.source_lang` into `args.target_lang`, and reads no file."""
        settings = state["language_settings"]
        defaults = vars(to_stock_args(inference_config()))
        for name in set(_LANGUAGE_SETTINGS) - {"lang_pairs", "langtoks"}:
            if getattr(args, name) not in (defaults[name], settings[name]):
                raise OptionError(
                    f"{flag(name)} is {getattr(args, name)}, but the model was trained with "
                    f"{settings[name]}. Leave the flag out: the checkpoint has the settings."
                )
        for language in (args.source_lang, args.target_lang):
            if language not in settings["langs"]:
                problem = f"has no language {language!r}" if language else "needs -s and -t"
                raise OptionError(f"The model {problem}. It knows {', '.join(settings['langs'])}.")

        vars(args).update(settings, source_dict=SRC_DICT_NAME, target_dict=TGT_DICT_NAME)
        dictionaries = {
            SRC_DICT_NAME: _dictionary(state["source_symbols"]),
            TGT_DICT_NAME: _dictionary(state["target_symbols"]),
        }
        task = cls(args, settings["langs"], dictionaries, training=False)
        task.subword_model = state["subword_model"]
        return task

    def check_data(self, folder: Path) -> None:
        """Refuse binarized data whose numbers mean other words than the model's."""
        path = folder / f"dict.{self.args.source_lang}.txt"
        if path.is_file():
            symbols = Dictionary.load(str(path)).symbols
            if symbols != self.source_dictionary.symbols[: len(symbols)]:
                raise DataError(
                    f"{path} is not the model's dictionary. Binarize the data with the model's."
                )

    def state_dict(self) -> dict[str, Any]:
        settings = {name: getattr(self.args, name) for name in _LANGUAGE_SETTINGS}
        return {
            "language_settings": settings | {"langs": list(self.langs)},
            "source_symbols": self.source_dictionary.symbols,
            "target_symbols": self.target_dictionary.symbols,
            "subword_model": self.subword_model,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Nothing is restored, but weights that belong to another vocabulary are refused."""
        if problems := list(vocabulary_differences(state_dict, self.state_dict())):
            raise CheckpointError(f"The checkpoint doesn't fit the data. {' '.join(problems)}")


def inference_config(**options: Any) -> FsdpTranslationConfig:
    """The task's config outside a training run, where it has no other nodes to refer to."""
    return FsdpTranslationConfig(
        seed=1, dataset_impl=None, train_subset="train", path=None, **options
    )


def _marks_target(encoder_spec: str | None, decoder_spec: str | None) -> bool:
    return bool(decoder_spec) or (encoder_spec or "").startswith("tgt")


def _dictionary(symbols: list[str]) -> Dictionary:
    dictionary = Dictionary()
    for symbol in symbols[dictionary.nspecial :]:
        dictionary.add_symbol(symbol, overwrite=True)
    return dictionary
