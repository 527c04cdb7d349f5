"""The options of a translation run that fairseq accepts, and then leaves without effect."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fairseq.dataclass.configs import DatasetConfig, GenerationConfig
from omegaconf import DictConfig

from fairseq_plugins.config.model_options import is_ours
from fairseq_plugins.config.modes import is_streamed
from fairseq_plugins.config.nodes import Node, as_dict, flag, get_option
from fairseq_plugins.tasks.data_checks import MULTILINGUAL_TASKS, directions_of
from fairseq_plugins.tasks.generating.search_options import search_warnings
from fairseq_plugins.tasks.mixing.mix_options import STREAM_OPTIONS
from fairseq_plugins.tasks.task_options import (
    FsdpTranslationConfig,
    mapping_of,
    names_of,
    search_of,
    text_of,
)
from fsdp_mt.corpus.folder import data_folders

logger = logging.getLogger(__name__)

_OWN_TOKENS = ("mined", "dae")  # the endings of a tag that fairseq gives tokens of their own
_TAG = re.compile(r"(src|tgt)(\.main|.*mined|.*dae)?")
# The tokens of the encoder and the decoder with which a text looks the same on either side.
_REVERSIBLE = ((None, None), ("src", "tgt"))
_SHARING = "enable_reservsed_directions_shared_datasets"
_SAMPLING = (
    "sampling_weights",
    "sampling_weights_from_file",
    "virtual_epoch_size",
    "virtual_data_size",
)
_TRAINING_TASK = (
    *(*_SAMPLING, "sampling_method", "sampling_temperature", "upsample_primary"),
    *(_SHARING, "eval_bleu", "eval_bleu_args", "loader", *STREAM_OPTIONS),
)
_TRAINING_DATASET = (
    *("valid_subset", "combine_valid_subsets", "max_valid_steps", "fixed_validation_seed"),
    *("curriculum", "grouped_shuffling", "update_ordered_indices_seed"),
    *("required_seq_len_multiple", "data_buffer_size", "validate_interval", "disable_validation"),
)


def unused_option_problems(cfg: DictConfig) -> Iterator[str]:
    """A sentence on each that would make it another run than was asked for."""
    name = get_option(cfg.task, "_name")
    samples = get_option(get_option(cfg, "bpe"), "sentencepiece_enable_sampling")
    if samples and name in (*MULTILINGUAL_TASKS, "translation"):
        yield (
            "--sentencepiece-enable-sampling can't sample subwords in training, because the task "
            "reads binarized data. Use --task fsdp_translation with --loader stream and "
            "--subword-sampling ALPHA."
        )
    if name in MULTILINGUAL_TASKS:
        yield from _tag_problems(cfg.task)
        yield from _extra_data_problems(cfg.task)
        yield from _clashes(cfg)


def warn_of_unused_options(cfg: DictConfig) -> None:
    if get_option(cfg.task, "_name") in MULTILINGUAL_TASKS:
        of_task = (*_token_warnings(cfg.task), *_sampling_warnings(cfg.task))
        for warning in (
            *of_task,
            *_data_warnings(cfg),
            *_batch_warnings(cfg),
            *_score_warnings(cfg),
        ):
            logger.warning("%s", warning)
        if mapping_of(cfg.task, "extra_data") and not cfg.dataset.disable_validation:
            logger.warning(
                "The validation sets of --extra-data are unused. Only the directions of "
                "--lang-pairs are validated, on the first data folder."
            )


def warn_of_training_options(cfg: DictConfig) -> None:
    """For the commands that decode, which accept them all."""
    names = _changed(cfg.task, FsdpTranslationConfig, _TRAINING_TASK)
    names += _changed(cfg.dataset, DatasetConfig, _TRAINING_DATASET)
    if names:
        logger.warning("These have no effect on decoding: %s.", ", ".join(map(flag, names)))


def why_corpora_are_one_way(task: Node) -> str | None:
    """What fairseq does to a corpus as it loads it, and doesn't undo for the reverse direction."""
    for name in ("truncate_source", "keep_source_eos"):
        if get_option(task, name):
            return flag(name)
    tags = [*mapping_of(task, "langtoks").values(), _main_tags(task)]
    is_one_way = any(
        isinstance(each, list | tuple) and tuple(each) not in _REVERSIBLE for each in tags
    )
    if is_one_way and not get_option(task, "lang_tok_replacing_bos_eos"):
        return "these language tokens"
    return None


