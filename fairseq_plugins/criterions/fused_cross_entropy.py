"""The criterion `fused_label_smoothed_cross_entropy`."""

from typing import Any

import torch
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)

from fsdp_mt.errors import OptionError
from fsdp_mt.nn.loss import projected_cross_entropy

# Under this key, a sample may hold a function to call with its sentences' losses, (batch).
LOSS_RECEIVER = "receive_losses"


@register_criterion(
    "fused_label_smoothed_cross_entropy", dataclass=LabelSmoothedCrossEntropyCriterionConfig
)
class FusedLabelSmoothedCrossEntropy(LabelSmoothedCrossEntropyCriterion):
    """`label_smoothed_cross_entropy`, with its flags and results, but never all its logits."""

    def forward(
        self, model: Any, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[torch.Tensor, int, dict[str, Any]]:
        if not reduce:  # A loss for each token can't be differentiated ahead of backward.
            return super().forward(model, sample, reduce=False)
        projection = getattr(getattr(model, "decoder", None), "output_projection", None)
        if not isinstance(projection, torch.nn.Linear) or projection.bias is not None:
            raise OptionError(
                "fused_label_smoothed_cross_entropy needs a Transformer decoder that ends in a "
                "plain output projection. Use label_smoothed_cross_entropy with this model."
            )

        features, _ = model(**sample["net_input"], features_only=True)  # (batch, length, embed_dim)
        counted = sample["target"].ne(self.padding_idx)
        counted[:, : self.ignore_prefix_size] = False
        rows = counted.flatten().nonzero().squeeze(1)
        loss = projected_cross_entropy(
            features.flatten(end_dim=1).index_select(0, rows),
            projection.weight,
            sample["target"].flatten()[rows],
            self.eps,
            count_correct=self.report_accuracy,
        )

        sentences = sample["target"].size(0)
        if LOSS_RECEIVER in sample:
            losses = loss.by_token.new_zeros(counted.numel()).index_copy_(0, rows, loss.by_token)
            sample[LOSS_RECEIVER](losses.view(sentences, -1).sum(dim=1))
        sample_size = sentences if self.sentence_avg else sample["ntokens"]
        log = {
            "loss": loss.smoothed.detach(),
            "nll_loss": loss.nll,
            "ntokens": sample["ntokens"],
            "nsentences": sentences,
            "sample_size": sample_size,
        }
        if self.report_accuracy:
            log |= {"n_correct": int(loss.correct), "total": rows.numel()}
        # A copy, because fairseq zeroes a dummy batch's loss in place.
        return loss.smoothed.clone(), sample_size, log
