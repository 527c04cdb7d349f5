"""What a checkpoint holds. Its keys are known here, and everything else asks by name.

docs/formats.md describes the same for users.
"""

import copy
import dataclasses
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from fairseq.dataclass.configs import FairseqConfig
from omegaconf import OmegaConf

from fairseq_plugins.checkpoints.stored_config import stored_options
from fairseq_plugins.checkpoints.stored_languages import stored_settings
from fairseq_plugins.config.model_options import MARIAN_OPTIONS
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import CheckpointError

FORMAT_VERSION = 4

State = dict[str, Any]
Weights = dict[str, Any]  # by the unsharded model's names
DirectionScores = dict[str, dict[str, float]]  # by direction, and then by metric

SUBWORD_KEYS = ("subword_model", "target_subword_model")  # of a task's state

_AVERAGES = ("ema", "ema_fp32_params")
# The ways to the parts that grow with the model.
LARGE_PARTS = {("model",), ("last_optimizer_state",), *(("extra_state", key) for key in _AVERAGES)}


@dataclass(frozen=True)
class Checkpoint:
    """One of ours or of stock fairseq, of any release. What it lacks is None or empty."""

    path: Path
    state: State

    @property
    def format_version(self) -> int | None:
        return self._ours.get("format_version")

    @property
    def saved_at(self) -> float | None:
        """In seconds since 1970. A file's own time is lost when it is copied."""
        return self._ours.get("time")

    # The model.

    @property
    def weights(self) -> Weights:
        return self.state["model"]

    @property
    def average(self) -> Weights | None:
        """The moving average of the weights, in its most exact form."""
        return self._extra.get("ema_fp32_params") or self._extra.get("ema")

    @property
    def average_as_trained(self) -> Weights | None:
        """The same in the precision of the run's average, which fairseq seeds a new one from."""
        return self._extra.get("ema")

    @property
    def criterion_state(self) -> State:
        return self.state["criterion"]

    @property
    def model_node(self) -> Any:
        """The model's options as they were stored: a Namespace, or else a mapping."""
        return self.state["cfg"]["model"]

    def options(self, node: str) -> dict[str, Any]:
        """One node of the run's config."""
        return stored_options(self.state, node)

    # The vocabulary.

    @property
    def task_state(self) -> State:
        return self.state.get("task_state") or {}

    @property
    def carries_vocabulary(self) -> bool:
        """Whether it is of `fsdp_translation`, and so works without its data."""
        return "language_settings" in self.task_state

    @property
    def subwords(self) -> Subwords | None:
        model, target_model = map(self.task_state.get, SUBWORD_KEYS)
        return Subwords(model, target_model) if model else None

    def require_vocabulary(self, remedy: str) -> None:
        if not self.carries_vocabulary:
            raise CheckpointError(
                f"{self.path} doesn't carry its vocabulary, as it wasn't trained with the task "
                f"fsdp_translation. {remedy}"
            )

    @property
    def recorded_symbols(self) -> dict[str, list[str]]:
        """Those of another task, whose own state has none."""
        return self._ours.get("vocabulary", {})

    @property
    def language_settings(self) -> dict[str, Any]:
        return stored_settings(self.task_state, self.options("task"))

    # The progress of its run.

    @property
    def can_resume(self) -> bool:
        """False if it holds only weights."""
        return bool(self.history) and "train_iterator" in self._extra

    @property
    def history(self) -> list[State]:
        """An entry for its run, after one for each run that this one continued."""
        return self.state.get("optimizer_history") or []

    @property
    def num_updates(self) -> int | None:
        return self.history[-1].get("num_updates") if self.history else None

    @property
    def optimizer_state(self) -> State | None:
        return self.state.get("last_optimizer_state")

    @property
    def scheduler_state(self) -> State:
        return self.history[-1]["lr_scheduler_state"]

    @property
    def position(self) -> State:
        """The state of the training iterator."""
        return self._extra["train_iterator"]

    @property
    def last_score(self) -> float | None:
        return self._extra.get("val_loss")

    @property
    def best_score(self) -> float | None:
        return self._extra.get("best")

    @property
    def patience(self) -> State:
        """The record of fairseq's early stopping: `best` and `num_runs`."""
        return self._extra.get("patience", {})

    @property
    def start_scores(self) -> dict[str, DirectionScores]:
        """Those of the model that its run finetunes, by validation subset."""
        return self._extra.get("start_scores", {})

    @property
    def meters(self) -> State | None:
        return self._extra.get("metrics")

    @property
    def training_time(self) -> float:
        return self._extra.get("previous_training_time", 0)

    @property
    def random_states(self) -> list[Any]:
        """One for each rank that saved it."""
        return self._extra.get("random_states") or []

    @property
    def extra_state(self) -> State:
        """What fairseq's loader returns to its caller, without the large tensors."""
        return {key: value for key, value in self._extra.items() if "ema" not in key}

    def with_vocabulary(
        self, symbols: Mapping[str, list[str]], adapt: Callable[[Weights], Weights]
    ) -> "Checkpoint":
        """A copy with these symbols in the task's state, and each set of weights adapted."""
        averages = {key: adapt(self._extra[key]) for key in _AVERAGES if self._extra.get(key)}
        changed = {
            "model": adapt(self.weights),
            "extra_state": self._extra | averages,
            "task_state": self.task_state | dict(symbols),
        }
        return dataclasses.replace(self, state=self.state | changed)

    @property
    def _ours(self) -> State:
        return self.state.get("fsdp_mt", {})

    @property
    def _extra(self) -> State:
        return self.state.get("extra_state", {})


