"""How a run on the stream grows with its pairs and with its directions. All times are CPU time.

python -m benchmarks.loading.scaling [pairs] [directions]
"""

import argparse
import itertools
import json
import multiprocessing
import os
import pickle
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.loading.generated_folders import write_folder

_UPDATES, _OPEN_FILES = 5, 1024


class _Measured(BaseException):
    """Ends a run before it validates."""


def _private_bytes() -> int:
    """With the pages of any mapped files that only this process has read."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Private_"))


def _measure(data: Path, overrides: list[str], saves: bool) -> dict[str, float]:
    """The `tiny` recipe, in a new process, whose imports count too."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    import torch

    from fairseq_plugins.training.trainer import Trainer
    from fsdp_mt_cli.main import main

    torch.set_num_threads(1)
    step, times, found = Trainer.train_step, [], {}

    def timed_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        times.append(time.process_time())
        if len(times) <= _UPDATES:
            return step(trainer, *args, **kwargs)
        iterator = trainer.iterators["train"]
        found["Private MB"] = _private_bytes() / 1e6
        found["State, kB"] = len(pickle.dumps(iterator.state_dict())) / 1e3
        if saves:
            trainer.checkpointer.saver_for_interruption()()
        found["Pass's end, s"] = _end_of_pass(iterator)
        raise _Measured

    Trainer.train_step = timed_step  # type: ignore[method-assign]
    options = [f"task.data={data}", "task.loader=stream", "common.cpu=true", *overrides]
    try:
        main(["train", "tiny", f"checkpoint.save_dir={data}-run", *options])
    except _Measured:
        update = statistics.median(b - a for a, b in itertools.pairwise(times[1:]))
        return {"First update, s": times[0], "An update, s": update} | found
    raise SystemExit("The run has ended early.")


def _end_of_pass(iterator: Any) -> float:
    """The time to go there, and to read 20 micro-batches across it."""
    state = json.loads(json.dumps(iterator.state_dict()))
    sizes = [source.size for source in iterator.dataset.collate.sources]
    state["stream"] |= {"taken": [size - 1 for size in sizes], "held": [[], []], "batch_sizes": []}
    start = time.process_time()
    iterator.load_state_dict(state)
    for _ in zip(range(20), iterator.next_epoch_itr(), strict=False):
        pass
    return time.process_time() - start


def _run(name: str, data: Path, *overrides: str, saves: bool = False) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return {"Run": name} | process.submit(_measure, data, list(overrides), saves).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["pairs", "directions"])
    parts, rows = parser.parse_args().parts, []
    with tempfile.TemporaryDirectory() as scratch:
        for pairs in (10**5, 10**8) if "pairs" in parts else ():
            data = write_folder(Path(scratch, f"pairs{pairs}"), 1, pairs, 8000, mean=6)
            rows.append(_run(f"{pairs:,} pairs", data, saves=True))
            rows.append(_run(f"{pairs:,} pairs, resumed", data))
        for count in (10, 2500) if "directions" in parts else ():
            data = write_folder(Path(scratch, f"directions{count}"), count, 2000, 256_000, mean=15)
            rows.append(_run(f"{count:,} directions", data))
    print(tabulate(rows, "keys", "github", ".2f"))


if __name__ == "__main__":
    main()
