"""The task `fsdp_translation`."""

import argparse
import copy
import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.data.multilingual.multilingual_data_manager import (
    SRC_DICT_NAME,
    TGT_DICT_NAME,
    MultilingualDatasetManager,
)
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.tasks import FairseqTask, register_task
from omegaconf import DictConfig

from fairseq_plugins.adapters.config_adapter import root_of
from fairseq_plugins.checkpoints.contents import SUBWORD_KEYS, Checkpoint
from fairseq_plugins.checkpoints.differences import vocabulary_differences
from fairseq_plugins.checkpoints.reading import open_checkpoint
from fairseq_plugins.checkpoints.stored_languages import LANGUAGE_SETTINGS, TOKEN_SETTINGS
from fairseq_plugins.config.nodes import flag
from fairseq_plugins.data.datasets import is_vectorized, vectorize
from fairseq_plugins.data.streaming.stream_datasets import TrainingStream, ValidationSet
from fairseq_plugins.data.unwrapping import UnsupportedDataError
from fairseq_plugins.tasks import dictionaries, stored_run, unused_options
from fairseq_plugins.tasks.data_manager import DataManager
from fairseq_plugins.tasks.directions import DirectionLog, LogRows
from fairseq_plugins.tasks.generating.decoding_task import DecodingTask
from fairseq_plugins.tasks.language_settings import adopt
from fairseq_plugins.tasks.mixing import stream_splits
from fairseq_plugins.tasks.task_options import FsdpTranslationConfig, pairs_in_data, to_stock_args
from fairseq_plugins.tasks.valid_on_train import VALID_ON_TRAIN, unsampled_training_set
from fsdp_mt.corpus.folder import corpus_folders, data_folders
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import CheckpointError, DataError, OptionError
from fsdp_mt.translation.backend import check_languages

logger = logging.getLogger(__name__)


