"""The legal transitions between a unit's training states."""

import functools
from enum import Enum

from fairscale.nn.data_parallel import TrainingState

from fsdp_mt.errors import ShardingError

IDLE = TrainingState.IDLE
FORWARD = TrainingState.FORWARD
BACKWARD_PRE = TrainingState.BACKWARD_PRE
BACKWARD_POST = TrainingState.BACKWARD_POST
SUMMONED = TrainingState.SUMMON_FULL_PARAMS


class Event(Enum):
    """What can happen to a unit. Each value completes "can't ..."."""

    START_FORWARD = "start a forward pass"
    END_FORWARD = "end a forward pass"
    REPLAY = "replay a forward pass"
    START_BACKWARD = "start a backward pass"
    REDUCE = "reduce its gradients"
    END_BACKWARD = "end a backward pass"
    SUMMON = "summon its full parameters"
    RELEASE = "release its full parameters"


TRANSITIONS: dict[Event, dict[TrainingState, TrainingState]] = {
    Event.START_FORWARD: {IDLE: FORWARD},
    Event.END_FORWARD: {FORWARD: IDLE},
    # A replay leaves the state as it found it: IDLE, if backward has not reached the unit yet.
    Event.REPLAY: {IDLE: IDLE, BACKWARD_PRE: BACKWARD_PRE, BACKWARD_POST: BACKWARD_POST},
    # A unit that was called twice goes through backward twice.
    Event.START_BACKWARD: {
        IDLE: BACKWARD_PRE,
        BACKWARD_PRE: BACKWARD_PRE,
        BACKWARD_POST: BACKWARD_PRE,
    },
    # From IDLE: a criterion used the root's weights, but none of its outputs.
    Event.REDUCE: {IDLE: BACKWARD_POST, BACKWARD_PRE: BACKWARD_POST, BACKWARD_POST: BACKWARD_POST},
    # From IDLE: the unit was skipped. From BACKWARD_PRE: frozen, unused, or backward failed.
    Event.END_BACKWARD: {IDLE: IDLE, BACKWARD_PRE: IDLE, BACKWARD_POST: IDLE},
    Event.SUMMON: {IDLE: SUMMONED},
    Event.RELEASE: {SUMMONED: IDLE},
}

_LIKELY_CAUSE = {
    IDLE: "its training_state was set from outside",
    FORWARD: "its own forward pass calls it, runs a backward pass, or reads its state dict",
    BACKWARD_PRE: "a backward hook reads its state dict or its full parameters",
    BACKWARD_POST: "a backward hook reads its state dict or its full parameters",
    SUMMONED: "it is used inside summon_full_params(); leave that context first",
}


@functools.lru_cache(maxsize=4096)
def transition(unit: str, state: TrainingState, event: Event) -> tuple[TrainingState, str]:
    """The state after `event` and a line for the trace, or an error with the likely cause."""
    legal = TRANSITIONS[event]
    if state not in legal:
        needed = " or ".join(source.name for source in legal)
        raise ShardingError(
            f"{unit} can't {event.value} in state {state.name}; it must be in {needed}. "
            f"Probably {_LIKELY_CAUSE[state]}."
        )
    return legal[state], f"{event.name.lower()}: {state.name} -> {legal[state].name}"
