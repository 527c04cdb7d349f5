"""The best score and the patience, which fairseq's training loop keeps on two of its functions."""

import sys
from collections.abc import Mapping
from typing import Any

from fairseq import checkpoint_utils


def best_score() -> float | None:
    return getattr(checkpoint_utils.save_checkpoint, "best", None)


def set_best_score(score: float) -> None:
    checkpoint_utils.save_checkpoint.best = score


def loop_state() -> dict[str, Any]:
    """Both, under their keys in a checkpoint's `extra_state`."""
    patience = next(filter(None, _patience_records()), {})
    return {"patience": dict(patience)} | ({} if best_score() is None else {"best": best_score()})


def set_loop_state(state: Mapping[str, Any]) -> None:
    vars(checkpoint_utils.save_checkpoint).pop("best", None)
    if "best" in state:
        set_best_score(state["best"])
    patience = state.get("patience", {})
    for record in _patience_records():
        record.clear()
        record.update({key: patience[key] for key in ("best", "num_runs") if key in patience})


def _patience_records() -> list[dict[str, Any]]:
    """Under `python -m`, the loop's module is __main__, and __mp_main__ in the ranks it spawns."""
    modules = map(sys.modules.get, ("fairseq_cli.train", "__main__", "__mp_main__"))
    return [vars(m.should_stop_early) for m in modules if m and hasattr(m, "should_stop_early")]
