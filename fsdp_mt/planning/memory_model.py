"""The bytes that one rank needs, part by part."""

from typing import NamedTuple

from fsdp_mt.nn.chunks import BLOCK, loss_chunk_tokens
from fsdp_mt.planning.run_description import Model, Settings, Stack

_CPU_RUNTIME = 405e6  # Python, torch, fairseq and the kernels' caches
_WORD = 170  # the bytes of an entry in one of fairseq's dictionaries
_GPU_RUNTIME, _GPU_HOST_RUNTIME = 1.5e9, 2e9  # CUDA's context and NCCL's buffers; and their code
_DATA_WORKER = 30e6  # its own objects, and the pages of the rank's that either has since changed
_INDEXED_PAIR = 47  # what fairseq's loader holds for each pair
_STREAM, _SOURCE, _MOST_SOURCES = 9e6, 60e3, 2048  # the sentences that the stream looks ahead to
_SLACK = 0.25  # what an allocator holds beyond the tensors that come and go in a step


class Memory(NamedTuple):
    """Bytes by part. A CPU rank has them all on the host."""

    device: dict[str, int]
    host: dict[str, int]

    @property
    def totals(self) -> tuple[int, int]:
        return sum(self.device.values()), sum(self.host.values())


def predict(model: Model, run: Settings) -> Memory:
    shard = 4 * model.parameters / run.shards
    narrow = 0 if run.sharded or run.itemsize == 4 else run.itemsize * model.parameters
    lasting = _shards(model, run, 4)
    state = {
        "parameters": lasting + narrow + shard * run.ema,
        "gradients": lasting + narrow,
        "adam": 2 * shard,
    }
    if run.offload and run.itemsize < 4:
        state["parameters"] += _shards(model, run, run.itemsize)
    if run.offload and run.on_gpu and run.keeps == "none" and run.accumulation > 1:
        *layers, root = model.units  # the downloads that wait for the host to add them
        state["gradients"] += sum(_pinned(unit, run, 4) for unit in (root, *layers[-3:]))

    kept, working, offloaded = _activations(model, run)
    step = {"activations": kept + working, "logits": _logits(model, run)}
    if run.graphed and run.on_gpu:  # an eager batch can't use the graph's memory
        step = {name: 2 * size for name, size in step.items()}
    step["gathered"] = _gathered(model, run) if run.sharded else 0
    step["kept"] = _kept(model, run)
    if run.keeps == "whole" and step["kept"] and not run.offload:
        # One rank's sums become its gradients. Others' give way to them, unless a graph holds them.
        state["gradients"] *= run.graphed and run.shards > 1
    elif run.accumulation == 1 and not run.offload:
        # Backward makes the gradients as it frees the activations.
        state["gradients"] -= min(kept, shard) / 2
    step["allocator"] = _SLACK * step["activations"]

    words = _WORD * model.decoder.vocabulary * model.dictionaries
    data = {"workers": _DATA_WORKER * run.data_workers, "loader": _loader(run)}
    if not run.on_gpu:
        step["activations"] += offloaded
        return Memory({}, _whole(state | step | data | {"runtime": _CPU_RUNTIME + words}))
    device = step | {"runtime": _GPU_RUNTIME}
    host = {"activations": offloaded, "runtime": _GPU_HOST_RUNTIME + words} | data
    if run.offload:
        return Memory(_whole(device), _whole(state | host))
    # The largest unit is built whole on the host, and copied as it is flattened.
    host["parameters"] = 8 * max(model.units) if run.sharded else shard
    return Memory(_whole(state | device), _whole(host))


def full_checkpoint(model: Model, run: Settings) -> int:
    """What rank 0's host needs besides, while it saves one."""
    return (12 + 4 * run.ema) * model.parameters if run.sharded or run.on_gpu else 0


def saved_by_layer(model: Model, stack: Stack, run: Settings) -> int:
    """The elements for each token that a layer leaves for backward, if it isn't recomputed."""
    weights = 0 if run.on_gpu else 2 * stack.heads * run.keys  # before and after dropout
    attention = 6 * stack.width + weights  # the input, its norm, queries, keys, values, the output
    attention += run.on_gpu * stack.width // run.itemsize  # dropout's mask, in bytes
    return stack.attentions * attention + 2 * stack.width + model.hidden_copies * stack.hidden


def _activations(model: Model, run: Settings) -> tuple[float, float, float]:
    """What stays from forward to backward, what a layer's backward adds, and what is offloaded."""
    kept = working = offloaded = 0
    for stack in model.stacks:
        whole, recomputed = saved_by_layer(model, stack, run), run.recomputed(stack.layers)
        scores = 0 if run.on_gpu else stack.heads * run.keys
        matmuls = stack.attentions * (5 * stack.width + scores) + stack.hidden + stack.width
        kept += (stack.layers - recomputed) * whole + 3 * stack.width  # with the embedding's
        kept += recomputed * matmuls * (run.policy == "selective")
        kept += recomputed * stack.width * (not run.offload_activations)
        offloaded += recomputed * stack.width * run.offload_activations
        gradients = (2 + 2 * run.widens) * stack.hidden + 4 * stack.width
        working = max(working, whole * bool(recomputed) + gradients)
    token = run.computed_tokens * run.itemsize
    return kept * token, working * token, offloaded * token


def _logits(model: Model, run: Settings) -> float:
    """The loss, and the gradients of the vocabulary's tables."""
    vocabulary, table = model.decoder.vocabulary, model.projection_parameters
    if not run.fused_loss:  # the log-probabilities, and two gradients of them
        return 12 * run.tokens * vocabulary
    chunk = min(run.computed_tokens, loss_chunk_tokens(vocabulary, run.on_gpu)) * vocabulary
    logits = (
        chunk * (4 if run.widens else run.itemsize) + min(chunk, BLOCK["cuda"]) * 8 * run.on_gpu
    )
    return table * 4 + max(logits + table * 4 * run.widens, table * run.itemsize)


def _gathered(model: Model, run: Settings) -> float:
    """Whole weights in the compute type, and whole gradients on their way to the shards."""
    *layers, root = model.units
    largest = max(layers, default=0)
    is_freed = run.reshard and run.keeps != "whole"
    weights = root + ((1 + run.on_gpu) * largest if is_freed else sum(layers))  # GPUs prefetch
    return run.itemsize * (weights + 3 * largest)


def _kept(model: Model, run: Settings) -> float:
    """What `--keep-on-device` leaves there, besides the gathered weights."""
    sums = 4 * (run.accumulation > 1 or run.graphed)
    if run.keeps == "whole":
        return sums * model.parameters
    is_kept = run.keeps == "shards" and run.offload
    return is_kept * (run.itemsize + sums) * model.parameters / run.shards


def _shards(model: Model, run: Settings, itemsize: int) -> float:
    """One copy of this rank's shards, beside its masters."""
    if run.offload and run.on_gpu:
        return sum(_pinned(unit, run, itemsize) for unit in model.units)
    return itemsize * model.parameters / run.shards


def _pinned(unit: int, run: Settings, itemsize: int) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (itemsize * -(-unit // run.shards) - 1).bit_length()


def _loader(run: Settings) -> float:
    if run.streamed:
        return _STREAM + _SOURCE * min(run.sources, _MOST_SOURCES)
    return _INDEXED_PAIR * run.pairs


def _whole(parts: dict[str, float]) -> dict[str, int]:
    return {name: round(size) for name, size in parts.items() if size}
