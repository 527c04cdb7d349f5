"""The best score and the patience, which fairseq's training loop keeps on two of its functions."""

import sys
from collections.abc import Mapping
from typing import Any

from fairseq import checkpoint_utils


def best_score() -> float | None:
    return getattr(checkpoint_utils.save_checkpoint, "best", None)


def set_best_score(score: float) -> None:
    checkpoint_utils.save_checkpoint.best = score


def patience() -> dict[str, Any]:
    """The record of early stopping: `best` and `num_runs`, once there has been a validation."""
    return dict(next(filter(None, _patience_records()), {}))


def reset(best: float | None = None, patience: Mapping[str, Any] | None = None) -> None:
    """Forget an earlier run's records, and take these in their place."""
    vars(checkpoint_utils.save_checkpoint).pop("best", None)
    if best is not None:
        set_best_score(best)
    known = {key: value for key, value in (patience or {}).items() if key in ("best", "num_runs")}
    for record in _patience_records():
        record.clear()
        record.update(known)


def _patience_records() -> list[dict[str, Any]]:
    """Under `python -m`, the loop's module is __main__, and __mp_main__ in the ranks it spawns."""
    modules = map(sys.modules.get, ("fairseq_cli.train", "__main__", "__mp_main__"))
    return [vars(m.should_stop_early) for m in modules if m and hasattr(m, "should_stop_early")]
