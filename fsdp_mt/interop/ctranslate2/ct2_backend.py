"""Translates and scores with an export for CTranslate2. It imports neither torch nor fairseq."""

import functools
import importlib.util
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.corpus.tags import tag_symbol
from fsdp_mt.errors import CheckpointError, OptionError
from fsdp_mt.interop.ctranslate2.ct2_manifest import MANIFEST, WEIGHTS, Ct2Manifest
from fsdp_mt.interop.framing import PAD, SUBWORD_FILE
from fsdp_mt.translation.backend import (
    Backend,
    Batch,
    Direction,
    Found,
    Hypothesis,
    Limits,
    Loading,
    Part,
)
from fsdp_mt.translation.batches import Halving, search_with_room
from fsdp_mt.translation.search_options import SearchOptions

_COMPUTE_TYPES = {None: "default", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_USE_CHECKPOINT = "Drop it, or name the checkpoint that was exported."


class Ct2Backend(Backend):
    """`ranks` are the library's own workers: threads on the CPU, or else one for each GPU."""

    def __init__(self, folders: Sequence[Path], loading: Loading, ranks: int = 1) -> None:
        if len(folders) > 1:
            raise OptionError("CTranslate2 has no ensembles. Name one export, or only checkpoints.")
        if loading.shards:
            raise OptionError(f"CTranslate2 has no --shard-weights. {_USE_CHECKPOINT}")
        (folder,) = folders
        self._manifest = manifest = Ct2Manifest.read(folder)
        self.languages, self.pairs, self.tags = manifest.languages, manifest.pairs, manifest.tags
        has_subwords = manifest.has_subwords
        self.subwords = Subwords.load_both(folder / SUBWORD_FILE) if has_subwords else None
        self.files, self.ranks = [folder / WEIGHTS, folder / MANIFEST], ranks
        self._model = _load(folder, loading, ranks)
        self._halving = Halving(
            lambda error: isinstance(error, MemoryError) or "out of memory" in str(error)
        )
        # The export starts every search by itself, unless that starts from a language token.
        self._implied = int(manifest.framing.has_fixed_start)

    def check_search(self, options: SearchOptions, has_terms: bool) -> None:
        if lacking := options.given("seed", "max_length_ratio") + ["terms"] * has_terms:
            raise OptionError(f"CTranslate2 has no {lacking[0]}. {_USE_CHECKPOINT}")

    def can_write(self, piece: str) -> bool:
        return piece in self._target_symbols

    @functools.cached_property
    def _target_symbols(self) -> set[str]:
        paths = (self.files[0].with_name(f"{x}_vocabulary.json") for x in ("target", "shared"))
        return set(json.loads(next(filter(Path.exists, paths)).read_bytes()))

    def limits(self, direction: Direction) -> Limits:
        manifest, given = self._manifest, len(self._manifest.framing.start) - 1
        return Limits.of(manifest.source_positions, manifest.target_positions, direction, given)

    def search(
        self, batches: Sequence[Batch], direction: Direction, options: SearchOptions, scored: bool
    ) -> Iterator[Found]:
        once = functools.partial(self._search, direction, options)

        def work(batch: Batch) -> Found:
            found = search_with_room(once, batch, options, self.limits(direction))
            return self._with_scores(direction, batch, found) if scored else found

        return self._map(work, batches)

    def score(self, batches: Sequence[Batch], direction: Direction) -> Iterator[Found]:
        def work(batch: Batch) -> Found:
            given = [[Hypothesis(part.target, math.nan, 0)] for part in batch]
            return self._with_scores(direction, batch, given)

        return self._map(work, batches)

    def _map(self, work: Callable[[Batch], Found], batches: Sequence[Batch]) -> Iterator[Found]:
        with ThreadPoolExecutor(self.ranks) as pool:
            yield from pool.map(functools.partial(self._halving.run, work), batches)

    def _framed(self, direction: Direction, parts: Sequence[Part]) -> list[list[str]]:
        before, after, _ = self._manifest.framing.of(direction.pair)
        tag = [tag_symbol(direction.tag)] if direction.tag else []
        return [[*before, *tag, *part.pieces, *after] for part in parts]

    def _search(
        self, direction: Direction, options: SearchOptions, batch: Batch, longest: list[int]
    ) -> Found:
        start = self._manifest.framing.of(direction.pair).start
        given = len(start) - 1
        prefixes = [[*start[self._implied :], *part.target] for part in batch]
        sampling = {
            "sampling_topk": options.top_k,
            "sampling_topp": options.top_p,
            "sampling_temperature": options.temperature,
        }
        results = self._translate_batch(
            self._framed(direction, batch),
            prefixes if any(prefixes) else None,
            beam_size=1 if options.sampling else options.width,
            num_hypotheses=options.nbest,
            length_penalty=options.length_penalty,
            no_repeat_ngram_size=options.no_repeat_ngram,
            min_decoding_length=max(1, given + options.min_length),
            max_decoding_length=given + max(longest),
            max_input_length=0,
            suppress_sequences=[[PAD]],
            **(sampling if options.sampling else {}),
        )
        hidden = {start[-1], *map(tag_symbol, self.tags)}

        def hypothesis(symbols: list[str], room: int) -> Hypothesis:
            text = symbols[given : given + room]  # the library has one limit for a whole batch
            pieces = [symbol for symbol in text if symbol not in hidden]
            return Hypothesis(pieces, math.nan, given + len(text) + 1, len(text) == room)

        return [
            [hypothesis(symbols, room) for symbols in result.hypotheses]
            for result, room in zip(results, longest, strict=True)
        ]

    def _translate_batch(self, *args: Any, **options: Any) -> Any:
        try:
            return self._model.translate_batch(*args, **options)
        except ValueError as error:
            raise OptionError(f"CTranslate2 refuses this search: {error}.") from error

    def _with_scores(self, direction: Direction, batch: Batch, found: Found) -> Found:
        """The search's own scores count a forced token as certain, and a temperature too."""
        start = self._manifest.framing.of(direction.pair).start[self._implied :]
        parts = [part for part, own in zip(batch, found, strict=True) for _ in own]
        targets = [[*start, *each.pieces] for own in found for each in own]
        results = iter(
            self._model.score_batch(
                self._framed(direction, parts),
                targets,
                max_batch_size=len(batch),
                max_input_length=0,
            )
        )

        def scored(hypothesis: Hypothesis) -> Hypothesis:
            log_probs = next(results).log_probs
            return hypothesis._replace(log_prob=sum(log_probs), tokens=len(log_probs))

        return [list(map(scored, own)) for own in found]


def _load(folder: Path, loading: Loading, ranks: int) -> Any:
    if not importlib.util.find_spec("ctranslate2"):
        raise OptionError(f"{folder} needs CTranslate2. Install it with `pip install ctranslate2`.")
    import ctranslate2

    device, index = loading.place(ctranslate2.get_cuda_device_count(), ranks)
    placement: dict[str, Any] = {"device_index": list(range(ranks)) if index is None else index}
    if device == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = 0 if "OMP_NUM_THREADS" in os.environ else max(1, (cores or 1) // ranks)
        placement = {"inter_threads": ranks, "intra_threads": threads}
    compute_type = _COMPUTE_TYPES[loading.precision]
    if loading.precision and compute_type not in ctranslate2.get_supported_compute_types(device):
        raise OptionError(f"CTranslate2 has no --precision {loading.precision} on this {device}.")
    try:
        return ctranslate2.Translator(str(folder), device, compute_type=compute_type, **placement)
    except (RuntimeError, ValueError, MemoryError) as error:
        raise CheckpointError(f"CTranslate2 can't load {folder}: {error}") from error
