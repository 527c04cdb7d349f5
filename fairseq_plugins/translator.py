"""Translates raw text with nothing but a checkpoint."""

import argparse
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from fairseq import utils
from fairseq.dataclass.configs import GenerationConfig
from omegaconf import OmegaConf

from fairseq_plugins.checkpoint_files import find_checkpoint, read_checkpoint
from fairseq_plugins.checkpoints.stored_config import disarm
from fairseq_plugins.tasks.config import to_stock_args
from fairseq_plugins.tasks.translation import FsdpTranslationTask, inference_config
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import CheckpointError

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 3200  # of the source
_LENGTH_STEP = 32
_MOST_GROWTH = 3  # from source to translation, in tokens


class Translator:
    """A trained model, on the GPU if there is one."""

    def __init__(self, model: Path, trust_checkpoint: bool = False) -> None:
        path = find_checkpoint(model)
        state = read_checkpoint(path, trust=trust_checkpoint)
        disarm(state, path)
        self._task_state = state.get("task_state") or {}
        if "language_settings" not in self._task_state:
            raise CheckpointError(
                f"{path} doesn't carry its vocabulary, as it wasn't trained with the task "
                "fsdp_translation. Decode it with fairseq-generate and --user-dir."
            )
        self.pairs = parse_pairs(",".join(self._task_state["language_settings"]["lang_pairs"]))
        subword_model = self._task_state["subword_model"]
        self._subwords = Subwords(subword_model) if subword_model else None
        if self._subwords is None:
            logger.warning(
                "The model has no subword model, so text must be tokenized as its data was."
            )

        options = state["cfg"]["model"]
        options = options if isinstance(options, argparse.Namespace) else OmegaConf.create(options)
        self._model = self.task(self.pairs[0]).build_model(options, from_checkpoint=True)
        self._model.load_state_dict(state["model"])
        self._model.make_generation_fast_()
        if torch.cuda.is_available():
            self._model.cuda()

    def task(self, pair: Pair) -> FsdpTranslationTask:
        """The task for one direction. Raises if the model doesn't know a language."""
        cfg = inference_config(source_lang=pair.source, target_lang=pair.target)
        return FsdpTranslationTask.from_state(to_stock_args(cfg), self._task_state)

    @torch.no_grad()
    def translate(self, lines: Sequence[str], pair: Pair, beam: int) -> list[str]:
        """One translation for each line, in order. An empty line stays empty."""
        task = self.task(pair)
        search = GenerationConfig(beam=beam)
        generator = task.build_generator([self._model], search)
        parts = list(self._encode(lines, task))
        dataset = task.build_dataset_for_inference(
            [tokens for _, tokens in parts], [len(tokens) for _, tokens in parts]
        )

        best: dict[int, list[int]] = {}
        for longest, batch in _by_length([len(tokens) for _, tokens in parts]):
            generator.max_len_b = _MOST_GROWTH * longest
            sample = dataset.collater([dataset[index] for index in batch])
            if torch.cuda.is_available():
                sample = utils.move_to_cuda(sample)
            found = task.inference_step(generator, [self._model], sample)
            for index, hypotheses in zip(sample["id"].tolist(), found, strict=True):
                best[index] = hypotheses[0]["tokens"].tolist()

        outputs: list[list[str]] = [[] for _ in lines]
        for index, (line_number, _) in enumerate(parts):
            words = [n for n in best[index] if n not in generator.symbols_to_strip_from_output]
            outputs[line_number] += [task.target_dictionary[number] for number in words]
        decode = self._subwords.decode if self._subwords else " ".join
        return [decode(pieces) for pieces in outputs]

    def _encode(self, lines: Sequence[str], task: Any) -> Iterator[tuple[int, torch.Tensor]]:
        """Each line's number and tokens, in several parts if it is too long for the model."""
        dictionary = task.source_dictionary
        limit = self._model.encoder.max_positions() - 2  # for the language token and EOS
        split = self._subwords.encode(lines) if self._subwords else [line.split() for line in lines]
        for number, pieces in enumerate(split):
            if len(pieces) > limit:
                logger.warning(
                    "%r... has %d tokens, and the model takes %d. It is translated in parts.",
                    *(lines[number][:30], len(pieces), limit),
                )
            for start in range(0, len(pieces), limit):
                tokens = map(dictionary.index, pieces[start : start + limit])
                yield number, torch.tensor([*tokens, dictionary.eos()])


def _by_length(lengths: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Batches, each with its lengths' upper bound, which for a line is the same in any company."""

    def bound(index: int) -> int:
        return math.ceil(lengths[index] / _LENGTH_STEP) * _LENGTH_STEP

    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    for longest, group in itertools.groupby(order, bound):
        while batch := list(itertools.islice(group, max(1, _BATCH_TOKENS // longest))):
            yield longest, batch
