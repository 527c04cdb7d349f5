"""`--eval-bleu`: BLEU and chrF of each direction, with the decoding shared among the ranks."""

import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from fairseq.dataclass.configs import GenerationConfig
from fairseq.logging import metrics

from fairseq_plugins.config.settings import ValidationSettings
from fairseq_plugins.inference.decoding import Best, DecodingJob
from fairseq_plugins.tasks.mixing.validation_texts import validation_texts
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.monitors.per_direction import HIDDEN, shown_directions
from fairseq_plugins.training.trainer import Trainer
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.distributed import collectives
from fsdp_mt.errors import OptionError
from fsdp_mt.randomness import random_state, set_random_state
from fsdp_mt.scoring import Scores, score
from fsdp_mt.scoring.references import read_sides
from fsdp_mt.sharding.lockstep import lockstep
from fsdp_mt.translation.batches import BATCH_TOKENS, bound

logger = logging.getLogger(__name__)

METRICS = ("bleu", "chrf")

_FEWEST_TOKENS = 1024


class _Direction(NamedTuple):
    pair: Pair
    job: DecodingJob
    references: list[str]


class ValidationScores(Callback):
    """Reads the references at once, so that a run that lacks them fails before it trains.

    It needs only a model that fairseq's generator can run, wherever that model's layers lie.
    """

    def __init__(self, trainer: Trainer, settings: ValidationSettings) -> None:
        task, tokens = trainer.task, settings.max_tokens or BATCH_TOKENS
        if tokens == trainer.settings.data.max_tokens:  # each beam has caches of its own
            beam = GenerationConfig(**task.args.eval_bleu_args).beam
            tokens = max(tokens // max(beam, 1), min(tokens, _FEWEST_TOKENS))
        self._trainer, self._limits = trainer, (tokens, settings.batch_size or 0)
        self._subsets = {
            subset: list(_directions(task, subset, trainer.get_model()))
            for subset in settings.subsets
        }
        self._signed: set[str] = set()
        self._unscored: str | None = None  # the subset whose validation has just begun

    def before_validation(self, subset: str) -> None:
        self._unscored = subset

    def before_validation_batch(self) -> None:
        # fairseq's loop has no other hook that runs inside its meters and before it reads them.
        subset, self._unscored = self._unscored, None
        if subset:
            self._log(subset, self._trainer.get_model(), self._trainer.group, self._trainer.device)

    def _log(self, subset: str, model: Any, group: Any, device: torch.device) -> None:
        """Decode, score and add to fairseq's metrics. The model takes its input on `device`."""
        directions = self._subsets[subset]
        found = self._decode(directions, model, group, device)
        if group.rank() == 0:
            for pair, job, _ in directions:
                job.warn_of_truncation(found[pair])
        own = {
            pair: score(job.lines(found[pair]), references, pair.target)
            for pair, job, references in directions[group.rank() :: group.size()]
        }
        scores: dict[Pair, Scores] = {}
        for share in collectives.all_gather_objects(own, group):
            scores |= share

        shown = shown_directions(self._trainer)
        for metric in METRICS:
            values = {str(d.pair): getattr(scores[d.pair], metric) for d in directions}
            metrics.log_scalar(metric, statistics.fmean(values.values()), priority=30, round=3)
            for name in values if shown is None else (name for name in shown if name in values):
                metrics.log_scalar(f"{metric}_{name}", values[name], priority=2000, round=3)
            if shown is not None:
                each = [values.get(name, math.nan) for name in self._trainer.task.directions]
                metrics.log_scalar_sum(HIDDEN + metric, torch.tensor(each))
        if subset not in self._signed:
            self._signed.add(subset)
            pairs = [direction.pair for direction in directions]
            if shown is not None:  # one for each signature
                pairs = list({scores[pair].signature: pair for pair in pairs}.values())
            for pair in pairs:
                logger.info("Signature of %s %s: %s", subset, pair, scores[pair].signature)

    def _decode(
        self, directions: Sequence[_Direction], model: Any, group: Any, device: torch.device
    ) -> dict[Pair, Best]:
        # The batches are the same on any rank count. Those that run side by side are alike.
        work = [(d, batch) for d in directions for batch in d.job.batches(*self._limits)]
        work.sort(key=lambda item: (bound(item[1][-1]), len(item[1])))
        before, was_training = random_state(device), model.training
        with lockstep(model):
            own = [
                (direction.pair, direction.job.decode(batch, model, device))
                for direction, batch in work[group.rank() :: group.size()]
            ]
        set_random_state(before, device)  # the search may sample
        model.train(was_training)

        found: dict[Pair, Best] = {direction.pair: {} for direction in directions}
        for share in collectives.all_gather_objects(own, group):
            for pair, part in share:
                found[pair] |= part
        return found


def _directions(task: FsdpTranslationTask, subset: str, model: Any) -> Iterator[_Direction]:
    pairs, search = parse_pairs(",".join(task.lang_pairs)), task.args.eval_bleu_args
    texts = validation_texts(task.args, pairs, subset)
    try:
        task.for_direction(pairs[0]).build_generator([model], GenerationConfig(**search))
    except (AssertionError, ValueError) as error:
        raise OptionError(f"--eval-bleu-args can't be {search}: {error}") from error
    for pair, text, tag in texts:
        sources, references = read_sides(text)
        job = DecodingJob(task.for_direction(pair, tag), sources, model, search)
        yield _Direction(pair, job, references)
