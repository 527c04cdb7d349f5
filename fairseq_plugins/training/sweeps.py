"""Keeps the runs of a `--multirun` apart, in `fsdp-mt train` and in `fairseq-hydra-train`."""

import contextlib
import hashlib
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from fairseq_plugins.training import loop_state, signals
from fsdp_mt.errors import OptionError

logger = logging.getLogger(__name__)

_LONGEST_LABEL = 100
_INPUTS = {
    "task": ("data", "lang_dict", "source_dict", "target_dict", "fixed_dictionary"),
    "checkpoint": ("finetune_from_model", "continue_once"),
}


def run_name(recipe: str, overrides: Sequence[str], command: Sequence[str]) -> str:
    """Such as `lr-0.001_memory-shard_3fa29c1e`: the swept values, and a digest of all overrides.

    So the same run has the same name in any sweep, and no other run has that name.
    """
    given = [override.lstrip("+").partition("=")[::2] for override in overrides]
    typed = dict(word.lstrip("+").partition("=")[::2] for word in command)
    lists = {key: _bare(text) for key, text in typed.items() if "," in text}
    swept = [(key, value) for key, value in given if key in lists and lists[key] != _bare(value)]
    label = "_".join(f"{key.rpartition('.')[2]}-{_bare(value)}" for key, value in swept)
    digest = hashlib.sha256(repr((recipe, sorted(given))).encode()).hexdigest()[:8]
    return f"{label[:_LONGEST_LABEL]}_{digest}".lstrip("_")


def _bare(value: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", value).strip("-")


def set_apart(cfg: Any, name: str, has_own_folder: bool = False) -> None:
    """Put the name into each output path, but for relative ones if the run has its own folder."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise OptionError(
            "--multirun can't run under torchrun, whose ranks meet only once. Launch each run by "
            "itself, or set distributed_training.distributed_world_size and drop torchrun."
        )

    def is_shared(path: str | None) -> bool:
        return bool(path) and (os.path.isabs(str(path)) or not has_own_folder)

    for node, key in ((cfg.checkpoint, "save_dir"), (cfg.common, "tensorboard_logdir")):
        if is_shared(node[key]):
            node[key] = os.path.join(node[key], name)
    if is_shared(cfg.common.log_file):
        path = Path(cfg.common.log_file)
        cfg.common.log_file = str(path.with_stem(f"{path.stem}_{name}"))


@contextlib.contextmanager
def one_of_several() -> Iterator[None]:
    """Let a run leave nothing to the next in this process, and a signal end them all."""
    loop_state.set_loop_state({})
    log = logging.getLogger("fairseq_cli.train")  # to which `common.log_file` adds a handler
    handlers, heard = set(log.handlers), signals.count()
    try:
        yield
    finally:
        for handler in set(log.handlers) - handlers:
            log.removeHandler(handler)
            handler.close()
    if signals.count() > heard:
        logger.warning("A signal has ended the sweep. The same command resumes it.")
        sys.exit(0)


def as_hydras_job(cfg: Any) -> contextlib.AbstractContextManager[None]:
    """Do all of the above, if Hydra is running this config as part of a sweep."""
    if not HydraConfig.initialized() or OmegaConf.is_missing(HydraConfig.get().job, "num"):
        return contextlib.nullcontext()
    hydra = HydraConfig.get()
    has_own_folder = not os.path.samefile(hydra.runtime.cwd, ".")
    if has_own_folder:
        _find_inputs(cfg, hydra.runtime.cwd)
    set_apart(cfg, run_name(hydra.job.config_name, hydra.overrides.task, sys.argv), has_own_folder)
    return one_of_several()


def _find_inputs(cfg: Any, start: str) -> None:
    """Hydra has left the folder in which the user typed these paths."""
    for node, keys in _INPUTS.items():
        for key in keys:
            if cfg[node] and isinstance(text := cfg[node].get(key), str) and text:
                paths = text.split(os.pathsep)
                found = [p if os.path.exists(p) else os.path.join(start, p) for p in paths]
                if all(map(os.path.exists, found)):
                    cfg[node][key] = os.pathsep.join(found)