def _changed(node: Node, config: Any, names: Sequence[str]) -> list[str]:
    """Those that don't have their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    return [name for name in names if get_option(node, name) not in (None, defaults[name])]


def _flagged_tags(task: Node) -> tuple[str | None, str | None]:
    decoder = "tgt" if get_option(task, "decoder_langtok") else None
    return get_option(task, "encoder_langtok"), decoder


def _main_tags(task: Node) -> Any:
    return mapping_of(task, "langtoks").get("main") or _flagged_tags(task)


def _clashes(cfg: DictConfig) -> Iterator[str]:
    task, is_stock = cfg.task, get_option(cfg.task, "_name") != "fsdp_translation"
    for name in ("source_dict", "target_dict"):
        if get_option(task, name) and get_option(task, "fixed_dictionary"):
            yield f"{flag(name)} and --fixed-dictionary exclude each other. Keep one."
    if bool(get_option(task, "source_lang")) != bool(get_option(task, "target_lang")):
        yield "Training on one direction needs both -s and -t. For several, use --lang-pairs."
    if not is_stock and get_option(get_option(cfg, "common_eval"), "path"):
        yield "common_eval.path is for decoding. To start from it, use --finetune-from-model."
    names = directions_of(task)
    has_reverse = any("-".join(name.split("-")[::-1]) in names for name in names)
    if (
        is_stock
        and has_reverse
        and get_option(task, _SHARING)
        and (cause := why_corpora_are_one_way(task))
    ):
        yield f"With {cause}, {flag(_SHARING)} would spoil the reverse directions. Drop it."
    subsets = set(cfg.dataset.valid_subset.split(",")) - {"valid", cfg.dataset.train_subset}
    if cfg.dataset.combine_valid_subsets and subsets and not cfg.dataset.disable_validation:
        yield f"--combine-val loads only valid and its parts, and not {min(subsets)}. Drop one."
    if get_option(task, "load_alignments") and "alignment" in _criterion(cfg):
        if not _has_files(task, f"{cfg.dataset.train_subset}.align.*"):
            yield "--load-alignments finds none. Binarize them with fairseq-preprocess."
        elif any(_main_tags(task)):
            yield "--load-alignments doesn't work with language tokens, which move or drop them."


def _criterion(cfg: DictConfig) -> str:
    return get_option(cfg.criterion, "_name") or ""


def _has_files(task: Node, pattern: str) -> bool:
    texts = (text_of(get_option(task, "data")), *mapping_of(task, "extra_data").values())
    return any(any(folder.glob(pattern)) for text in texts for folder in data_folders(text))


def _tag_problems(task: Any) -> Iterator[str]:
    for kind, tags in mapping_of(task, "langtoks").items():
        if not isinstance(tags, (list, tuple)) or len(tags) != 2:
            yield f"--langtoks needs two tags for {kind!r}, like ('src', 'tgt'), and not {tags!r}."
            continue
        for tag in filter(None, tags):
            if not _TAG.fullmatch(str(tag)):
                yield (
                    f"--langtoks has the tag {tag!r}, which would get a language's plain token. "
                    "Use src or tgt, with .mined or .dae for a token of its own."
                )
        if str(tags[1]).startswith("src"):
            yield f"--langtoks can't start targets with {tags[1]!r}: they get the token of tgt."


def _extra_data_problems(task: Any) -> Iterator[str]:
    options = ("extra_data", "extra_lang_pairs")
    for one, other in (options, options[::-1]):
        for kind in sorted(mapping_of(task, one).keys() - mapping_of(task, other).keys()):
            yield (
                f"{flag(one)} has {kind!r} and {flag(other)} doesn't, so that data would be left "
                "out. Name it in both."
            )


def _token_warnings(task: Any) -> Iterator[str]:
    tags, extra = mapping_of(task, "langtoks"), mapping_of(task, "extra_data")
    for kind in sorted(tags.keys() - {"main", *extra}):
        yield f"--langtoks has {kind!r}, which is unused: --extra-data has no such kind."
    main = _main_tags(task)
    names = ("encoder_langtok", "decoder_langtok")
    for name, flagged, tag in zip(names, _flagged_tags(task), main, strict=True):
        if flagged and not (tag or "").startswith(flagged):
            yield f"{flag(name)} is unused, because the main entry of --langtoks takes its place."
    has_tokens = any(any(each) for each in (main, *tags.values()))
    if get_option(task, "lang_tok_replacing_bos_eos") and not has_tokens:
        yield "--lang-tok-replacing-bos-eos has no effect without language tokens."
    if any(main):
        for kind in sorted(extra.keys() - tags.keys()):
            yield f"The {kind!r} data gets no language tokens. To add them, list it in --langtoks."
    for spec in names_of(get_option(task, "langtoks_specs")):
        if spec != "main" and not spec.endswith(_OWN_TOKENS):
            yield f"--langtoks-specs has {spec!r}, which adds no tokens. Only mined and dae do."


def _sampling_warnings(task: Any) -> Iterator[str]:
    names = ("sampling_weights_from_file", "sampling_weights")
    weights = [flag(name) for name in names if get_option(task, name)]
    method = get_option(task, "sampling_method") or FsdpTranslationConfig.sampling_method
    if get_option(task, "source_lang"):
        if len(names_of(text_of(get_option(task, "lang_pairs")))) > 1:
            yield f"-s and -t overrule --lang-pairs: only {directions_of(task)[0]} is trained."
        for name in _changed(task, FsdpTranslationConfig, _SAMPLING):
            yield f"{flag(name)} has no effect with -s and -t. Use --lang-pairs instead of them."
        return
    if method == "RoundRobin":
        yield "--sampling-method RoundRobin takes no turns. It samples as concat does."
    if method == "uniform" and weights:
        yield f"--sampling-method uniform is unused, because {weights[0]} takes its place."
    if len(weights) > 1:
        yield f"{weights[1]} is unused, because {weights[0]} takes its place."
    temperature = get_option(task, "sampling_temperature")
    is_set = temperature not in (None, FsdpTranslationConfig.sampling_temperature)
    if is_set and (weights or method != "temperature"):
        cause = weights[0] if weights else f"--sampling-method {method}"
        yield f"--sampling-temperature is unused with {cause}."
    if get_option(task, "virtual_data_size") and method in ("concat", "RoundRobin") and not weights:
        yield f"--virtual-data-size doesn't set the size of a pass with --sampling-method {method}."


def _data_warnings(cfg: DictConfig) -> Iterator[str]:
    task, train = cfg.task, cfg.dataset.train_subset
    is_stock = get_option(task, "_name") != "fsdp_translation"
    if _changed(task, FsdpTranslationConfig, ["upsample_primary"]) and not _has_files(
        task, f"{train}1.*"
    ):
        yield f"--upsample-primary has no effect, because the data has no {train}1."
    if get_option(task, "load_alignments") and _criterion(cfg).endswith("cross_entropy"):
        yield f"--load-alignments has no effect with --criterion {_criterion(cfg)}."
    is_replacing = get_option(task, "lang_tok_replacing_bos_eos")
    if get_option(task, "enable_lang_ids"):
        if is_ours(cfg.model):
            yield "--enable-lang-ids adds ids to each batch, which fsdp_transformer doesn't read."
        elif not is_replacing and len(directions_of(task)) != 1:
            yield "--enable-lang-ids gives all sentences the ids of the first direction."
    if (
        is_stock
        and get_option(task, "truncate_source")
        and _main_tags(task)[0]
        and not is_replacing
    ):
        yield (
            "--truncate-source leaves no room for the language token, so long sources are still "
            "skipped. Use --task fsdp_translation."
        )
    if not is_stock and get_option(task, _SHARING) and (cause := why_corpora_are_one_way(task)):
        yield f"{flag(_SHARING)} has no effect with {cause}: each direction loads its own corpus."


def _batch_warnings(cfg: DictConfig) -> Iterator[str]:
    """The multilingual task builds its iterator without these."""
    is_round_robin = get_option(cfg.task, "sampling_method") == "RoundRobin"
    is_plain = not (is_round_robin or is_streamed(cfg))
    names = ["required_seq_len_multiple", *["data_buffer_size"] * is_plain]
    if get_option(cfg.task, "_name") != "fsdp_translation":
        names += ["grouped_shuffling", *["update_ordered_indices_seed"] * is_round_robin]
        if is_round_robin and cfg.dataset.curriculum:
            yield "With --sampling-method RoundRobin, --curriculum switches off shuffling for good."
    for name in _changed(cfg.dataset, DatasetConfig, names):
        yield f"{flag(name)} has no effect with the task {get_option(cfg.task, '_name')}."
    for name in _changed(cfg.dataset, DatasetConfig, ("gen_subset", "num_shards", "shard_id")):
        yield f"{flag(name)} has no effect on training. It is for fairseq-generate."
    takes_single_batches = max(cfg.optimization.update_freq) == 1 and is_plain
    if cfg.optimization.skip_remainder_batch and takes_single_batches:
        yield (
            "--skip-remainder-batch has no effect: this task skips only a last update of fewer "
            "than --update-freq micro-batches."
        )


def _score_warnings(cfg: DictConfig) -> Iterator[str]:
    search = search_of(get_option(cfg.task, "eval_bleu_args"))
    scorer = get_option(cfg, "scoring")
    if (get_option(scorer, "_name") if isinstance(scorer, DictConfig) else scorer) not in (
        None,
        "bleu",
    ):
        yield "--scoring has no effect on training. It is for fairseq-generate."
    if not get_option(cfg.task, "eval_bleu"):
        if search:
            yield "--eval-bleu-args has no effect without --eval-bleu."
        return
    yield from (f"In --eval-bleu-args, {warning}" for warning in search_warnings(search, str))
    searched = [name for name in as_dict(cfg.generation) if name != "_name"]
    for name in _changed(cfg.generation, GenerationConfig, searched):
        yield f"generation.{name} has no effect on --eval-bleu. Use --eval-bleu-args."
    if cfg.dataset.max_valid_steps is not None:
        yield "--max-valid-steps limits only the loss. --eval-bleu scores the whole subset."
