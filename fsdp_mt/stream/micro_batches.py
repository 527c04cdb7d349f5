"""The run's micro-batches, one after the other, and the state from which they go on."""

import logging
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fsdp_mt.errors import DataError
from fsdp_mt.stream.cutting import BatchLimits, Cut, cut
from fsdp_mt.stream.draws import Catalog, Cursors, Draws, Sentences, periods_of, restarted

logger = logging.getLogger(__name__)

_POOL = 16  # padded batches whose sentences are sorted together
_SAMPLE = 4096  # sentences

# How much longer some sentences become when they are read.
Stretch = Callable[[Sentences], float]


class Mix(NamedTuple):
    """What follows from a stage's shares. It is measured on the start of the sequence."""

    periods: np.ndarray
    stretch: float
    draws_in_batch: float  # the mean, with the sentences that are skipped
    too_long: np.ndarray  # (sources): the share of all draws that is skipped of each
    pool: int
    example: Sentences  # a micro-batch

    @classmethod
    def of(
        cls, catalog: Catalog, shares: np.ndarray, limits: BatchLimits, stretch: Stretch
    ) -> "Mix":
        periods = periods_of(shares)
        start = restarted(Cursors.at_start(len(shares)), periods, catalog.keys)
        drawn = Draws(catalog, periods, start).take(_SAMPLE)
        sample = drawn.at(is_admitted := limits.admits(drawn))
        if not sample.number:
            raise DataError(
                f"None of the first {_SAMPLE:,} pairs has at most {limits.longest_source} source "
                f"and {limits.longest_target} target tokens. Raise --max-tokens, "
                "--max-source-positions and --max-target-positions."
            )
        factor = stretch(sample)
        admitted = sample.number / _SAMPLE
        while len(batches := cut(sample, limits, factor, 0).batches) < _POOL // 2:
            sample = sample.followed_by(sample)
        in_batch = sum(map(len, batches)) / len(batches) / admitted
        # In a larger pool, sorting would put a sentence beside its copies from later passes.
        pool = min(round(_POOL * in_batch), int(catalog.sizes[shares > 0].sum()))
        too_long = np.bincount(drawn.sources[~is_admitted], minlength=len(shares)) / _SAMPLE
        return cls(periods, factor, in_batch, too_long, pool, sample.at(batches[0]))


class _Pool(NamedTuple):
    sentences: Sentences
    cut: Cut
    cursors: Cursors  # after its sentences
    number: int


class Place(NamedTuple):
    """A point between two micro-batches. It is cheap to take and to keep."""

    pool: _Pool
    given: int  # of the pool's batches
    mix: Mix

    def held(self) -> Sentences:
        """The sentences that have been drawn and not given."""
        batches, rest = self.pool.cut
        return self.pool.sentences.at(np.concatenate([*batches[self.given :], rest]))


