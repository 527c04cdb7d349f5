"""Searches or scores one batch in one direction."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from fairseq.models.transformer import TransformerDecoderBase
from torch import Tensor

from fairseq_plugins.inference.steppers import Inputs, start_stepper
from fairseq_plugins.inference.token_framing import TokenFraming
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.nn.inference_kernels import InferenceKernels
from fsdp_mt.search.choosers import Chooser, Likeliest, Sampler
from fsdp_mt.search.loop import Ended, Ensemble, mean_probability, search
from fsdp_mt.search.rules import Rules
from fsdp_mt.search.terms import TermChooser
from fsdp_mt.translation.backend import Batch, Found, Hypothesis
from fsdp_mt.translation.search_options import SearchOptions

_LOGITS_AT_ONCE = 2**24


class BatchDecoder:
    """Several models are an ensemble. They take their input on `device`."""

    def __init__(
        self,
        task: FsdpTranslationTask,
        models: Sequence[Any],
        device: torch.device,
        kernels: InferenceKernels,
    ) -> None:
        self._models, self._device, self._kernels = models, device, kernels
        self._source, self._target = task.source_dictionary, task.target_dictionary
        self._pads_left, self._hidden = task.args.left_pad_source, task.hidden_tokens
        self._before, self._after, (self._start, *self.given) = TokenFraming.of(task)

    def search(self, options: SearchOptions, batch: Batch, longest: list[int]) -> Found:
        """`longest` has the most pieces that each part's translation may have."""
        given = len(self.given)
        rules = Rules(
            [self.given + self._ids(part.target) for part in batch],
            [given + length for length in longest],
            shortest=max(1, given + options.min_length),
            no_repeat=options.no_repeat_ngram,
            eos=self._target.eos(),
            pad=self._target.pad(),
            device=self._device,
        )
        chooser, inputs = self._chooser(options, batch), self._inputs(batch)
        steppers = [
            start_stepper(model, inputs, rules.steps, chooser.width, self._kernels)
            for model in self._models
        ]
        found = search(Ensemble(steppers), chooser, rules, self._start)

        def rank(ended: Ended) -> float:
            if options.sampling:  # so the first sample is the same for any number of them
                return ended.place
            return -ended.total / (len(ended.tokens) + 1) ** options.length_penalty

        return [
            [
                self._hypothesis(each, given + limit)
                for each in sorted(own, key=rank)[: options.nbest]
            ]
            for own, limit in zip(found, longest, strict=True)
        ]

    def _chooser(self, options: SearchOptions, batch: Batch) -> Chooser:
        if options.sampling:
            seed = 1 if options.seed is None else int(options.seed)
            keys = [_random_number(seed, *part.key) for part in batch]
            return Sampler(options.width, keys, options.temperature, options.top_k, options.top_p)
        width = min(options.width, len(self._target) - 1)
        if any(part.terms for part in batch):
            terms = [list(map(self._ids, part.terms)) for part in batch]
            return TermChooser(width, terms, self._target.eos(), self._device)
        return Likeliest(width)

    def _hypothesis(self, ended: Ended, limit: int) -> Hypothesis:
        symbols, count = self._target.symbols, len(ended.tokens)
        pieces = [symbols[token] for token in ended.tokens if token not in self._hidden]
        return Hypothesis(pieces, ended.total, count + 1, is_cut=count >= limit)

    def score(self, batch: Batch) -> Found:
        rows = [self.given + self._ids(part.target) for part in batch]
        previous = self._padded([[self._start, *row] for row in rows], left=False)
        targets = self._padded([[*row, self._target.eos()] for row in rows], left=False)
        lengths = targets.new_tensor([len(row) + 1 for row in rows])
        is_real = torch.arange(targets.size(1), device=self._device) < lengths[:, None]
        inputs = self._inputs(batch) | {"prev_output_tokens": previous}
        with self._kernels:
            each = [_chosen(model, inputs, is_real, targets[is_real]) for model in self._models]
        grid = torch.zeros_like(targets, dtype=torch.float64)
        grid[is_real] = mean_probability(each).double()
        return [
            [Hypothesis((), total, len(row) + 1)]
            for row, total in zip(rows, grid.sum(dim=1).tolist(), strict=True)
        ]

    def _ids(self, pieces: Sequence[str]) -> list[int]:
        return list(map(self._target.index, pieces))

    def _inputs(self, batch: Batch) -> Inputs:
        index = self._source.index
        rows = [[*self._before, *map(index, part.pieces), *self._after] for part in batch]
        tokens = self._padded(rows, self._pads_left)
        return {"src_tokens": tokens, "src_lengths": tokens.new_tensor(list(map(len, rows)))}

    def _padded(self, rows: list[list[int]], left: bool) -> Tensor:
        width, pad = max(map(len, rows)), [self._target.pad()]
        filled = [
            pad * (width - len(row)) + row if left else row + pad * (width - len(row))
            for row in rows
        ]
        return torch.tensor(filled, device=self._device)


def _random_number(*key: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def _chosen(model: Any, inputs: Inputs, is_real: Tensor, targets: Tensor) -> Tensor:
    """The log-probability of each real target token: (tokens)."""
    if not isinstance(model.decoder, TransformerDecoderBase):
        log_probs = model.get_normalized_probs(model(**inputs), log_probs=True)
        return log_probs[is_real].gather(1, targets[:, None])[:, 0]
    states, _ = model(**inputs, features_only=True)
    size = max(1, _LOGITS_AT_ONCE // len(model.decoder.dictionary))
    found = []
    for chunk, own in zip(states[is_real].split(size), targets.split(size), strict=True):
        logits = model.decoder.output_layer(chunk[None])
        log_probs = model.get_normalized_probs((logits, None), log_probs=True)[0]
        found.append(log_probs.gather(1, own[:, None])[:, 0])
    return torch.cat(found)
