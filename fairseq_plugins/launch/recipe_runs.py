"""Trains a recipe, or each run of a sweep over it, for `fsdp-mt train`."""

import itertools
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from fairseq_plugins.config.overrides import Choice, as_text, choices_of, parse_override
from fairseq_plugins.config.recipes import compose
from fairseq_plugins.finetuning.configuring import take_architecture
from fairseq_plugins.launch import sweeps
from fairseq_plugins.launch.launcher import launch_training
from fairseq_plugins.launch.preflight import check_run
from fairseq_plugins.reporting.run_record import LOG_LINE


def compose_recipe(recipe: Path, overrides: Sequence[str]) -> DictConfig:
    """The run's full config. One that finetunes gets the architecture of its model."""
    return compose(recipe, overrides, take_architecture)


def train(cfg: DictConfig) -> None:
    """What `fairseq-hydra-train` does with a config, but with a shorter log."""
    OmegaConf.set_struct(cfg, True)
    launch_training(cfg, _train_on_rank)


def compose_sweep(recipe: Path, overrides: Sequence[str]) -> list[DictConfig]:
    """A config for each combination of the overrides' choices, with outputs of its own."""
    runs = []
    for chosen in itertools.product(*map(choices_of, overrides)):
        cfg = compose_recipe(recipe, [choice.typed for choice in chosen])
        sweeps.refuse_launchers(cfg)
        spelt = [_spelling(choice, cfg) for choice in chosen]
        sweeps.set_apart(cfg, sweeps.run_name(recipe.stem, spelt, overrides))
        runs.append(cfg)
    return runs


def _spelling(choice: Choice, cfg: DictConfig) -> str:
    """For a run's name. `1e-3` and `0.001` are one learning rate, but they are two folders."""
    typed, respelt = map(parse_override, choice)
    text = as_text(typed.text)
    is_other = text != as_text(respelt.text) and OmegaConf.select(cfg, typed.key) == text
    return choice.typed if is_other else choice.in_hydras_words


def train_sweep(runs: Sequence[DictConfig]) -> None:
    """One after the other. All are checked first, so that none is refused hours later."""
    for cfg in runs:
        check_run(cfg)
    for number, cfg in enumerate(runs, 1):
        title = f"Run {number} of {len(runs)}: {cfg.checkpoint.save_dir}"
        if sweeps.has_ended(cfg):
            print(f"{title} has ended already", flush=True)
            continue
        print(title, flush=True)
        with sweeps.one_of_several():
            train(cfg)


def _train_on_rank(cfg: DictConfig) -> None:
    from fairseq_cli import train as fairseq_train

    for handler in list(logging.root.handlers):
        if not isinstance(handler, logging.FileHandler):  # as is the save directory's log
            logging.root.removeHandler(handler)
    logging.root.addHandler(screen := logging.StreamHandler(sys.stdout))
    screen.setFormatter(LOG_LINE)
    is_first = not cfg.distributed_training.distributed_rank
    logging.root.setLevel(logging.INFO if is_first else logging.WARNING)
    # fairseq logs the whole config and model as objects, and every step of making batches.
    fairseq_train.logger.addFilter(
        lambda record: isinstance(record.msg, str) and not record.msg.startswith("num. ")
    )
    for name in ("fairseq.data", "fairseq.tasks", "fairseq.trainer", "fairseq.utils"):
        logging.getLogger(name).setLevel(logging.WARNING)
    fairseq_train.main(cfg)
