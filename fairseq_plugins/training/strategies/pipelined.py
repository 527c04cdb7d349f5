"""What `--pipeline-model-parallel` changes in the trainer: a rank has several devices."""

import logging
from typing import Any

import torch
from fairseq import utils

from fairseq_plugins.config.pipeline_options import pipeline_options
from fairseq_plugins.models.stages import layer_costs, make_pipeline
from fairseq_plugins.training.strategies.sharded import uses_cuda
from fairseq_plugins.training.trainer import Trainer
from fsdp_mt.errors import OptionError
from fsdp_mt.pipeline.balance import balance_by_cost
from fsdp_mt.pipeline.replicas import average_gradients

logger = logging.getLogger(__name__)


class PipelinedTrainer(Trainer):
    """Each rank runs one pipeline. Batches and the loss lie on its last stage's device."""

    # This keeps fairseq from moving the model to one device. `model` has no wrapper all the same.
    use_distributed_wrapper = True

    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        if utils.has_parameters(criterion):
            raise OptionError(
                "A criterion with parameters belongs to no stage of a pipeline. Drop "
                "--pipeline-model-parallel, or use another criterion."
            )
        distributed, options = cfg.distributed_training, pipeline_options(cfg)
        self._devices = options.devices("cuda" if uses_cuda(cfg) else "cpu", distributed.device_id)
        self._gpus = [device for device in dict.fromkeys(self._devices) if device.type == "cuda"]
        if self._gpus:
            torch.cuda.set_device(self._devices[-1])
        # With the flag on, fairseq expects a model that moves the batch for itself.
        distributed.pipeline_model_parallel = False
        try:
            super().__init__(cfg, task, model, criterion, quantizer)
        finally:
            distributed.pipeline_model_parallel = True
        if self._task_uses_ema:
            raise OptionError("This task runs the EMA model, which a pipeline can't. Drop one.")
        self._criterion.to(self.device)

        balance = options.balance or balance_by_cost(layer_costs(model), len(self._devices))
        self.placement = make_pipeline(
            model, balance, self._devices, options.chunks, options.checkpoint, bool(self._step.rows)
        )
        logger.info(
            "pipeline of %d stages on %s: balance %s, up to %d micro-batches, checkpoint %s",
            *(len(balance), ", ".join(map(str, self._devices)), balance),
            *(options.chunks, options.checkpoint),
        )

    @property
    def model(self) -> Any:
        return self._model

    def _build_optimizer(self) -> None:
        # fairseq's flat gradients and apex's Adam both take all weights to be on one GPU.
        self.cfg.common.fp16_no_flatten_grads = True
        if self.cfg.optimizer._name == "adam":
            self.cfg.optimizer.use_old_adam = True
        super()._build_optimizer()

    def zero_grad(self) -> None:
        super().zero_grad()
        self.placement.drop_gradients()

    def _reduce_gradients(self) -> None:
        self.placement.sum_gradients()
        average_gradients(self.placement.weights, self.group)
        super()._reduce_gradients()

    def _update(self, *args: Any) -> dict[str, Any]:
        log = super()._update(*args)
        self.placement.refresh_copies()
        return log

    def _clip(self, max_norm: float) -> float:
        """fairseq's would multiply every device's gradients by a tensor that lies on one."""
        norm = super()._clip(0)
        if 0 < max_norm < norm:
            self.optimizer.multiply_grads(max_norm / (norm + 1e-6))
        return norm
