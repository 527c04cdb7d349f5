"""The options of a translation run that fairseq accepts, and then leaves without effect."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig

from fairseq_plugins.config.nodes import flag, get_option
from fairseq_plugins.tasks.data_checks import MULTILINGUAL_TASKS
from fairseq_plugins.tasks.task_options import FsdpTranslationConfig, mapping_of, names_of

logger = logging.getLogger(__name__)

_OWN_TOKENS = ("mined", "dae")  # the endings of a tag that fairseq gives tokens of their own
_TAG = re.compile(r"(src|tgt)(\.main|.*mined|.*dae)?")


def unused_option_problems(cfg: DictConfig) -> Iterator[str]:
    """A sentence on each that would make it another run than was asked for."""
    name = get_option(cfg.task, "_name")
    samples = get_option(get_option(cfg, "bpe"), "sentencepiece_enable_sampling")
    if samples and name in (*MULTILINGUAL_TASKS, "translation"):
        yield (
            "--sentencepiece-enable-sampling can't sample subwords in training, because the task "
            "reads binarized data. Drop it. To train on several segmentations, binarize each into "
            "a folder, and join the folders with ':'."
        )
    if name in MULTILINGUAL_TASKS:
        yield from _tag_problems(cfg.task)
        yield from _extra_data_problems(cfg.task)


def warn_of_unused_options(cfg: DictConfig) -> None:
    if get_option(cfg.task, "_name") in MULTILINGUAL_TASKS:
        for warning in (*_token_warnings(cfg.task), *_sampling_warnings(cfg.task)):
            logger.warning("%s", warning)
        if mapping_of(cfg.task, "extra_data") and not cfg.dataset.disable_validation:
            logger.warning(
                "The validation sets of --extra-data are unused. Only the directions of "
                "--lang-pairs are validated, on the first data folder."
            )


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
    flags = (get_option(task, "encoder_langtok"), get_option(task, "decoder_langtok"))
    if any(tags.get("main") or flags):
        for kind in sorted(extra.keys() - tags.keys()):
            yield f"The {kind!r} data gets no language tokens. To add them, list it in --langtoks."
    for spec in names_of(get_option(task, "langtoks_specs")):
        if spec != "main" and not spec.endswith(_OWN_TOKENS):
            yield f"--langtoks-specs has {spec!r}, which adds no tokens. Only mined and dae do."


def _sampling_warnings(task: Any) -> Iterator[str]:
    names = ("sampling_weights_from_file", "sampling_weights")
    weights = [flag(name) for name in names if get_option(task, name)]
    method = get_option(task, "sampling_method") or FsdpTranslationConfig.sampling_method
    if len(weights) > 1:
        yield f"{weights[1]} is unused, because {weights[0]} takes its place."
    temperature = get_option(task, "sampling_temperature")
    is_set = temperature not in (None, FsdpTranslationConfig.sampling_temperature)
    if is_set and (weights or method != "temperature"):
        cause = weights[0] if weights else f"--sampling-method {method}"
        yield f"--sampling-temperature is unused with {cause}."
    if get_option(task, "virtual_data_size") and method in ("concat", "RoundRobin") and not weights:
        yield f"--virtual-data-size doesn't set the size of a pass with --sampling-method {method}."
