"""The host's cost of one update, beside transformers with torch's `fully_shard`.

    python -m benchmarks.host

The model is so thin that its arithmetic is free. What is left is what a GPU would wait for, so this
always runs on the CPU. The systems stay alive and take turns on the same batches.
"""

import argparse
import statistics
from collections import Counter
from functools import partial
from operator import methodcaller
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.harness import workload
from benchmarks.harness.counters import Cost, cost_of_update
from benchmarks.harness.fairseq_ranks import serve_trainer
from benchmarks.harness.jobs import Job
from benchmarks.harness.sizes import THIN
from benchmarks.harness.trainees import thread_seconds
from benchmarks.harness.transformers_peer import PeerOptions, serve_peer
from benchmarks.harness.workload import PEER, US

FLAGS = (
    f"--cpu {THIN.flags()} --max-tokens 48 --ddp-backend fully_sharded --checkpoint-activations "
    f"--dropout {workload.DROPOUT} --attention-dropout 0 --optimizer adam --no-save"
)
TURNS, UPDATES_A_TURN = 9, 3


def measure(data: Path, more_flags: str = "", turns: int = TURNS) -> str:
    """The report, in Markdown."""
    flags = workload.flags(data, workload.OURS, FLAGS, more_flags)
    updates = (1 + turns) * UPDATES_A_TURN + 2
    vocabulary = workload.vocabulary_size(data)
    options = PeerOptions(THIN, vocabulary, torch.float32, "sdpa", attention_dropout=0)
    with (
        Job(1, serve_trainer, flags, updates, on_cpu=True) as ours,
        Job(1, serve_peer, options, on_cpu=True) as peer,
    ):
        peer.ask(methodcaller("feed", *ours.ask(methodcaller("batches"))))
        jobs = {US: ours, PEER: peer}
        turn = partial(thread_seconds, updates=UPDATES_A_TURN)
        rounds = [{name: job.ask(turn)[0] for name, job in jobs.items()} for _ in range(1 + turns)]
        costs = {name: job.ask(cost_of_update)[0] for name, job in jobs.items()}
    return "\n\n".join(filter(None, [_table(costs, rounds[1:]), _details(costs[US])]))


def _table(costs: dict[str, Cost], rounds: list[dict[str, float]]) -> str:
    rows = [
        (
            name,
            1000 * statistics.median(seconds[name] for seconds in rounds),
            statistics.median(seconds[US] / seconds[name] for seconds in rounds),
            cost.calls,
            cost.operations.total(),
            len(cost.reads),
            sum(not read.is_exempt for read in cost.reads),
            sum(read.is_in_micro_batch and not read.is_exempt for read in cost.reads),
        )
        for name, cost in costs.items()
    ]
    titles = "System,Thread time (ms),Our time,Calls,Operations,Reads,Not seeds,In a micro-batch"
    return tabulate(rows, titles.split(","), "github", ("", ".0f", ".2f"), ",")


def _details(cost: Cost) -> str:
    common = ", ".join(f"`{name}` {count}" for name, count in cost.operations.most_common(15))
    reads = Counter(read for read in cost.reads if not read.is_exempt)
    rows = [
        (Path(*Path(read.place).parts[-3:]), read.kind, count, "yes" * read.is_in_micro_batch)
        for read, count in reads.items()
    ]
    table = tabulate(rows, ("Our reads", "Kind", "Count", "In a micro-batch"), "github")
    return f"Our most frequent operations: {common}." + f"\n\n{table}" * bool(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workload.add_data_arguments(parser)
    parser.add_argument("--flags", default="", help="more flags for fsdp-mt, as --flags='…'")
    parser.add_argument("--turns", type=int, default=TURNS, help=f"of {UPDATES_A_TURN} updates")
    args = parser.parse_args()
    with workload.data_folders(args) as folder_for:
        print(measure(folder_for(8_000), args.flags, args.turns))


if __name__ == "__main__":
    main()
