"""The target tokens that one core plans and collates in a second of CPU time, and the rows' fill.

python -m benchmarks.loading.throughput [DATA...]
"""

import argparse
import collections
import logging
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.loading.generated_folders import write_folder
from fairseq_plugins.data.streaming.stream_iterator import Serving, StreamIterator
from fairseq_plugins.tasks.translation import FsdpTranslationTask, inference_config
from fairseq_plugins.training.uploading import PACKED, Packer
from fsdp_mt.batching.shape import Shape, usual_shape
from fsdp_mt.stream.cutting import BatchLimits

_TOKENS = 10**6  # of a measurement
_RANKS, _ROUNDS = 1024, 6


def _stream(data: Path) -> Any:
    tokens = {"encoder_langtok": "src", "decoder_langtok": True}
    task = FsdpTranslationTask.setup_task(
        inference_config(data=str(data), loader="stream", virtual_epoch_size=10**12, **tokens)
    )
    task.load_dataset("train")
    return task.dataset("train")


def _read(stream: Any, limits: BatchLimits, ranks: int, count: int) -> tuple[list[Any], float]:
    """Rows are also packed, as a data worker packs them."""
    iterator = StreamIterator(stream, Serving(limits, 1, 0, ranks, (1,), 0, 0), 1, 0)
    if limits.rows:
        iterator.collate_fn = Packer(1, torch.device("cpu"), limits.rows)
    batches, start = iterator.next_epoch_itr(), time.process_time()
    return [next(batches) for _ in range(count)], time.process_time() - start


def _describe(stream: Any, tokens: int, rows: Shape | None) -> dict[str, Any]:
    limits = BatchLimits(tokens, None, 1, rows, 1024, 1024)
    batches, seconds = _read(stream, limits, 1, _TOKENS // tokens)
    found = {
        "Max tokens": tokens,
        "Batches": "rows" if rows else "padded",
        "M tokens/s": sum(batch["ntokens"] for batch in batches) / seconds / 1e6,
    }
    if tokens == 4096:
        found[f"ms for 1 of {_RANKS} ranks"] = (
            _read(stream, limits, _RANKS, _ROUNDS)[1] * 1e3 / _ROUNDS
        )
    if rows:
        packed = [batch[PACKED] for batch in batches]
        real = sum(each.lengths.sum(axis=1).max() for each in packed)
        found["Fill of the fuller side"] = real / sum(math.prod(p.row_shape) for p in packed)
        found["Shapes"] = len(collections.Counter(each.row_shape for each in packed))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="*", type=Path, help="data folders (default: generated ones)")
    folders, rows = parser.parse_args().data, []
    torch.set_num_threads(1)  # as in a data worker
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for folder in folders or (
            write_folder(Path(scratch, f"{count} directions"), count, pairs, 32_000, mean=15)
            for count, pairs in ((3, 10**6), (2500, 2000))
        ):
            stream = _stream(folder)
            rows += [
                {"Data": folder.name} | _describe(stream, tokens, shape)
                for tokens in (1024, 4096, 16_384)
                for shape in (None, usual_shape(tokens, 128, is_streamed=True))
            ]
    print(tabulate(rows, "keys", "github", ".3g"))


if __name__ == "__main__":
    main()
