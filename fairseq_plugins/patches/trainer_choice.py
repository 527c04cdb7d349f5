"""Chooses the trainer for a run."""

import logging
from argparse import Namespace
from typing import Any

from fairseq.trainer import Trainer as StockTrainer

from fairseq_plugins.config.checks import is_sharded, stock_only_feature
from fairseq_plugins.config.pipeline_options import is_pipelined
from fairseq_plugins.patches.flags import convert_namespace_to_omegaconf
from fairseq_plugins.training import trainer
from fairseq_plugins.training.model_setup import fsdp_options
from fairseq_plugins.training.strategies import graphed, pipelined, sharded

logger = logging.getLogger(__name__)


class Trainer(StockTrainer):
    """fairseq has no registry of trainers, so calling its name builds the right one.

    This is a class, and not a function, so that programs can still subclass the stock trainer.
    """

    def __new__(cls, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is not Trainer:
            return super().__new__(cls)
        if isinstance(cfg, Namespace):
            cfg = convert_namespace_to_omegaconf(cfg)
        if feature := stock_only_feature(cfg):
            logger.warning(
                "%s runs on fairseq's own trainer, without our mends to its step.", feature
            )
            return StockTrainer(cfg, *args, **kwargs)
        if is_pipelined(cfg):
            return pipelined.PipelinedTrainer(cfg, *args, **kwargs)
        if fsdp_options(cfg).cuda_graph:
            return graphed.GraphedTrainer(cfg, *args, **kwargs)
        chosen = sharded.ShardedTrainer if is_sharded(cfg) else trainer.Trainer
        return chosen(cfg, *args, **kwargs)
