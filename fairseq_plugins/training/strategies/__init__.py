"""The ways in which ranks share a model. A run's is chosen here, once."""

from typing import Any

from fairseq_plugins.config.settings import RunSettings
from fairseq_plugins.training.strategies.graphed import Graphed
from fairseq_plugins.training.strategies.pipelined import Pipelined
from fairseq_plugins.training.strategies.replicated import Replicated
from fairseq_plugins.training.strategies.sharded import Sharded
from fairseq_plugins.training.strategy import Strategy


def choose_strategy(settings: RunSettings, criterion: Any, device_id: int) -> Strategy:
    """`device_id` is the number that the launch has given this rank's device."""
    launch, sharding = settings.launch, settings.sharding
    if launch.pipeline:
        devices = launch.pipeline.devices("cuda" if launch.uses_cuda else "cpu", device_id)
        return Pipelined(settings, launch.pipeline, devices, criterion)
    if sharding is None:
        return Replicated(launch.uses_cuda)
    if sharding.cuda_graph and settings.step.rows:
        return Graphed(sharding, settings.step.rows, criterion)
    return Sharded(sharding, criterion)
