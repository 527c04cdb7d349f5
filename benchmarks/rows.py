"""The shapes that `--row-width` gives a corpus's batches, and how full they are.

python -m benchmarks.rows [--multi30k DIR]
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from tabulate import tabulate

import fairseq_plugins  # noqa: F401 (registers the task)
from benchmarks.harness import workload
from fsdp_mt.batching.rows import place
from fsdp_mt.batching.shape import usual_shape


def batch_lengths(data: Path, max_tokens: int) -> list[np.ndarray]:
    """For each batch of an epoch, the lengths of its sources and targets: (2, pairs)."""
    words = workload.flags(data, workload.OURS, "--required-batch-size-multiple 1").split()
    args = options.parse_args_and_arch(options.get_training_parser(), words)
    task = tasks.setup_task(convert_namespace_to_omegaconf(args).task)
    task.load_dataset("train")
    dataset = task.dataset("train")
    batches = task.get_batch_iterator(dataset, max_tokens=max_tokens).frozen_batches
    return [dataset.sizes[batch].T.astype(np.int64) for batch in batches]


def describe(batches: list[np.ndarray], max_tokens: int, width: int) -> tuple[object, ...]:
    usual = usual_shape(max_tokens, width)
    shapes = Counter(place(lengths, usual).shape for lengths in batches)
    real = sum(lengths.sum() for lengths in batches)
    computed = sum(2 * shape.rows * shape.width * count for shape, count in shapes.items())
    padded = sum(lengths.shape[1] * lengths.max(axis=1).sum() for lengths in batches)
    return (
        max_tokens,
        width,
        len(shapes),
        shapes[usual] / len(batches),
        real / computed,
        real / padded,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workload.add_data_arguments(parser)
    rows = []
    with workload.data_folders(parser.parse_args()) as folder_for:
        for max_tokens in (1024, 4096, 16_384):
            batches = batch_lengths(folder_for(8_000), max_tokens)
            rows += [describe(batches, max_tokens, width) for width in (64, 128, 256)]
    titles = "Max tokens,Row width,Shapes,In the usual shape,Fill,Fill of padded batches"
    print(tabulate(rows, titles.split(","), "github", ("", "", "", ".1%", ".2f", ".2f"), ","))


if __name__ == "__main__":
    main()
