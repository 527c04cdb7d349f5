"""What a run leaves beside its checkpoints: its config, its versions and its log."""

import contextlib
import datetime
import fcntl
import functools
import io
import itertools
import logging
import os
import platform
import shlex
import shutil
import socket
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch
from omegaconf import DictConfig

from fairseq_plugins.reporting.recipe_text import recipe_text
from fsdp_mt.errors import FsdpMtError, TrainingError, describe

logger = logging.getLogger(__name__)

LOG_LINE = logging.Formatter(
    "%(asctime)s | %(levelname)s | %(name)s | %(message)s", "%Y-%m-%d %H:%M:%S"
)

_OURS = "# Written by fsdp-mt at the start of a run.\n"
_LIBRARIES = [
    *("fsdp-mt", "torch", "fairseq", "fairscale", "hydra-core", "omegaconf", "numpy"),
    *("sentencepiece", "sacrebleu", "apex"),
]
_TAIL = 2**16  # bytes of the log in which another rank's error is looked for


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    suffix: str
    recipe: str
    opening: str  # this start's first line in the log, which no other start has
    warnings: str = ""  # the lines that were logged before the job had the folder

    @classmethod
    def of(cls, cfg: DictConfig, warnings: str = "") -> "RunRecord | None":
        """None with `--no-save`. Call it before the launcher puts a rank's place into `cfg`."""
        saving = cfg.checkpoint
        if saving.no_save:
            return None
        opening = (
            f"Started at {datetime.datetime.now().astimezone().isoformat()} as process "
            f"{os.getpid()} on {socket.gethostname()}, in {os.getcwd()}: {shlex.join(sys.argv)}"
        )
        folder, suffix = Path(saving.save_dir), saving.checkpoint_suffix or ""
        return cls(folder, suffix, recipe_text(cfg), opening, warnings)

    @property
    def log(self) -> Path:
        """Not `train.log`, which is where many scripts send their output."""
        return self.folder / f"fsdp-mt{self.suffix}.log"

    @contextlib.contextmanager
    def kept(self, is_first_rank: bool) -> Iterator[None]:
        """For each rank, once the job has the folder's lock. Only an error comes from others."""
        with self._written() if is_first_rank else contextlib.nullcontext():
            try:
                yield
            except Exception as error:
                self._note_error(error)
                raise

    @contextlib.contextmanager
    def watching_ranks(self) -> Iterator[None]:
        """For their launcher, since a rank that is killed can't say so itself."""
        try:
            yield
        except TrainingError as error:
            with contextlib.suppress(OSError), self.log.open("rb") as lines:
                opening = _encoded(self.opening.splitlines()[0])
                if any(opening in line for line in lines):  # or else the folder is another job's
                    self._note_error(error)
            raise

    @contextlib.contextmanager
    def _written(self) -> Iterator[None]:
        _write_anew(self.folder / f"config{self.suffix}.yaml", self.recipe)
        _write_anew(self.folder / f"versions{self.suffix}.txt", _versions())
        _unshare(self.log)
        handler = _LogFile(self.log, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(LOG_LINE)
        handler.handle(_entry(logging.INFO, f"{self.opening}\n{self.warnings}".rstrip("\n")))
        logging.root.addHandler(handler)
        try:
            yield
        finally:
            logging.root.removeHandler(handler)
            with contextlib.suppress(OSError):  # which would hide the error that ends the run
                handler.close()

    def _note_error(self, error: Exception) -> None:
        """Once, however many ranks have it. A disk that has failed must not hide the error."""
        is_plain = isinstance(error, FsdpMtError | FileNotFoundError | PermissionError)
        text = describe(error) if is_plain else traceback.format_exc().rstrip()
        with contextlib.suppress(OSError), self.log.open("r+b") as file:
            with contextlib.suppress(OSError):  # the file system may have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
            this_start = file.read().rpartition(b" | Started at ")[2]
            if _encoded(text) not in this_start:
                with self.log.open("ab") as end:
                    end.write(_encoded(LOG_LINE.format(_entry(logging.ERROR, text)) + "\n"))


@contextlib.contextmanager
def copying_warnings() -> Iterator[io.StringIO]:
    """The plugin's, as lines of the log. They still go where they would have gone."""
    plugin, copier = logging.getLogger("fairseq_plugins"), logging.StreamHandler(io.StringIO())
    copier.setLevel(logging.WARNING)
    copier.setFormatter(LOG_LINE)
    # Python prints warnings by itself only as long as it finds no handler.
    screen = [logging.lastResort] if logging.lastResort and not plugin.hasHandlers() else []
    with contextlib.ExitStack() as stack:
        for handler in (copier, *screen):
            plugin.addHandler(handler)
            stack.callback(plugin.removeHandler, handler)
        yield copier.stream


class _LogFile(logging.FileHandler):
    """On a full disk, Python's handler would print a traceback for each line."""

    _has_warned = False

    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(error := sys.exc_info()[1], OSError) and not self._has_warned:
            self._has_warned = True
            logger.warning("Can't write to %s: %s.", self.baseFilename, error.strerror)


def _entry(level: int, message: str) -> logging.LogRecord:
    """A line for the file alone."""
    return logger.makeRecord(logger.name, level, __file__, 0, message, (), None)


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def _write_anew(path: Path, text: str) -> None:
    """Other content of an earlier start gets the next number. A user's own file stays."""
    content = _encoded(_OURS + text)
    earlier = path.read_bytes() if path.is_file() else None
    if earlier == content:
        return
    if earlier is not None and not earlier.startswith(_encoded(_OURS)):
        _write_anew(path.with_name(f"fsdp-mt-{path.name}"), text)
        return
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content)
    if earlier is not None:
        numbered = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
        path.rename(next(each for each in numbered if not os.path.lexists(each)))
    draft.replace(path)


def _unshare(path: Path) -> None:
    """A folder of links to another run's files must not write into that run's log."""
    if path.is_file() and (path.is_symlink() or path.stat().st_nlink > 1):
        Path(shutil.copyfile(path, path.with_name(f".{path.name}.draft"))).replace(path)


@functools.cache
def _versions() -> str:
    """In the form of a requirements file."""
    cuda = f", CUDA {torch.version.cuda}" if torch.version.cuda else ""
    lines = [f"# Python {platform.python_version()} on {platform.platform()}{cuda}"]
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            lines.append(f"{name}=={metadata.version(name)}")
    return "\n".join(lines) + "\n"
