"""Says before training what the stream will read: each source's pairs, share and passes."""

import csv
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from fairseq_plugins.data.streaming.stream_iterator import StreamIterator

logger = logging.getLogger(__name__)

MANY = 32  # with more directions or sources, the log has a summary, and a file has them all
_EXTREMES = 3


def report_mix(
    iterator: StreamIterator, max_update: int, max_epoch: int, path: Path | None
) -> None:
    """`path` gets the whole table, as TSV."""
    sources, shares = iterator.dataset.collate.sources, np.array(iterator.dataset.schedule.shares)
    sizes = np.array([source.size for source in sources])
    updates, span = _length_of_run(iterator, max_update, max_epoch)
    draws = _draws_by_stage(iterator, updates) @ shares
    stages = [f"share {n}" for n in range(1, len(shares) + 1)] if len(shares) > 1 else ["share"]
    header = ["source", "pairs", *stages, "passes"]

    def row(name: str, own: Any) -> list[Any]:
        pairs = int(sizes[own].sum())
        return [name, pairs, *shares[:, own].sum(axis=1).tolist(), float(draws[own].sum() / pairs)]

    rows = [row(source.name, [number]) for number, source in enumerate(sources)]
    if path:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, "excel-tab", lineterminator="\n").writerows([header, *rows])
    corpora = np.array([source.corpus for source in sources])
    totals = [row(f"{name}:*", corpora == name) for name in dict.fromkeys(corpora.tolist())]
    title = f"The mix of {len(rows):,} source{'s' * (len(rows) > 1)}, with the passes {span}"
    if len(rows) > MANY:
        rows.sort(key=lambda each: each[-1])
        rows = [*totals, *rows[:_EXTREMES], *rows[-_EXTREMES:]]
        title += ". These are the corpora, and the sources with the fewest and the most passes"
        title += f". {path} has all" if path else ""
    elif len(totals) > 1:
        rows += totals
    formats = ["", "", *[".2%"] * len(stages), ",.2f"]
    logger.info("%s:\n%s", title, tabulate(rows, header, "plain", formats, intfmt=","))
    _warn_of_skipped_pairs(iterator)
    is_ended_by_epochs = max_epoch and updates != max_update  # the other limit is checked earlier
    if is_ended_by_epochs and updates <= max(iterator.dataset.schedule.ends, default=0):
        logger.warning("--max-epoch %d ends the run before its last stage begins.", max_epoch)


def _warn_of_skipped_pairs(iterator: StreamIterator) -> None:
    """They count in the table's shares, so a source may give far less than it shows."""
    too_long = max((mix.too_long for mix in iterator.mixes), key=np.sum)
    if too_long.any():
        limits = iterator.serving.limits
        worst = iterator.dataset.collate.sources[int(too_long.argmax())]
        logger.warning(
            "About %.2f%% of the pairs have over %d source or %d target tokens, and are skipped. "
            "%s has the most of them, and so gives less than its share.",
            *(100 * too_long.sum(), limits.longest_source, limits.longest_target, worst.name),
        )


def _length_of_run(iterator: StreamIterator, max_update: int, max_epoch: int) -> tuple[int, str]:
    """Its updates, or those of an epoch if nothing limits them."""
    listed = len(iterator.serving.update_freq)
    first = sum(map(iterator.updates_in, range(1, min(max_epoch, listed) + 1)))
    of_epochs = first + max(0, max_epoch - listed) * iterator.updates_in(listed)
    if updates := min(filter(None, (max_update, of_epochs)), default=0):
        return updates, f"in the run's {updates:,} updates"
    return iterator.updates_in(1), f"in an epoch of {iterator.updates_in(1):,} updates"


def _draws_by_stage(iterator: StreamIterator, updates: int) -> np.ndarray:
    ends = np.minimum([0, *iterator.dataset.schedule.ends, math.inf], updates)
    frequencies = iterator.serving.update_freq
    # The updates at which each frequency begins and ends, and then those that it has before `ends`.
    bounds = np.cumsum([0, *map(iterator.updates_in, range(1, len(frequencies))), math.inf])
    taken = np.diff(np.minimum.outer(ends, bounds))  # (stages + 1, frequencies)
    micro_batches = np.diff(taken @ frequencies) * iterator.serving.ranks
    return micro_batches * [mix.draws_in_batch for mix in iterator.mixes]
