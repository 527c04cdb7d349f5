"""The names of checkpoints in a save directory: which a save takes, and which it removes."""

import re
from pathlib import Path

from fairseq_plugins.checkpoints.reading import find_checkpoint
from fairseq_plugins.checkpoints.stock_shards import SHARD_ENDING
from fairseq_plugins.config.settings import CheckpointSettings


class SaveDir:
    """fairseq's naming and `--keep-*` rules, and its rules for where a run starts."""

    def __init__(self, settings: CheckpointSettings) -> None:
        self._settings = settings
        self.path = Path(settings.save_dir)
        self.suffix = settings.checkpoint_suffix or ""
        self.last = self._named("_last")
        self.lock = self.path / f".lock{self.suffix}"
        self._by_score = f".best_{settings.best_checkpoint_metric}_"

    def checkpoints(self) -> list[Path]:
        """All that a run has written here. Stock fairseq's shards count under one name."""
        middle = r"_last|_best|\d+|_\d+_\d+|\.best_.+_-?[\d.]+"
        pattern = re.compile(f"checkpoint({middle}){re.escape(self.suffix)}\\.pt")
        names = {SHARD_ENDING.sub(".pt", path.name) for path in self.path.glob("checkpoint*")}
        return sorted(self.path / name for name in names if pattern.fullmatch(name))

    def named_source(self) -> tuple[str, Path] | None:
        """The option that names the checkpoint to start from, and its path.

        It is None if the run starts from its own checkpoints, or afresh.
        """
        if self._settings.restore_file != "checkpoint_last.pt":
            path = Path(self._settings.restore_file)
            path = path.with_stem(path.stem + self.suffix) if path.suffix == ".pt" else path
            return None if path.resolve() == self.last.resolve() else ("restore_file", path)
        own = [path.resolve() for path in self.checkpoints()]
        for option in ("continue_once", "finetune_from_model"):
            if (named := getattr(self._settings, option)) and self.last.resolve() not in own:
                path = find_checkpoint(Path(named))
                if not own or path.resolve() in own:
                    return option, path
        return None

    def due(
        self, epoch: int, updates: int, is_epoch_end: bool, score: float | None, is_best: bool
    ) -> list[Path]:
        """The names for a regular save. The last one, from which runs resume, comes last."""
        settings, paths = self._settings, []
        if (
            is_epoch_end
            and not settings.no_epoch_checkpoints
            and epoch % settings.save_interval == 0
        ):
            paths.append(self._named(str(epoch)))
        period = settings.save_interval_updates
        if not is_epoch_end and period > 0 and updates % period == 0:
            paths.append(self._named(f"_{epoch}_{updates}"))
        if is_best:
            paths.append(self._named("_best"))
        if score is not None and settings.keep_best_checkpoints > 0:
            paths += self._place_among_the_best(score)
        return paths if settings.no_last_checkpoints else [*paths, self.last]

    def for_interruption(self, epoch: int, updates: int) -> list[Path]:
        return [
            self._named(f"_{epoch}_{updates}") if self._settings.no_last_checkpoints else self.last
        ]

    def outdated(self) -> list[Path]:
        settings = self._settings
        period = settings.keep_interval_updates_pattern
        by_update = [item for item in self._ranked(r"_\d+_(\d+)") if period < 1 or item[0] % period]
        rankings = [
            (by_update, settings.keep_interval_updates),
            (self._ranked(r"(\d+)"), settings.keep_last_epochs),
            (self._best_first(), settings.keep_best_checkpoints),
        ]
        return [path for ranking, keep in rankings if keep > 0 for _, path in ranking[keep:]]

    def _place_among_the_best(self, score: float) -> list[Path]:
        kept = self._best_first()[: self._settings.keep_best_checkpoints]
        if len(kept) == self._settings.keep_best_checkpoints:
            gain = round(score, 3) - kept[-1][0]
            if not (gain if self._settings.maximize_best_checkpoint_metric else -gain) >= 0:
                return []
        # As in fairseq, a fourth decimal tells equal scores apart.
        paths = [self._named(f"{self._by_score}{score:.3f}{digit}") for digit in range(10)]
        return [path for path in paths if not path.exists()][:1]

    def _best_first(self) -> list[tuple[float, Path]]:
        ranking = self._ranked(re.escape(self._by_score) + r"(-?\d+\.\d{3})\d*")
        return ranking if self._settings.maximize_best_checkpoint_metric else ranking[::-1]

    def _ranked(self, middle: str) -> list[tuple[float, Path]]:
        """The checkpoints with such a name, each with the number in it, highest first."""
        pattern = re.compile(f"checkpoint{middle}{re.escape(self.suffix)}\\.pt")
        matches = (pattern.fullmatch(path.name) for path in self.path.glob("checkpoint*"))
        return sorted(((float(m[1]), self.path / m[0]) for m in matches if m), reverse=True)

    def _named(self, middle: str) -> Path:
        return self.path / f"checkpoint{middle}{self.suffix}.pt"
