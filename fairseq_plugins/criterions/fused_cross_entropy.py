"""The criterion `fused_label_smoothed_cross_entropy`."""

from typing import Any

import torch
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)

from fairseq_plugins.models.attached import attached
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.errors import OptionError
from fsdp_mt.nn.loss import Loss, projected_cross_entropy
from fsdp_mt.nn.packing import Packing

# Under this key, a sample may hold a function to call with its sentences' losses, (batch).
LOSS_RECEIVER = "receive_losses"

_Packing = PackedBatch | Packing  # picks the computed tokens from the padded targets


@register_criterion(
    "fused_label_smoothed_cross_entropy", dataclass=LabelSmoothedCrossEntropyCriterionConfig
)
class FusedLabelSmoothedCrossEntropy(LabelSmoothedCrossEntropyCriterion):
    """`label_smoothed_cross_entropy`, with its flags and results, but never all its logits."""

    compiled_tokens: int | None = None  # the size of the micro-batches for which it is compiled

    def forward(
        self, model: Any, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[torch.Tensor, int, dict[str, Any]]:
        if not reduce:  # A loss for each token can't be differentiated ahead of backward.
            return super().forward(model, sample, reduce=False)
        inputs, target = sample["net_input"], sample["target"]
        batch = attached(inputs.get("src_tokens"), inputs.get("prev_output_tokens"))
        packing = batch or Packing.of(target.eq(self.padding_idx))
        loss = self.loss(model, inputs, packing, self.labels(target, packing))
        # A copy, because fairseq zeroes a dummy batch's loss in place.
        return loss.smoothed.clone(), *self.report(loss, sample, packing)

    def labels(self, target: torch.Tensor, packing: _Packing) -> torch.Tensor:
        """Each computed token's word, (tokens). It is padding where no loss is wanted."""
        if self.ignore_prefix_size:
            target = target.clone()
            target[:, : self.ignore_prefix_size] = self.padding_idx
        if isinstance(packing, PackedBatch):
            return packing.pack(target, self.padding_idx)
        return packing.pack(target)

    def loss(
        self, model: Any, inputs: dict[str, Any], packing: _Packing, labels: torch.Tensor
    ) -> Loss:
        """The model's forward pass and the loss. With rows, all its shapes are static."""
        projection = getattr(getattr(model, "decoder", None), "output_projection", None)
        if not isinstance(projection, torch.nn.Linear):
            raise OptionError(
                "fused_label_smoothed_cross_entropy needs a Transformer decoder that ends in a "
                "plain output projection. Use label_smoothed_cross_entropy with this model."
            )
        if isinstance(packing, PackedBatch) and getattr(model, "can_stay_packed", False):
            features, _ = model(**inputs, features_only=True, stays_packed=True)
        else:
            features = packing.pack(model(**inputs, features_only=True)[0])
        return projected_cross_entropy(
            *(features, projection.weight, labels, self.eps),
            ignored=self.padding_idx,
            count_correct=self.report_accuracy,
            compiles=self.training and len(labels) == self.compiled_tokens,
            bias=projection.bias,
        )

    def report(
        self, loss: Loss, sample: dict[str, Any], packing: _Packing
    ) -> tuple[int, dict[str, Any]]:
        """The sample size and the log, whose tensors stay on the device."""
        if LOSS_RECEIVER in sample:
            sample[LOSS_RECEIVER](packing.unpack(loss.by_token).sum(dim=1))
        sentences = sample["target"].size(0)
        sample_size = sentences if self.sentence_avg else sample["ntokens"]
        log = {
            "loss": loss.smoothed.detach(),
            "nll_loss": loss.nll,
            "ntokens": sample["ntokens"],
            "nsentences": sentences,
            "sample_size": sample_size,
        }
        if self.report_accuracy:
            log["n_correct"], log["total"] = loss.counts.unbind()
        return sample_size, log
