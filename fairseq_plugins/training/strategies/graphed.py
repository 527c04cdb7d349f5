"""`--cuda-graph`: a sharded model, for which a graph takes the place of the task's step."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from fairseq.models import FairseqEncoder
from fairseq.tasks import FairseqTask
from torch import Tensor

from fairseq_plugins.adapters.trainer_adapter import Log, TrainerAdapter
from fairseq_plugins.config.settings import ShardingSettings
from fairseq_plugins.criterions.fused_cross_entropy import FusedLabelSmoothedCrossEntropy
from fairseq_plugins.models.attached import attach
from fairseq_plugins.models.layers import use_torchs_dropout
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fairseq_plugins.training.strategies.sharded import Sharded
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.batching.shape import Shape
from fsdp_mt.errors import OptionError
from fsdp_mt.graphs.micro_batch import GraphedMicroBatch
from fsdp_mt.modules import modules_in
from fsdp_mt.nn.loss import Loss

logger = logging.getLogger(__name__)


class Graphed(Sharded):
    def __init__(self, settings: ShardingSettings, rows: Shape, criterion: Any) -> None:
        super().__init__(settings, criterion)
        self._rows = rows

    def attach(self, trainer: TrainerAdapter) -> None:
        super().attach(trainer)
        model = trainer.get_model()
        problems = list(_problems(trainer.task, model.unwrapped_module, trainer.get_criterion()))
        if problems:
            raise OptionError("\n".join(f"--cuda-graph can't capture {each}" for each in problems))
        use_torchs_dropout(model)
        if not trainer.cuda:
            logger.warning(
                "There is no CUDA device, so --cuda-graph makes an eager call in the place of each "
                "replay, on the same static buffers."
            )

    @functools.cached_property
    def graph(self) -> GraphedMicroBatch:
        return GraphedMicroBatch(self.trainer.model, self.tree, self._loss, self._rows)

    def _loss(self, batch: PackedBatch, labels: Tensor) -> Loss:
        """The model finds all it needs in the batch. The padded tokens have no static shape."""
        source, target = batch.source.tokens.detach(), batch.target.tokens
        attach(batch, source, target)
        inputs = {"src_tokens": source, "src_lengths": None, "prev_output_tokens": target}
        return self.trainer.criterion.loss(self.trainer.model, inputs, batch, labels)

    @contextlib.contextmanager
    def update_context(self) -> Iterator[None]:
        with super().update_context():
            self.graph.begin_update()
            yield

    def micro_batch(self, sample: Any, batch: Any, is_dummy: bool) -> tuple[Any, Log]:
        criterion, scaler = self.trainer.criterion, self.trainer.optimizer.scaler
        weight = 0.0 if is_dummy else scaler.loss_scale if scaler else 1.0

        def step(sample: Any) -> tuple[Tensor, int, Log]:
            labels = criterion.labels(sample["target"], batch)
            results, is_replay = self.graph.run(batch, labels, weight)
            size, log = criterion.report(Loss(*results), sample, batch)
            return results[0], size, log | {"micro_batches": 1, "eager": int(not is_replay)}

        directions = getattr(self.trainer.task, "direction_log", None)
        return (directions.count(step, sample) if directions else step(sample))[1:]


def _problems(task: Any, model: Any, criterion: Any) -> Iterator[str]:
    """A replay runs no Python, so it would silently leave out what these do."""
    if type(task).train_step not in (FairseqTask.train_step, FsdpTranslationTask.train_step):
        yield f"the train_step of {type(task).__name__}. Use --task fsdp_translation."
    if type(criterion).forward is not FusedLabelSmoothedCrossEntropy.forward:
        yield f"{type(criterion).__name__}. Use --criterion fused_label_smoothed_cross_entropy."
    if not model.can_stay_packed:
        yield f"the forward pass of {type(model).__name__}, which expects padded batches."
    stock = (None, FairseqEncoder.set_num_updates)
    for kind in {type(module) for module in modules_in(model)}:
        if getattr(kind, "set_num_updates", None) not in stock:
            yield f"{kind.__name__}, which changes with the number of updates."
