"""Ranks the settings that give the same updates by a rough model of their time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

from fsdp_mt.planning.run_description import Settings

# Times are in units of one token's forward pass through the model. So a transfer of all weights
# costs the same number for any model: about 300 TFLOP/s against 50 GB/s on GPUs, 180 G against 1 on
# CPUs. A batch also costs its kernel launches.
_GATHER = {True: 6000, False: 180}
_BATCH = {True: 500, False: 20}
_HOST_STEP = 200_000  # Adam on a GPU's host, if one rank had all the weights
_REPLAY = {None: 0.0, "selective": 0.15, "every:2": 0.45, "all": 0.9}
_FEWEST_TOKENS = 128


def fastest(run: Settings, fits: Callable[[Settings], bool]) -> Settings | None:
    """The precision, the rank count and the tokens in an update stay as they are."""
    return min(filter(fits, filter(_is_allowed, _candidates(run))), key=_time, default=None)


def _candidates(run: Settings) -> Iterator[Settings]:
    total = run.tokens * run.accumulation
    counts = {run.accumulation << n for n in range(8)} | {
        run.accumulation >> n or 1 for n in range(8)
    }
    fewest = min(run.tokens, max(_FEWEST_TOKENS, run.length))
    offloads = (False, True) if run.on_gpu else (False,)  # on the CPU they save nothing
    for keeps, count, policy, reshard, offload, offload_activations in itertools.product(
        ("none", "shards", "whole"), sorted(counts), _REPLAY, (False, True), offloads, offloads
    ):
        if total // count >= fewest:
            yield dataclasses.replace(
                run,
                tokens=total // count,
                accumulation=count,
                sharded=True,
                reshard=reshard,
                offload=offload,
                policy=policy,
                offload_activations=offload_activations,
                fused_loss=True,
                keeps=keeps,
            )


def _is_allowed(run: Settings) -> bool:
    if run.graphed and (run.keeps != "whole" or run.offload_activations):
        return False
    if run.compiled and run.policy == "selective":
        return False
    return bool(run.policy or not run.offload_activations)


def _time(run: Settings) -> float:
    compute = run.tokens * (3 + _REPLAY[run.policy] + 0.1 * run.offload_activations)
    gathers = 1 + run.reshard
    # In units of the 16-bit weights. A sum of several gradients travels in fp32.
    network = run.accumulation * (gathers + 1)
    if run.keeps == "whole":
        network = 2 + (run.accumulation > 1)
    bus = run.accumulation * (gathers + 2) if run.keeps == "none" else 3
    transfers = (network * (run.shards - 1 + 0.05) + 2 * bus * run.offload) / run.shards
    update = transfers * _GATHER[run.on_gpu] + run.offload * _HOST_STEP / run.shards
    return run.accumulation * (compute + _BATCH[run.on_gpu]) + update
