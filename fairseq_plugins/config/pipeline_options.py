"""Reads and checks fairseq's `--pipeline-*` flags."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from omegaconf import DictConfig

from fairseq_plugins.config.model_options import complete_options, is_fairseqs
from fairseq_plugins.config.modes import is_pipelined, uses_cuda
from fsdp_mt.errors import OptionError

_NUMBERS = re.compile(r"[\[(]?\s*[0-9]+(\s*,\s*[0-9]+)*\s*,?\s*[\])]?")
_CHUNKS_PER_STAGE = 4  # with which a stage waits for less than a fifth of the time


@dataclass(frozen=True)
class PipelineSettings:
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


def pipeline_problems(cfg: DictConfig) -> Iterator[str]:
    if is_pipelined(cfg):
        try:
            read_pipeline(cfg)
        except OptionError as error:
            yield str(error)
    elif cfg.distributed_training.pipeline_model_parallel and is_fairseqs(cfg.model):
        yield (
            f"--pipeline-model-parallel can't cut --arch {cfg.model._name} into stages. Use "
            "--arch fsdp_transformer, which has the stock Transformer's flags and weights."
        )


def read_pipeline(cfg: DictConfig) -> PipelineSettings:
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
    options = PipelineSettings(numbers, balance, chunks, str(given.pipeline_checkpoint))
    if problems := [*problems, *_misfits(options, cfg)]:
        raise OptionError("\n".join(problems))
    return options


def _misfits(options: PipelineSettings, cfg: DictConfig) -> Iterator[str]:
    model = complete_options(cfg.model)
    encoder, decoder = model["encoder_layers"], model["decoder_layers"]
    # As in fairseq's own pipeline, each stack has an embedding before it and an end after it.
    layers, stages = encoder + decoder + 4, len(options.numbers)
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


def _read_list(given: DictConfig, kind: str) -> list[int] | None:
    """fairseq would hand the text to `eval`."""
    value = given[f"pipeline_{kind}"]
    if value is None:
        return None
    if not _NUMBERS.fullmatch(str(value).strip()):
        raise OptionError(
            f"--pipeline-{kind} takes whole numbers from 0 up, such as 2,3 or [2,3], not {value!r}."
        )
    return [int(number) for number in re.findall("[0-9]+", str(value))]
