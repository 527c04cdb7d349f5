"""Times fetching and collating batches of 16,384 tokens, fairseq's way and ours, on one thread.

python -m benchmarks.collation [--multi30k DIR]
"""

import argparse
import itertools
import logging
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import workload
from fairseq_plugins.tasks.directions import DirectionLog
from fairseq_plugins.tasks.translation import FsdpTranslationTask, inference_config

TOKENS, VOCABULARY, BATCHES, LANGUAGES = 16_384, 32_000, 30, 20
TOKEN_STYLES = {
    "language tokens in front": {},
    "language tokens in place of EOS": {"lang_tok_replacing_bos_eos": True},
}


def with_many_directions(data: Path, folder: Path) -> Path:
    """A data folder in which every direction between made-up languages links to en-de's files."""
    folder.mkdir()
    languages = [f"l{number}" for number in range(LANGUAGES)]
    for language in languages:
        (folder / f"dict.{language}.txt").symlink_to(data / "dict.en.txt")
    for pair, suffix in itertools.product(itertools.permutations(languages, 2), ("bin", "idx")):
        for language, real in zip(pair, ("en", "de"), strict=True):
            link = folder / f"train.{'-'.join(pair)}.{language}.{suffix}"
            link.symlink_to(data / f"train.en-de.{real}.{suffix}")
    return folder


def training_iterator(data: Path, options: dict[str, Any]) -> Any:
    config = inference_config(
        data=str(data),
        encoder_langtok="src",
        decoder_langtok=True,
        sampling_method="temperature",
        virtual_data_size=87_000,
        **options,
    )
    task = FsdpTranslationTask.setup_task(config)
    task.direction_log = DirectionLog(task.log_rows, None, task.target_dictionary)
    task.load_dataset("train")
    return task.get_batch_iterator(task.dataset("train"), max_tokens=TOKENS)


def compare(name: str, iterator: Any) -> None:
    dataset, collate = iterator.dataset, iterator.collate_fn
    stock, ours = [], []
    for indices in iterator.ordered_batches(1, False, True)[:BATCHES]:
        start = time.perf_counter()
        batch = collate(dataset.__getitems__(indices))  # first, so that it meets the cold caches
        middle = time.perf_counter()
        expected = collate([dataset[index] for index in indices])
        stock.append(time.perf_counter() - middle)
        ours.append(middle - start)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    ratio = statistics.median(a / b for a, b in zip(stock, ours, strict=True))
    print(
        f"{len(dataset.datasets)} directions, {name}: "
        f"fairseq {statistics.median(stock) * 1e3:.1f} ms, "
        f"fsdp-mt {statistics.median(ours) * 1e3:.2f} ms, median ratio {ratio:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workload.add_corpus_argument(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)  # as in a data worker
    logging.disable(logging.WARNING)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # four for a direction
    with tempfile.TemporaryDirectory() as scratch:
        data = workload.prepare(args.multi30k, Path(scratch), VOCABULARY)
        for folder in (data, with_many_directions(data, Path(scratch) / "many")):
            for name, options in TOKEN_STYLES.items():
                compare(name, training_iterator(folder, options))


if __name__ == "__main__":
    main()
