"""Keeps the runs of a `--multirun` apart, in `fsdp-mt train` and in `fairseq-hydra-train`."""

import contextlib
import hashlib
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from fairseq.logging import progress_bar
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from fairseq_plugins.adapters.config_adapter import parent_of
from fairseq_plugins.adapters.process_state import close_tensorboard_writers
from fairseq_plugins.checkpoints.reading import open_checkpoint
from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.config.modes import fsdp_options
from fairseq_plugins.config.settings import CheckpointSettings
from fairseq_plugins.launch import signals, slurm
from fairseq_plugins.training.persistence import loop_records
from fsdp_mt.errors import CheckpointError, OptionError
from fsdp_mt.sharding.runtime import trace

logger = logging.getLogger(__name__)

_LONGEST_LABEL = 100
_INPUTS = {
    "task": ("data", "lang_dict", "source_dict", "target_dict", "fixed_dictionary"),
    "checkpoint": ("finetune_from_model", "continue_once"),
}
_OUTPUTS = {"save_dir": "checkpoint", "tensorboard_logdir": "common", "log_file": "common"}
_NAMES_THE_JOB = re.compile(r"\$\{hydra[:.]job\.(num|id|override_dirname)\}")


def run_name(recipe: str, overrides: Sequence[str], command: Sequence[str]) -> str:
    """Such as `lr-0.001_memory-shard_3fa29c1e`: the swept values, and a digest of all overrides.

    So a run keeps its name when the lists of choices change, and no other run has that name.
    """
    digest = hashlib.sha256(repr((recipe, sorted(_pairs(overrides)))).encode()).hexdigest()[:8]
    swept = _swept(overrides, command)
    label = "_".join(f"{key.rpartition('.')[2]}-{_bare(value)}" for key, value in swept)
    return f"{label[:_LONGEST_LABEL]}_{digest}".lstrip("_")


def _swept(overrides: Sequence[str], command: Sequence[str]) -> list[tuple[str, str]]:
    """The run's keys and values for which the command has several choices."""
    lists = {key: _bare(text) for key, text in _pairs(command) if re.search(r",|^glob\(", text)}
    return [(k, value) for k, value in _pairs(overrides) if k in lists and lists[k] != _bare(value)]


def _pairs(overrides: Sequence[str]) -> list[tuple[str, str]]:
    return [override.lstrip("+").partition("=")[::2] for override in overrides]


def _bare(value: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", value).strip("-")


def refuse_launchers(cfg: DictConfig) -> None:
    """Their ranks would meet at the same address for each run, and find the last run's entries."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise OptionError(
            "--multirun can't run under torchrun, whose ranks meet only once. Launch each run by "
            "itself, or set distributed_training.distributed_world_size and drop torchrun."
        )
    if cfg.distributed_training.distributed_port > 0 and slurm.count_tasks() > 1:
        raise OptionError(
            "--multirun can't run on several SLURM tasks, whose ranks meet only once. Submit a job "
            "for each run, or use one task."
        )


def set_apart(cfg: DictConfig, name: str, kept: Collection[str] = ()) -> None:
    """Put the name into each output path, but for those whose keys are in `kept`."""
    saving = CheckpointSettings.read(cfg.checkpoint)
    if "save_dir" not in kept and SaveDir(saving).checkpoints():
        logger.warning(
            "A run of this sweep saves in %s, and doesn't resume the checkpoints in %s itself. "
            "A command without --multirun does.",
            *(os.path.join(saving.save_dir, name), saving.save_dir),
        )
    for key, node in _OUTPUTS.items():
        if cfg[node][key] and key not in kept:
            path = Path(cfg[node][key])
            own = path.with_stem(f"{path.stem}_{name}") if key == "log_file" else path / name
            cfg[node][key] = str(own)


def has_ended(cfg: DictConfig) -> bool:
    """Whether the run has used up its updates or its patience. fairseq would train on even so."""
    last = SaveDir(CheckpointSettings.read(cfg.checkpoint)).last
    try:
        checkpoint = open_checkpoint(last, share=None, trust=fsdp_options(cfg).trust_checkpoint)
    except (CheckpointError, LookupError):  # the run starts afresh, or reports the fault
        return False
    updates, waited = checkpoint.num_updates or 0, checkpoint.patience.get("num_runs", 0)
    return 0 < cfg.optimization.max_update <= updates or 0 < cfg.checkpoint.patience <= waited


@contextlib.contextmanager
def one_of_several() -> Iterator[None]:
    """Let a run leave nothing to the next in this process, and a signal end them all."""
    loop_records.reset()
    heard = signals.count()
    with _own_logs():
        yield
    if signals.count() > heard:
        logger.warning("A signal has ended the sweep. The same command resumes it.")
        sys.exit(0)


@contextlib.contextmanager
def _own_logs() -> Iterator[None]:
    """fairseq opens its log file, TensorBoard and Weights & Biases for the life of the process."""
    logs = (logging.getLogger("fairseq_cli.train"), progress_bar.logger)
    handlers, level = {log: set(log.handlers) for log in logs}, trace.level
    try:
        yield
    finally:
        trace.setLevel(level)
        for log, earlier in handlers.items():
            for handler in set(log.handlers) - earlier:
                log.removeHandler(handler)
                handler.close()
        close_tensorboard_writers()
    if getattr(progress_bar.wandb, "run", None):
        progress_bar.wandb.finish()


def as_hydras_job(cfg: DictConfig) -> contextlib.AbstractContextManager[None]:
    """Keep this config apart from the others, if Hydra is running it as part of a sweep."""
    if not HydraConfig.initialized() or OmegaConf.is_missing(HydraConfig.get().job, "num"):
        return contextlib.nullcontext()
    hydra = HydraConfig.get()
    if not os.path.samefile(hydra.runtime.cwd, "."):
        _find_inputs(cfg, hydra.runtime.cwd)
    if _swept(hydra.overrides.task, sys.argv):
        refuse_launchers(cfg)
    elif int(hydra.job.num) == 0:  # Hydra's launchers need --multirun even for a single run
        return one_of_several()
    name = run_name(hydra.job.config_name, hydra.overrides.task, sys.argv)
    set_apart(cfg, name, kept=set(_outputs_of_its_own(cfg, hydra)))
    return one_of_several()


def _outputs_of_its_own(cfg: DictConfig, hydra: DictConfig) -> Iterator[str]:
    """The keys of the paths that the user's config already makes differ from run to run."""
    written = OmegaConf.to_container(parent_of(hydra))  # `cfg` has lost its interpolations
    has_own_folder = "${" in written["hydra"]["sweep"]["subdir"]
    swept = {key for key, _ in _swept(hydra.overrides.task, sys.argv)}
    for key, node in _OUTPUTS.items():
        text = str(written.get(node, {}).get(key))
        varies_with = {f"{node}.{key}", *re.findall(r"\$\{(.+?)\}", text)}
        is_inside = has_own_folder and not os.path.isabs(cfg[node][key] or "")
        if is_inside or _NAMES_THE_JOB.search(text) or (swept and swept <= varies_with):
            yield key


def _find_inputs(cfg: DictConfig, start: str) -> None:
    """Hydra has left the folder in which the user typed these paths."""
    for node, keys in _INPUTS.items():
        for key in keys:
            if cfg[node] and isinstance(text := cfg[node].get(key), str) and text:
                paths = text.split(os.pathsep)
                found = [p if os.path.exists(p) else os.path.join(start, p) for p in paths]
                if all(map(os.path.exists, found)):
                    cfg[node][key] = os.pathsep.join(found)
