"""Pipelined trainers on toy batches, for comparison with the reference in `mixes`.

Nothing at the top of this module imports the plugin, so that the reference can run from it.
"""

import random
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from tests.support import mixes, toys
from tests.support.ranks import rank_and_size
from tests.support.runs import OURS, PLUGIN, parse_for_this_rank

CHUNKS = 4
PIPELINE = f"{PLUGIN} {OURS} --pipeline-model-parallel"
THREE_STAGES = f"{PIPELINE} --pipeline-devices 0,1,2 --pipeline-checkpoint except_last"
EVERY_LAYER = "--pipeline-balance 1,1,1,1,1,1,1,1"

# Sentences, source length and target length. The long ones are those of DeepSpeed issue 5696.
SHORT = ((6, 9, 7), (13, 21, 30), (3, 2, 5), (1, 12, 1))
LONG = (*SHORT[:3], (1, 2262, 2262), (1, 2361, 2361), *SHORT[3:], (9, 4, 17))


@dataclass(frozen=True)
class Case(mixes.Mix):
    """What is trained, with one of the shapes for each update."""

    ranks: int = 1
    shapes: tuple = SHORT

    def batches(self, update):
        is_last = update == len(self.shapes) - 1
        count = self.ranks * self.accumulation - self.missing_batches * is_last
        shapes = [self.shapes[(update + index) % len(self.shapes)] for index in range(count)]
        return [batch(update * 100 + index, *shape) for index, shape in enumerate(shapes)]


def batch(seed, rows, source_length, target_length):
    rng = random.Random(seed)

    def sentences(longest):
        lengths = [longest, *(rng.randint(1, longest) for _ in range(rows - 1))]
        return [[rng.randrange(4, 31) for _ in range(length - 1)] for length in lengths]

    return toys.collate(sentences(source_length), sentences(target_length))


def reference(case):
    with mock.patch.object(mixes, "UPDATES", len(case.shapes)):
        return mixes.reference(case)


def build_trainer(case, flags):
    rank, _ = rank_and_size()
    switches = {
        mixes.MARIAN: case.marian,
        "--cpu": case.device == "cpu",
        f"--{case.precision}": case.precision != "fp32",
        f"--freeze '{case.freeze}'": case.freeze,
    }
    cfg = parse_for_this_rank(
        f"{mixes._model_flags(case)} {PLUGIN} --arch fsdp_transformer --optimizer adam "
        f"--criterion {'fused_' * case.our_criterion}label_smoothed_cross_entropy "
        f"--seed {case.seed} --lr {mixes.LR} --adam-eps {mixes.EPS} --weight-decay {mixes.DECAY} "
        f"--clip-norm {mixes.CLIP} --fp16-init-scale 16 --encoder-layerdrop {case.layerdrop} "
        f"--decoder-layerdrop {case.layerdrop} --pipeline-chunks {CHUNKS} {flags} "
        + " ".join(flag for flag, is_on in switches.items() if is_on)
    )
    from fairseq import trainer

    from fairseq_plugins.config.settings import LaunchSettings
    from fairseq_plugins.launch.rank_process import take_devices

    launch = LaunchSettings.read(cfg)
    if launch.pipeline:
        cfg.distributed_training.device_id = take_devices(launch.pipeline, rank, launch.uses_cuda)
    task = toys.toy_task()
    torch.manual_seed(case.seed)
    built = trainer.Trainer(
        cfg, task, task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    )
    built.reset_dummy_batch(toys.batch(0))
    return built


def pipelined(case, flags):
    """Each update's gradients, the final weights, and counts that show what the pipeline did."""
    from fairscale.nn.pipe import is_recomputing

    trainer = build_trainer(case, f"--pipeline-model-parallel {flags}")
    placement = trainer.strategy.placement
    seen = Counter(stages=len(placement.weights), copies=len(placement.ties))

    def count(module, args):
        seen["replays" if is_recomputing() else "calls"] += 1
        seen[str(args[0].dtype)] += 1

    trainer.model.decoder.layers[-1].register_forward_pre_hook(count)
    gradients, step = [], trainer.task.optimizer_step

    def record(optimizer, *args):
        factor = getattr(optimizer, "_multiply_factor", 1)
        grads = {entry.name: entry.local.grad for entry in trainer.layout.trained()}
        gradients.append({n: g.float().cpu() * factor for n, g in grads.items() if g is not None})
        step(optimizer, *args)

    trainer.task.optimizer_step = record
    for update in range(len(case.shapes)):
        assert trainer.train_step(mixes.local_batches(case, update)) is not None
    weights = {name: param.detach().cpu() for name, param in trainer.model.named_parameters()}
    return gradients, weights, seen


def gpus(count):
    has_too_few = 0 < torch.cuda.device_count() < count
    return [pytest.mark.gpu, pytest.mark.skipif(has_too_few, reason=f"needs {count} GPUs")]


DEVICES = ["cpu", pytest.param("cuda", marks=gpus(2))]


def pipeline(flags="--pipeline-balance 3,3,2", **case):
    return build_trainer(Case(**case), f"--pipeline-model-parallel {flags}")
