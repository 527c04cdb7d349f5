"""What `--pipeline-model-parallel` changes in the trainer: a rank has several devices."""

import logging
from typing import Any

import torch
from fairseq import utils

from fairseq_plugins.models.stages import layer_costs, make_pipeline
from fairseq_plugins.training.pipeline_options import pipeline_options
from fairseq_plugins.training.sharded import uses_cuda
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
            model, balance, self._devices, options.chunks, options.checkpoint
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

    def _set_seed(self) -> None:
        """With one seed for all GPUs, every stage would draw the same dropout masks."""
        super()._set_seed()
        seed = self.cfg.common.seed + self.get_num_updates()
        for place, gpu in enumerate(self._gpus):
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed + (place << 32))

    def zero_grad(self) -> None:
        super().zero_grad()
        self.placement.drop_gradients()

    def _update(self, logs: list[dict[str, Any]], sample_size: float) -> dict[str, Any]:
        self.placement.sum_gradients()
        average_gradients(self.placement.weights, self.group)
        log = super()._update(logs, sample_size)
        self.placement.refresh_copies()
        return log

    def clip_grad_norm(self, clip_norm: float) -> torch.Tensor:
        """fairseq's would multiply every device's gradients by a tensor that lies on one."""
        norm = super().clip_grad_norm(0)
        if 0 < clip_norm < float(norm):
            self.optimizer.multiply_grads(clip_norm / (float(norm) + 1e-6))
        return norm

    def _tend_gpu_memory(self) -> None:
        """Report the stage that came closest to running out."""
        with torch.cuda.device(max(self._gpus, key=torch.cuda.max_memory_allocated)):
            super()._tend_gpu_memory()
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
