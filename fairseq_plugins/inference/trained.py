"""Builds a task and a model from nothing but a checkpoint."""

import argparse
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from fairseq_plugins.checkpoints.contents import Checkpoint
from fairseq_plugins.checkpoints.reading import open_model
from fairseq_plugins.tasks.task_options import to_stock_args
from fairseq_plugins.tasks.translation import FsdpTranslationTask, inference_config
from fsdp_mt.corpus.pairs import Pair, parse_pairs


def open_trained(path: Path, trust: bool) -> Checkpoint:
    """A checkpoint that carries its vocabulary, with its weights still on disk."""
    checkpoint = open_model(path, trust=trust)
    checkpoint.require_vocabulary(
        "Decode it with fairseq-generate and --user-dir, or convert it with `fsdp-mt import`."
    )
    return checkpoint


def load_trained(checkpoint: Checkpoint) -> tuple[FsdpTranslationTask, Any, list[Pair]]:
    """Its task, its model on the CPU, and the directions that it was trained on."""
    task_state = checkpoint.task_state
    trained = task_state.get("directions") or task_state["language_settings"]["lang_pairs"]
    pairs = parse_pairs(",".join(trained))
    cfg = inference_config(source_lang=pairs[0].source, target_lang=pairs[0].target)
    task = FsdpTranslationTask.from_state(to_stock_args(cfg), task_state)

    options = checkpoint.model_node
    options = options if isinstance(options, argparse.Namespace) else OmegaConf.create(options)
    model = task.build_model(options, from_checkpoint=True)
    model.load_state_dict(checkpoint.weights)
    model.make_generation_fast_()
    return task, model, pairs