@register_task("fsdp_translation", dataclass=FsdpTranslationConfig)
class FsdpTranslationTask(DecodingTask):
    """fairseq's multilingual task, usable under Hydra, whose checkpoints work without the data.

    Its state holds the dictionaries, the subword model and the language settings.
    """

    direction_log: DirectionLog | None = None  # once there is a criterion
    hf_tokenizer: str | None = None  # the class of the one that the model was imported with
    _hf_symbols: list[list[str]] | None = None  # an OPUS-MT model's own order of them
    _earlier_directions: Sequence[str] = ()  # of the checkpoint that the run started from
    _given: argparse.Namespace | None = None  # its options, while a checkpoint may yet define it
    _lack_of_data: Exception | None = None  # which only such a checkpoint makes up for
    _logged_slow_collation = False

    def __init__(
        self, args: argparse.Namespace, langs: list[str], dicts: dict[str, Any], training: bool
    ) -> None:
        super().__init__(args, langs, dicts, training)
        if unused_options.why_corpora_are_one_way(args):
            args.enable_reservsed_directions_shared_datasets = False
        self.data_manager = DataManager(args, self.lang_pairs, langs, dicts, self.sampling_method)

    def check_dicts(self, dicts: dict[str, Any], *sides: list[str]) -> None:
        """fairseq compares one for each direction, which takes long for a large vocabulary."""
        distinct = ({id(dicts.get(code)): code for code in side}.values() for side in sides)
        super().check_dicts(dicts, *map(list, distinct))

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        gen_parser_from_dataclass(parser, FsdpTranslationConfig())

    @classmethod
    def setup_task(cls, cfg: Any, trust: bool = False, **kwargs: Any) -> "FsdpTranslationTask":
        """With `trust`, the checkpoint that `--path` names may hold pickled objects."""
        args = to_stock_args(cfg)
        root = root_of(cfg) if isinstance(cfg, DictConfig) else None
        if args.path:
            task = cls._from_path(args, root, trust, **kwargs)
        elif args.source_lang and args.target_lang:
            task = cls._for_one_direction(args, **kwargs)
        else:
            task = cls._from_data(args, **kwargs)
        task.root = root
        return task

    @classmethod
    def _for_one_direction(cls, args: argparse.Namespace, **kwargs: Any) -> "FsdpTranslationTask":
        """fairseq's `from_pretrained` shows a task its checkpoint only in `load_state_dict`."""
        given = copy.deepcopy(args)
        try:
            task = cls._from_data(args, **kwargs)
        except (DataError, OptionError, FileNotFoundError) as error:
            args.lang_pairs, args.langtoks = [], {"main": (None, None)}
            task = cls._with_dictionaries(args, [], Dictionary(), Dictionary())
            task._lack_of_data = error
        task._given = given
        return task

    @classmethod
    def _from_path(
        cls, args: argparse.Namespace, root: DictConfig | None, trust: bool, **kwargs: Any
    ) -> "FsdpTranslationTask":
        checkpoint = open_checkpoint(args.path.split(os.pathsep)[0], None, trust)
        if not checkpoint.carries_vocabulary:
            adopt(args, checkpoint.language_settings)
            task = cls._from_data(args, **kwargs)
        elif root is not None and stored_run.is_stored_config(root, checkpoint):
            return cls._for_validation(args, root, checkpoint)
        else:
            named = dictionaries.named(args)
            task = cls.from_state(args, checkpoint.task_state)
            dictionaries.check_data(task, named)
        if root is not None and not task.training:
            unused_options.warn_of_training_options(root)
        return task

    @classmethod
    def _for_validation(
        cls, args: argparse.Namespace, cfg: DictConfig, checkpoint: Checkpoint
    ) -> "FsdpTranslationTask":
        stored_run.warn_of_unread_flags(cfg, checkpoint)
        stored_run.forget_files_of_training(args, checkpoint)
        pairs = stored_run.directions_to_validate(args, cfg.task, checkpoint)
        if list(map(str, pairs)) != checkpoint.language_settings["lang_pairs"]:
            args.extra_data = args.extra_lang_pairs = None
        if args.tagged_corpora and args.loader != "stream":
            raise OptionError("--tagged-corpora needs the stream. Use --loader stream.")
        named = dictionaries.named(args)
        task = cls.from_state(args, checkpoint.task_state, pairs)
        dictionaries.check_data(task, named)
        return task

    @classmethod
    def _from_data(cls, args: argparse.Namespace, **kwargs: Any) -> "FsdpTranslationTask":
        folders = data_folders(args.data)
        if args.lang_pairs is None:
            found = pairs_in_data(args)
            if not found and any(folders[0].glob("*.pt")):
                raise DataError(
                    f"{args.data} has a model, and no training data. To translate with it, give "
                    "from_pretrained a source_lang and a target_lang."
                )
            if not found:
                raise DataError(
                    f"{args.data} has no training data. Make it with `fsdp-mt prepare --train`."
                )
            args.lang_pairs = found
        pairs = parse_pairs(",".join(args.lang_pairs))
        if args.langs is None and args.lang_dict is None:
            args.langs = sorted({language for pair in pairs for language in pair})
        # The stock task takes these as text, and reads anything else as False.
        args.left_pad_source, args.left_pad_target = map(
            str, (args.left_pad_source, args.left_pad_target)
        )
        try:
            load = dictionaries.Loader(args.extra_symbols or ())
            task = cls(args, *MultilingualDatasetManager.prepare(load, args, **kwargs))
        except (AssertionError, ValueError) as error:
            raise OptionError(
                f"The task's languages or dictionaries don't agree: {error}"
            ) from error
        dictionaries.add_tags(task.dicts.values(), args.tagged_corpora or ())
        if len({pair.target for pair in pairs}) > 1 and not _marks_target(*args.langtoks["main"]):
            logger.warning(
                "No token names the target language. Add --decoder-langtok, or for OPUS-MT, "
                "--encoder-langtok tgt."
            )
        task.subword_model, task.target_subword_model = dictionaries.subword_models(args, pairs)
        return task

    @classmethod
    def from_state(
        cls, args: argparse.Namespace, state: dict[str, Any], validated: Sequence[Pair] = ()
    ) -> "FsdpTranslationTask":
        """A task that translates `args.source_lang` into `args.target_lang`, and reads no file.

        Args:
            validated: directions whose loss it computes instead.
        """
        settings = state["language_settings"]
        adopt(args, settings)
        if validated:
            args.lang_pairs = list(map(str, validated))
        for pair in validated or [Pair(args.source_lang, args.target_lang)]:
            check_languages(pair, settings["langs"])
        source, target = (
            dictionaries.of_symbols(state[f"{side}_symbols"]) for side in ("source", "target")
        )
        task = cls._with_dictionaries(args, settings["langs"], source, target, bool(validated))
        task.subword_model, task.hf_tokenizer = state["subword_model"], state.get("hf_tokenizer")
        task.target_subword_model = state.get("target_subword_model")
        task._hf_symbols = state.get("hf_symbols")
        return task

    def for_direction(self, pair: Pair, tag: str | None = None) -> "FsdpTranslationTask":
        """A task that translates in one direction, and shares this one's vocabulary."""
        check_languages(pair, self.langs)
        args = copy.copy(self.args)
        args.source_lang, args.target_lang = pair
        args.keep_inference_langtok = args.truncate_source = False  # its callers take raw text
        task = self._with_dictionaries(
            args, self.langs, self.source_dictionary, self.target_dictionary
        )
        task.use_subwords(self.subwords)
        task.tags, task.source_tag = self.tags, () if tag is None else (self.tag_id(tag),)
        return task

    @classmethod
    def _with_dictionaries(
        cls,
        args: argparse.Namespace,
        langs: list[str],
        source: Dictionary,
        target: Dictionary,
        training: bool = False,
    ) -> "FsdpTranslationTask":
        args.source_dict, args.target_dict = SRC_DICT_NAME, TGT_DICT_NAME
        return cls(args, langs, {SRC_DICT_NAME: source, TGT_DICT_NAME: target}, training)

    @property
    def _only_validates(self) -> bool:
        """As in `fairseq-validate`, which has no trainer. `training` means several directions."""
        return self.training and bool(self.args.path)

    @property
    def directions(self) -> list[str]:
        """Those of the main data, then those that only --extra-data has."""
        extra = (self.args.extra_lang_pairs or {}).values()
        names = [*self.args.lang_pairs, *(name for names in extra for name in names.split(","))]
        return list(dict.fromkeys(name if "-" in name else f"{name}-{name}" for name in names))

    @property
    def streams(self) -> bool:
        return bool(self.training and self.args.loader == "stream")

    @functools.cached_property
    def log_rows(self) -> LogRows:
        folders = data_folders(self.args.data) if self.streams else []
        corpora = dict.fromkeys(name for folder in folders for name in corpus_folders(folder))
        return LogRows(self.directions, list(corpora))

    def build_model(self, args: Any, from_checkpoint: bool = False) -> Any:
        self._given = None
        if self._lack_of_data:
            raise self._lack_of_data
        return super().build_model(args, from_checkpoint)

    def build_criterion(self, *args: Any, **kwargs: Any) -> Any:
        criterion = super().build_criterion(*args, **kwargs)
        if self.training:
            self.direction_log = DirectionLog(self.log_rows, criterion, self.target_dictionary)
            for split in self.datasets:
                self._tag(split)
        return criterion

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        if self._lack_of_data:
            raise self._lack_of_data
        train = self.args.train_subset
        validates_on_train = split == VALID_ON_TRAIN or (self._only_validates and split == train)
        if self.streams and split == train and not validates_on_train:
            self.datasets[split] = stream_splits.training_stream(self)
        elif self.streams:
            name, parts = (train, True) if validates_on_train else (split, kwargs.get("combine"))
            self.datasets[split] = stream_splits.validation_set(self, name, bool(parts))
        elif validates_on_train:
            self.datasets[split] = unsampled_training_set(self.data_manager)
        else:
            super().load_dataset(split, *args, **kwargs)
        self._tag(split)

    def dataset(self, split: str) -> Any:
        if split == VALID_ON_TRAIN and split not in self.datasets:  # --combine-val loads only valid
            self.load_dataset(split)
        return super().dataset(split)

    def _tag(self, split: str) -> None:
        if self.direction_log and not self.streams:
            keys: Any = getattr(
                self.datasets[split], "keys", self.args.lang_pairs
            )  # like main:en-de
            self.direction_log.tag(self.datasets[split], (key.split(":")[-1] for key in keys))
            if is_vectorized(self.datasets[split]):  # an iterator is older than the tags
                self._vectorize(self.datasets[split])

    def get_batch_iterator(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, TrainingStream):
            raise OptionError("Only the plugin's own trainer can read the stream. Drop --loader.")
        if isinstance(dataset, ValidationSet):
            return FairseqTask.get_batch_iterator(self, dataset, *args, **kwargs)
        # Not in load_dataset, after which a subclass may still wrap the corpora.
        if dataset in self.datasets.values():
            self._vectorize(dataset)
        # Under RoundRobin, fairseq would keep the first epoch's batches and its lack of shuffling.
        self.dataset_to_epoch_iter.clear()
        iterator = super().get_batch_iterator(dataset, *args, **kwargs)
        iterator.grouped_shuffling = kwargs.get("grouped_shuffling", False)  # fairseq drops it
        return iterator

    def _vectorize(self, dataset: Any) -> None:
        try:
            vectorize(dataset)
        except UnsupportedDataError as reason:
            if not self._logged_slow_collation:
                logger.info("Collating sentence by sentence, because the data has %s.", reason)
            self._logged_slow_collation = True

    def train_step(self, sample: Any, *args: Any, **kwargs: Any) -> Any:
        return self._counted(super().train_step, sample, *args, **kwargs)

    def valid_step(self, sample: Any, *args: Any, **kwargs: Any) -> Any:
        if not sample:  # `fairseq-validate` has no dummy batch for a rank that has run out
            return torch.zeros(()), 0, {}
        loss, size, log = self._counted(super().valid_step, sample, *args, **kwargs)
        if self._only_validates and self.direction_log:
            self.direction_log.set_aside(log)
        return loss, size, log

    def reduce_metrics(self, *args: Any, **kwargs: Any) -> None:
        super().reduce_metrics(*args, **kwargs)
        if self._only_validates and self.direction_log:
            self.direction_log.log_what_was_set_aside()

    def _counted(self, step: Callable[..., Any], sample: Any, *args: Any, **kwargs: Any) -> Any:
        if self.direction_log is None or "id" not in sample:
            return step(sample, *args, **kwargs)
        return self.direction_log.count(lambda batch: step(batch, *args, **kwargs), sample)

    def state_dict(self) -> dict[str, Any]:
        settings = {name: getattr(self.args, name) for name in LANGUAGE_SETTINGS}
        rare = {"target_subword_model": self.target_subword_model, "hf_symbols": self._hf_symbols}
        return {
            "language_settings": settings | {"langs": list(self.langs)},
            "directions": list(dict.fromkeys([*self.directions, *self._earlier_directions])),
            "source_symbols": self.source_dictionary.symbols,
            "target_symbols": self.target_dictionary.symbols,
            "subword_model": self.subword_model,
            "hf_tokenizer": self.hf_tokenizer,
            **{key: value for key, value in rare.items() if value},
        }

    def _become(self, args: argparse.Namespace, state: dict[str, Any]) -> None:
        """Take the vocabulary from a checkpoint that comes before the model is built."""
        args.lang_dict = None
        named = [
            name if name and os.path.isfile(name) else None for name in dictionaries.named(args)
        ]
        self.__dict__.update(vars(self.from_state(args, state)), _given=None, _lack_of_data=None)
        dictionaries.check_data(self, named)
        self.hide_marks()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuse weights that belong to another vocabulary, and keep what the data doesn't say."""
        if self._given and "language_settings" in state_dict:
            self._become(self._given, state_dict)
        if problems := list(vocabulary_differences(state_dict, self.state_dict())):
            raise CheckpointError(f"The checkpoint doesn't fit the data. {' '.join(problems)}")
        self.hf_tokenizer = state_dict.get("hf_tokenizer")
        self._hf_symbols = state_dict.get("hf_symbols")
        self._earlier_directions = state_dict.get("directions", ())
        stored = [state_dict.get(key) for key in SUBWORD_KEYS]
        if stored[0] and stored != [self.subword_model, self.target_subword_model]:
            self.use_subwords(dictionaries.fuller(self.subwords, Subwords(stored[0], stored[1])))
        settings = {} if self.training else state_dict.get("language_settings", {})
        for name in TOKEN_SETTINGS:
            if name in settings and settings[name] != getattr(self.args, name):
                raise CheckpointError(
                    f"The models differ in {flag(name)}, so they can't be an ensemble."
                )


def inference_config(**options: Any) -> FsdpTranslationConfig:
    """The task's config outside a training run, where it has no other nodes to refer to."""
    return FsdpTranslationConfig(
        seed=1, dataset_impl=None, train_subset="train", path=None, **options
    )


def _marks_target(encoder_spec: str | None, decoder_spec: str | None) -> bool:
    return bool(decoder_spec) or (encoder_spec or "").startswith("tgt")
