"""`--pipeline-model-parallel`: each rank spreads the whole model over several devices."""

import logging
from typing import Any

import torch
from fairseq import utils

from fairseq_plugins.adapters.trainer_adapter import TrainerAdapter
from fairseq_plugins.config.pipeline_options import PipelineSettings
from fairseq_plugins.config.settings import RunSettings
from fairseq_plugins.models.stages import layer_costs, make_pipeline
from fairseq_plugins.training.strategies.replicated import Replicated
from fsdp_mt.errors import OptionError
from fsdp_mt.pipeline.balance import balance_by_cost
from fsdp_mt.pipeline.replicas import average_gradients

logger = logging.getLogger(__name__)


class Pipelined(Replicated):
    """Batches and the loss lie on the last stage's device."""

    places_model = True

    def __init__(
        self,
        settings: RunSettings,
        pipeline: PipelineSettings,
        devices: list[torch.device],
        criterion: Any,
    ) -> None:
        if utils.has_parameters(criterion):
            raise OptionError(
                "A criterion with parameters belongs to no stage of a pipeline. Drop "
                "--pipeline-model-parallel, or use another criterion."
            )
        super().__init__(settings.launch.uses_cuda)
        self._pipeline, self._devices = pipeline, devices
        self._has_rows, self._has_adam = bool(settings.step.rows), settings.optimizer == "adam"
        if self.gpus():
            torch.cuda.set_device(devices[-1])

    def required_options(self) -> dict[str, Any]:
        # fairseq's flat gradients and apex's Adam both take all weights to be on one GPU.
        options = {"common.fp16_no_flatten_grads": True}
        return options | {"optimizer.use_old_adam": True} if self._has_adam else options

    def hidden_options(self) -> dict[str, Any]:
        # fairseq would expect a model of its own kind, which moves the batch for itself.
        return {"distributed_training.pipeline_model_parallel": False}

    def attach(self, trainer: TrainerAdapter) -> None:
        super().attach(trainer)
        if trainer.task_uses_ema:
            raise OptionError("This task runs the EMA model, which a pipeline can't. Drop one.")
        trainer.get_criterion().to(trainer.device)
        model, pipeline, devices = trainer.get_model(), self._pipeline, self._devices
        balance = pipeline.balance or balance_by_cost(layer_costs(model), len(devices))
        self.placement = make_pipeline(
            model, balance, devices, pipeline.chunks, pipeline.checkpoint, self._has_rows
        )
        logger.info(
            "pipeline of %d stages on %s: balance %s, up to %d micro-batches, checkpoint %s",
            *(len(balance), ", ".join(map(str, devices)), balance),
            *(pipeline.chunks, pipeline.checkpoint),
        )

    def gpus(self) -> list[torch.device]:
        return [device for device in dict.fromkeys(self._devices) if device.type == "cuda"]

    def drop_gradients(self) -> None:
        self.placement.drop_gradients()

    def reduce_gradients(self) -> None:
        self.placement.sum_gradients()
        average_gradients(self.placement.weights, self.trainer.group, self._devices[-1])
        super().reduce_gradients()

    def clip(self, max_norm: float) -> float:
        """fairseq's would multiply every device's gradients by a tensor that lies on one."""
        norm = super().clip(0)
        if 0 < max_norm < norm:
            self.trainer.optimizer.multiply_grads(max_norm / (norm + 1e-6))
        return norm

    def after_step(self) -> None:
        self.placement.refresh_copies()