class MicroBatches:
    """Every rank plans all of them, from lengths alone."""

    _pool: _Pool
    _draws: Draws

    def __init__(self, catalog: Catalog, limits: BatchLimits, mix: Mix) -> None:
        self._catalog, self._limits = catalog, limits
        self._begin(mix, Cursors.at_start(len(catalog.sources)), 0)

    @property
    def place(self) -> Place:
        return Place(self._pool, self._given, self._mix)

    def take(self, number: int, own: int) -> Sentences:
        """Go past `number` micro-batches, and give the one of them with the index `own`."""
        self._advance(own + 1)
        batch = self._pool.sentences.at(self._pool.cut.batches[self._given - 1])
        self._advance(number - own - 1)
        return batch

    def switch(self, mix: Mix) -> None:
        """The sentences that are held go back to their sources, so the new shares hold at once."""
        if not np.array_equal(mix.periods, self._mix.periods):
            held = self.place.held()
            cursors = self._pool.cursors.with_returned(held.sources, held.positions)
            self._begin(mix, cursors, self._pool.number)

    def return_to(self, place: Place) -> None:
        self._continue(place.mix, place.pool)
        self._given = place.given

    def _advance(self, number: int) -> None:
        self._given += number
        while self._given > len((pool := self._pool).cut.batches):
            self._given -= len(pool.cut.batches)
            drawn = self._draws.take(self._mix.pool)
            if not (is_admitted := self._limits.admits(drawn)).all():
                drawn = drawn.at(is_admitted)
            sentences = pool.sentences.at(pool.cut.rest).followed_by(drawn)
            batches = cut(sentences, self._limits, self._mix.stretch, pool.number + 1)
            self._pool = _Pool(sentences, batches, self._draws.cursors, pool.number + 1)

    def _begin(self, mix: Mix, cursors: Cursors, number: int) -> None:
        cursors = restarted(cursors, mix.periods, self._catalog.keys)
        nothing = np.zeros(0, np.int64)
        held = self._catalog.look_up(nothing, nothing)
        self._continue(mix, _Pool(held, Cut([], nothing), cursors, number))

    def _continue(self, mix: Mix, pool: _Pool) -> None:
        self._mix, self._pool, self._given = mix, pool, 0
        self._draws = Draws(self._catalog, mix.periods, pool.cursors)

    # The state, in plain lists. Sources go by name, so that a later run may have others.

    def state_at(self, place: Place) -> dict[str, Any]:
        sources, cursors, held = self._catalog.sources, place.pool.cursors, place.held()
        return {
            "sources": [source.name for source in sources],
            "fingerprints": [source.fingerprint for source in sources],
            "keys": self._catalog.keys.tolist(),
            **{name: array.tolist() for name, array in cursors._asdict().items()},
            "held": [held.sources.tolist(), held.positions.tolist()],
            "batch_sizes": [len(batch) for batch in place.pool.cut.batches[place.given :]],
            "pools": place.pool.number,
            "plan": self._plan(place.mix, held),
        }

    def restore(self, state: dict[str, Any], mix: Mix) -> None:
        """Go on with the same micro-batches if `mix` and the limits allow, or else by the cursors.

        `mix` is that of the micro-batch before the state was taken.
        """
        catalog, new = self._catalog, self._numbers_now(state)
        is_kept = new >= 0
        catalog.keys[new[is_kept]] = np.array(state["keys"], np.uint32)[is_kept]  # for a new seed

        def renumbered(name: str) -> np.ndarray:
            table = np.array(state[name], np.int64).reshape(2, -1)
            table[0] = new[table[0]]
            return table[:, table[0] >= 0]

        start = Cursors.at_start(len(catalog.sources))
        for name in ("taken", "due"):
            getattr(start, name)[new[is_kept]] = np.array(state[name], np.int64)[is_kept]
        cursors, held = start._replace(owed=renumbered("owed")), renumbered("held")
        by_source = np.argsort(held[0], kind="stable")
        sentences = catalog.look_up(*held[:, by_source]).at(np.argsort(by_source))
        has_same_sources = new.tolist() == list(range(len(catalog.sources)))
        if not has_same_sources or state["plan"] != self._plan(mix, sentences):
            self._begin(mix, cursors.with_returned(*held), state["pools"])
            return
        ends = np.cumsum(state["batch_sizes"], dtype=np.int64)
        *batches, rest = np.split(np.arange(sentences.number), ends)
        self._continue(mix, _Pool(sentences, Cut(batches, rest), cursors, state["pools"]))

    def _plan(self, mix: Mix, held: Sentences) -> list[Any]:
        """All that the held batches were cut for. A new tag changes their sentences' lengths."""
        limits = self._limits._replace(rows=None), self._limits.rows or ()
        lengths = np.array([held.source_lengths, held.target_lengths], "<i4").tobytes()
        return [*map(list, limits), mix.periods.tolist(), mix.stretch, zlib.crc32(lengths)]

    def _numbers_now(self, state: dict[str, Any]) -> np.ndarray:
        """Each saved source's number in this run, or -1 if it is gone or has other text."""
        sources = self._catalog.sources
        by_name = {source.name: number for number, source in enumerate(sources)}
        numbers = np.array([by_name.get(name, -1) for name in state["sources"]])
        changed = [
            old
            for old, number in enumerate(numbers)
            if number >= 0 and sources[number].fingerprint != state["fingerprints"][old]
        ]
        if changed:
            logger.warning(
                "The text of %s has changed since the checkpoint, so its pass starts again.",
                _listed([state["sources"][old] for old in changed]),
            )
        numbers[changed] = -1
        return numbers


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5:,} more" * (len(names) > 5)
