"""Reads fairseq's `--pipeline-*` flags, and shares a machine's devices among its pipelines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from fairseq.models import ARCH_MODEL_REGISTRY

from fairseq_plugins.models.architectures import complete_options, is_ours
from fairseq_plugins.models.stages import count_layers
from fairseq_plugins.training.strategies.sharded import uses_cuda
from fsdp_mt.errors import OptionError

_NUMBERS = re.compile(r"[\[(]?\s*[0-9]+(\s*,\s*[0-9]+)*\s*,?\s*[\])]?")
_CHUNKS_PER_STAGE = 4  # with which a stage waits for less than a fifth of the time


@dataclass(frozen=True)
class PipelineOptions:
    numbers: list[int]  # of each stage's device, in a machine's first pipeline
    balance: list[int] | None
    chunks: int
    checkpoint: str

    @property
    def width(self) -> int:
        """The number of devices from one pipeline's first to the next one's."""
        return max(self.numbers) + 1

    def home(self, pipeline: int) -> int:
        """The number of the last stage's device in a machine's n-th pipeline."""
        return pipeline * self.width + self.numbers[-1]

    def devices(self, kind: str, device_id: int) -> list[torch.device]:
        """Those of the pipeline to which this device belongs."""
        first = device_id - device_id % self.width
        return [torch.device(kind, first + number) for number in self.numbers]


def is_pipelined(cfg: Any) -> bool:
    """Whether this is a pipeline of ours. Another architecture must bring its own."""
    return cfg.distributed_training.pipeline_model_parallel and is_ours(cfg.model)


def pipeline_problems(cfg: Any) -> Iterator[str]:
    if is_pipelined(cfg):
        try:
            pipeline_options(cfg)
        except OptionError as error:
            yield str(error)
    elif cfg.distributed_training.pipeline_model_parallel and _is_plain_stock_model(cfg):
        yield (
            f"--pipeline-model-parallel can't cut --arch {cfg.model._name} into stages. Use "
            "--arch fsdp_transformer, which has the stock Transformer's flags and weights."
        )


def pipeline_options(cfg: Any) -> PipelineOptions:
    """Raises an error that lists the problems, if there are any."""
    given = cfg.distributed_training
    balance, numbers = _read_list(given, "balance"), _read_list(given, "devices")
    problems = [
        f"--pipeline-{side}-{kind} is for fairseq's pipeline_parallel_transformer. Give "
        f"--pipeline-{kind} for the whole model."
        for side in ("encoder", "decoder")
        for kind in ("balance", "devices")
        if given[f"pipeline_{side}_{kind}"] is not None
    ]
    numbers = numbers or list(range(len(balance or ())))
    if not numbers:
        problems.append("A pipeline needs its stages. Add --pipeline-devices, such as 0,1.")
        raise OptionError("\n".join(problems))
    chunks = given.pipeline_chunks or _CHUNKS_PER_STAGE * len(numbers)
    options = PipelineOptions(numbers, balance, chunks, str(given.pipeline_checkpoint))
    if problems := [*problems, *_misfits(options, cfg)]:
        raise OptionError("\n".join(problems))
    return options


def count_pipelines(cfg: Any) -> int:
    """Where fairseq spawns ranks on GPUs, its world size and first rank count GPUs.

    This makes them count pipelines, and returns the number that this machine has room for.
    """
    given, width = cfg.distributed_training, pipeline_options(cfg).width
    size, gpus = given.distributed_world_size, torch.cuda.device_count()
    if size % width or given.distributed_rank % width or (size > gpus and gpus % width):
        raise OptionError(
            f"Each pipeline takes {width} GPUs, which must divide --distributed-world-size "
            f"({size}), --distributed-rank ({given.distributed_rank}) and, on several machines, "
            f"the GPUs of each ({gpus}). Set the world size to the number of GPUs to use."
        )
    given.distributed_world_size //= width
    given.distributed_rank //= width
    return gpus // width


def take_devices(cfg: Any, pipeline: int) -> int:
    """The `device_id` of the rank that runs this machine's n-th pipeline."""
    options = pipeline_options(cfg)
    needed = (pipeline + 1) * options.width
    if uses_cuda(cfg) and needed > torch.cuda.device_count():
        raise OptionError(
            f"{pipeline + 1} pipelines need {needed} GPUs, but this machine has "
            f"{torch.cuda.device_count()}. Start one process for each pipeline, not for each GPU."
        )
    return options.home(pipeline)


def _misfits(options: PipelineOptions, cfg: Any) -> Iterator[str]:
    model = complete_options(cfg.model)
    encoder, decoder = model["encoder_layers"], model["decoder_layers"]
    layers, stages = count_layers(encoder, decoder), len(options.numbers)
    census = (
        f"the model has {layers} layers: the source embedding, {encoder} encoder layers, the "
        f"encoder's final norm, the target embedding, {decoder} decoder layers and the output layer"
    )
    if options.balance is None:
        if stages > layers:
            yield f"--pipeline-devices names {stages} stages, but {census}. Name fewer."
    elif sum(options.balance) != layers:
        yield (
            f"--pipeline-balance {options.balance} adds up to {sum(options.balance)}, but "
            f"{census}. Correct it, or drop it to have one chosen."
        )
    elif 0 in options.balance:
        yield f"--pipeline-balance {options.balance} has an empty stage. Give each a layer."
    if options.balance and len(options.balance) != stages:
        yield (
            f"--pipeline-balance has {len(options.balance)} stages, but --pipeline-devices has "
            f"{stages}. Name one device for each stage."
        )
    if options.chunks < 1:
        yield f"--pipeline-chunks must be at least 1, not {options.chunks}."
    if uses_cuda(cfg) and options.width > torch.cuda.device_count():
        yield (
            f"The pipeline needs GPU {options.width - 1}, but this machine has "
            f"{torch.cuda.device_count()}, counted from 0. Change --pipeline-devices, or add --cpu."
        )


def _read_list(given: Any, kind: str) -> list[int] | None:
    """fairseq would hand the text to `eval`."""
    value = given[f"pipeline_{kind}"]
    if value is None:
        return None
    if not _NUMBERS.fullmatch(str(value).strip()):
        raise OptionError(
            f"--pipeline-{kind} takes whole numbers from 0 up, such as 2,3 or [2,3], not {value!r}."
        )
    return [int(number) for number in re.findall("[0-9]+", str(value))]


def _is_plain_stock_model(cfg: Any) -> bool:
    model_class = ARCH_MODEL_REGISTRY.get(getattr(cfg.model, "_name", None), object)
    return model_class.__module__.startswith("fairseq.models.")
