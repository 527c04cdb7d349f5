"""Translates and scores with checkpoints, on one rank or several."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_plugins.checkpoints.contents import SUBWORD_KEYS, Checkpoint
from fairseq_plugins.checkpoints.reading import find_checkpoint
from fairseq_plugins.checkpoints.stored_languages import TOKEN_SETTINGS
from fairseq_plugins.config.nodes import flag
from fairseq_plugins.inference.batch_decoder import BatchDecoder
from fairseq_plugins.inference.trained import load_model, load_sharded, load_task, open_trained
from fsdp_mt.distributed.crew import Crew
from fsdp_mt.errors import CheckpointError, OptionError
from fsdp_mt.nn.inference_kernels import InferenceKernels
from fsdp_mt.sharding.lockstep import lockstep
from fsdp_mt.translation.backend import Backend, Batch, Direction, Found, Limits, Loading
from fsdp_mt.translation.batches import Halving, search_with_room
from fsdp_mt.translation.search_options import SearchOptions

_DTYPES = {None: torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.half}
_MOST_COPIED_BYTES = 2**31
# Not cuDNN's, which would make a plan for the new shape of each step.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Order(NamedTuple):
    """What a rank is to do."""

    direction: Direction
    options: SearchOptions | None  # None to score
    batches: Sequence[Batch]


class TorchBackend(Backend):
    """Every rank of the `crew` builds one. Rank 0 then uses it, while the others `serve`."""

    def __init__(self, paths: Sequence[Path], loading: Loading, crew: Crew | None = None) -> None:
        self._crew = crew = crew or Crew()
        self.ranks = crew.size
        with crew.agreeing():
            kind, index = loading.place(torch.cuda.device_count(), crew.local_size)
            self.files = list(map(find_checkpoint, paths))
            share = crew.rank, crew.size
            checkpoints = [open_trained(path, loading.trust, share) for path in self.files]
            _check_ensemble(checkpoints, loading)
        self.device = crew.take_device(kind, index)
        self.task, self.pairs = load_task(checkpoints[0])
        self.languages, self.tags = list(self.task.langs), list(self.task.tags)
        self.subwords, dtype = self.task.subwords, _DTYPES[loading.precision]

        group = crew.group_for(self.device) if loading.shards else None
        with crew.agreeing(), _reporting_lack_of_memory():
            self.models = [
                load_sharded(each, self.task, dtype, self.device, group)
                if loading.shards
                # torch picks other matmuls for weights that need gradients, and shards need none.
                else load_model(each, self.task, dtype).to(self.device).requires_grad_(False)
                for each in checkpoints
            ]
        # A sharded model reorders its weights too, at each use, so that it gives the same bits.
        reorders = sum(map(_decoders_size, checkpoints)) * dtype.itemsize <= _MOST_COPIED_BYTES
        self._kernels = InferenceKernels(reorders, keeps=not loading.shards)
        self._halving = Halving(_is_out_of_memory)
        # Not of a method, whose cycle would hold the weights until the garbage collector runs.
        self._decoder = functools.lru_cache(64)(
            functools.partial(_new_decoder, self.task, self.models, self.device, self._kernels)
        )

    def check_search(self, options: SearchOptions, has_terms: bool) -> None:
        """It lacks nothing."""

    def can_write(self, piece: str) -> bool:
        return piece in self.task.target_dictionary

    def limits(self, direction: Direction) -> Limits:
        source = min(model.encoder.max_positions() for model in self.models)
        target = min(model.max_decoder_positions() for model in self.models)
        return Limits.of(source, target, direction, len(self._decoder(direction).given))

    def search(
        self, batches: Sequence[Batch], direction: Direction, options: SearchOptions, scored: bool
    ) -> Iterator[Found]:
        return self._share(_Order(direction, options, batches))

    def score(self, batches: Sequence[Batch], direction: Direction) -> Iterator[Found]:
        return self._share(_Order(direction, None, batches))

    def serve(self) -> None:
        self._crew.serve(self._carry_out)

    def _share(self, order: _Order) -> Iterator[Found]:
        if self.ranks == 1:
            for batch in order.batches:
                yield from self._carry_out(order._replace(batches=[batch]))
            return
        # Neighbours are alike in length, so the ranks get equal work, and sharded ones keep step.
        orders = [order._replace(batches=order.batches[n :: self.ranks]) for n in range(self.ranks)]
        results = self._crew.run(self._carry_out, orders)
        for number in range(len(order.batches)):
            yield results[number % self.ranks][number // self.ranks]

    def _carry_out(self, order: _Order) -> list[Found]:
        decoder, options = self._decoder(order.direction), order.options
        work: Any = decoder.score
        if options is not None:
            once, limits = functools.partial(decoder.search, options), self.limits(order.direction)
            work = functools.partial(search_with_room, once, options=options, limits=limits)
        with lockstep(self.models[0], holds_layers=False), sdpa_kernel(_ATTENTION_KERNELS):
            try:
                return [self._halving.run(work, batch) for batch in order.batches]
            except OptionError as error:
                failure = error  # the other ranks still need this one's shards
        raise failure


def _new_decoder(
    task: Any,
    models: Sequence[Any],
    device: torch.device,
    kernels: InferenceKernels,
    direction: Direction,
) -> BatchDecoder:
    return BatchDecoder(task.for_direction(*direction), models, device, kernels)


def _decoders_size(checkpoint: Checkpoint) -> int:
    parts = ("decoder.layers.", "decoder.output_projection.")
    return sum(each.numel() for name, each in checkpoint.weights.items() if name.startswith(parts))


def _is_out_of_memory(error: Exception) -> bool:
    on_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError)


@contextlib.contextmanager
def _reporting_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OptionError(
            "The model doesn't fit the device. Use --precision bf16, or --shard-weights with more "
            "--ranks."
        ) from error


def _check_ensemble(checkpoints: Sequence[Checkpoint], loading: Loading) -> None:
    first, *others = checkpoints
    if others and loading.shards:
        raise OptionError("--shard-weights takes one model. Drop it, or average them by `export`.")
    for other in others:
        differences = [
            name.replace("_", " ")
            for name in ("source_symbols", "target_symbols", *SUBWORD_KEYS)
            if other.task_state.get(name) != first.task_state.get(name)
        ] + [
            flag(name)
            for name in TOKEN_SETTINGS
            if other.language_settings.get(name) != first.language_settings.get(name)
        ]
        if differences:
            raise CheckpointError(
                f"{first.path} and {other.path} can't be an ensemble, as they differ in their "
                f"{', '.join(differences)}."
            )
