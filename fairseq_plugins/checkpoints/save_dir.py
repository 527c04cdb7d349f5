"""The names of checkpoints in a save directory: which a save takes, and which it removes."""

import re
from pathlib import Path
from typing import Any

from fairseq_plugins.checkpoints.stock_shards import SHARD_ENDING


class SaveDir:
    """fairseq's naming and `--keep-*` rules, from its `checkpoint` node."""

    def __init__(self, cfg: Any) -> None:
        self._cfg = cfg
        self.path = Path(cfg.save_dir)
        self.suffix = cfg.checkpoint_suffix or ""
        self.last = self._named("_last")
        self._by_score = f".best_{cfg.best_checkpoint_metric}_"

    def checkpoints(self) -> list[Path]:
        """All that a run has written here. Stock fairseq's shards count under one name."""
        middle = r"_last|_best|\d+|_\d+_\d+|\.best_.+_-?[\d.]+"
        pattern = re.compile(f"checkpoint({middle}){re.escape(self.suffix)}\\.pt")
        names = {SHARD_ENDING.sub(".pt", path.name) for path in self.path.glob("checkpoint*")}
        return sorted(self.path / name for name in names if pattern.fullmatch(name))

    def due(
        self, epoch: int, updates: int, is_epoch_end: bool, score: float | None, is_best: bool
    ) -> list[Path]:
        """The names for a regular save. The last one, from which runs resume, comes last."""
        cfg, paths = self._cfg, []
        if is_epoch_end and not cfg.no_epoch_checkpoints and epoch % cfg.save_interval == 0:
            paths.append(self._named(str(epoch)))
        period = cfg.save_interval_updates
        if not is_epoch_end and period > 0 and updates % period == 0:
            paths.append(self._named(f"_{epoch}_{updates}"))
        if is_best:
            paths.append(self._named("_best"))
        if score is not None and cfg.keep_best_checkpoints > 0:
            paths += self._place_among_the_best(score)
        return paths if cfg.no_last_checkpoints else [*paths, self.last]

    def for_interruption(self, epoch: int, updates: int) -> list[Path]:
        return [self._named(f"_{epoch}_{updates}") if self._cfg.no_last_checkpoints else self.last]

    def outdated(self) -> list[Path]:
        cfg = self._cfg
        period = cfg.keep_interval_updates_pattern
        by_update = [item for item in self._ranked(r"_\d+_(\d+)") if period < 1 or item[0] % period]
        rankings = [
            (by_update, cfg.keep_interval_updates),
            (self._ranked(r"(\d+)"), cfg.keep_last_epochs),
            (self._best_first(), cfg.keep_best_checkpoints),
        ]
        return [path for ranking, keep in rankings if keep > 0 for _, path in ranking[keep:]]

    def _place_among_the_best(self, score: float) -> list[Path]:
        kept = self._best_first()[: self._cfg.keep_best_checkpoints]
        if len(kept) == self._cfg.keep_best_checkpoints:
            gain = round(score, 3) - kept[-1][0]
            if not (gain if self._cfg.maximize_best_checkpoint_metric else -gain) >= 0:
                return []
        # As in fairseq, a fourth decimal tells equal scores apart.
        paths = [self._named(f"{self._by_score}{score:.3f}{digit}") for digit in range(10)]
        return [path for path in paths if not path.exists()][:1]

    def _best_first(self) -> list[tuple[float, Path]]:
        ranking = self._ranked(re.escape(self._by_score) + r"(-?\d+\.\d{3})\d*")
        return ranking if self._cfg.maximize_best_checkpoint_metric else ranking[::-1]

    def _ranked(self, middle: str) -> list[tuple[float, Path]]:
        """The checkpoints with such a name, each with the number in it, highest first."""
        pattern = re.compile(f"checkpoint{middle}{re.escape(self.suffix)}\\.pt")
        matches = (pattern.fullmatch(path.name) for path in self.path.glob("checkpoint*"))
        return sorted(((float(m[1]), self.path / m[0]) for m in matches if m), reverse=True)

    def _named(self, middle: str) -> Path:
        return self.path / f"checkpoint{middle}{self.suffix}.pt"