def default_config() -> State:
    """All of fairseq's nodes, for the config of a model that no run of ours has trained."""
    return OmegaConf.to_container(OmegaConf.structured(FairseqConfig), enum_to_str=True)


def model_state(config: State, weights: Weights, task_state: State) -> State:
    """A checkpoint that holds only a model."""
    return {
        "args": None,
        "cfg": config,
        "model": _with_zeroed_markers(weights),
        "task_state": task_state,
        # fairseq's commands look for these two.
        "optimizer_history": [{"criterion_name": "", "lr_scheduler_state": {}, "num_updates": 0}],
        "extra_state": {},
        "fsdp_mt": {"format_version": _lowest_version(config, task_state)},
    }


def _lowest_version(config: State, task_state: State) -> int:
    """The lowest that says all of it, so that earlier releases read what they can."""
    model = stored_options({"cfg": config}, "model")
    is_marian = any(map(model.get, MARIAN_OPTIONS)) or model.get("activation_fn") == "swish"
    if is_marian or task_state.get("target_subword_model"):
        return 4
    return 3 if task_state.get("language_settings", {}).get("keep_source_eos") else 2


def _with_zeroed_markers(weights: Weights) -> Weights:
    """fairseq's `_float_tensor` buffers mark a type and a device, and are never initialised."""
    zeroed = copy.copy(weights)  # with the modules' versions, which a state dict carries
    for name, tensor in weights.items():
        if name.rpartition(".")[2] == "_float_tensor":
            zeroed[name] = torch.zeros(tensor.shape, dtype=tensor.dtype)
    return zeroed


@dataclass(frozen=True)
class TrainerState:
    """What a trainer adds to its model's state."""

    symbols: dict[str, list[str]]  # of the task
    criterion_name: str
    criterion: State | None
    optimizer_name: str
    optimizer: State | None
    scheduler: State
    num_updates: int
    earlier_history: list[State]
    meters: State
    training_time: float
    averages: tuple[Weights, ...]  # none, the EMA, or fairseq's EMA and its fp32 copy
    start_scores: dict[str, DirectionScores]

    def added_to(self, model: State) -> State:
        own_history = {
            "criterion_name": self.criterion_name,
            "optimizer_name": self.optimizer_name,
            "lr_scheduler_state": self.scheduler,
            "num_updates": self.num_updates,
        }
        extra = {"metrics": self.meters, "previous_training_time": self.training_time}
        extra |= {"start_scores": self.start_scores} if self.start_scores else {}
        averages = map(_with_zeroed_markers, self.averages)
        unrecorded = {k: v for k, v in self.symbols.items() if k not in model["task_state"]}
        state = model | {
            "criterion": self.criterion,
            "optimizer_history": [*self.earlier_history, own_history],
            "extra_state": extra | dict(zip(_AVERAGES, averages, strict=False)),
            "fsdp_mt": model["fsdp_mt"] | {"time": time.time(), "vocabulary": unrecorded},
        }
        return state if self.optimizer is None else state | {"last_optimizer_state": self.optimizer}


@dataclass(frozen=True)
class LoopState:
    """What the training loop adds to its trainer's state."""

    position: State
    last_score: float | None
    best_score: float | None
    patience: State
    random_states: list[Any]

    def added_to(self, trainer: State) -> State:
        extra = {
            "patience": self.patience,
            "val_loss": self.last_score,
            "train_iterator": self.position,
            "random_states": self.random_states,
        }
        if self.best_score is not None:
            extra["best"] = self.best_score
        return trainer | {"extra_state": trainer["extra_state"] | extra}


def without_task_state(state: State) -> State:
    return state | {"task_state": None}
