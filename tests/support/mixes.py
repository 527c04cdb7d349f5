"""Random mixes of memory savers, and the reference that each must equal.

The reference is the stock model, criterion and Adam in one plain process. Nothing at the top of
this module imports the plugin, so that it can run there.
"""

import contextlib
import copy
import hashlib
import random
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from tests.support.marian import make_marian
from tests.support.ranks import rank_and_size
from tests.support.runs import PLUGIN, SMALL, parse_flags, parse_for_this_rank
from tests.support.toys import batch, toy_task

UPDATES = 3
LAYERS = 2  # on each side
SMOOTHING, LR, EPS, DECAY, CLIP = 0.1, 1e-3, 1e-6, 0.1, 2.0
FROZEN = (
    "embed_tokens",
    r"encoder\.layers\.0\.",
    r"^encoder\.",
    r"layers\.1\.fc1|\.bias",
    r"embed_tokens|output_projection|coder\.layer_norm",  # all that the root owns
)
GRAPHED = {
    **{"graph": True, "keep": "whole", "our_model": True, "our_criterion": True, "forwards": 1},
    **{"layerdrop": 0.0, "offload_activations": False},
}


@dataclass(frozen=True)
class Mix:
    seed: int = 0
    ranks: int = 2
    our_model: bool = True
    our_criterion: bool = True
    our_adam: bool = True
    reshard: bool = True
    flatten: bool = True
    policy: str | None = "all"
    recompute_outside: bool = False
    offload_weights: bool = False
    offload_activations: bool = False
    accumulation: int = 1
    missing_batches: int = 0  # in the last update
    freeze: str | None = None
    layerdrop: float = 0.0
    tied: bool = True
    forwards: int = 1
    precision: str = "fp32"
    dropout: float = 0.0
    device: str = "cpu"
    shard_group_size: int | None = None
    row_width: int = 0
    longest: int = 8  # sentence, in tokens
    keep: str = "none"
    graph: bool = False
    compiled: bool = False
    deterministic: bool = False
    overflows: bool = False  # in an update before the first, which fp16 must drop
    resumed_keep: str | None = None  # with which the last update is also taken, after a resume
    marian: bool = False  # OPUS-MT's layout, for our model

    @classmethod
    def draw(cls, seed, **fixed):
        rng = random.Random(seed)
        switches = (
            "our_model our_criterion our_adam reshard recompute_outside offload_weights "
            "offload_activations tied"
        )
        drawn = {name: rng.random() < 0.5 for name in switches.split()}
        drawn |= {"ranks": rng.randint(1, 3), "accumulation": rng.randint(1, 4)} | fixed
        drawn |= {
            "flatten": rng.random() < 0.75,
            "missing_batches": rng.randrange(drawn["ranks"]),
            "policy": rng.choice([None, "all", "all", "every:2", "selective"]),
            "freeze": rng.choice([None, None, None, *FROZEN]),
            "layerdrop": rng.choice([0, 0, 0.3, 0.5]),
            "forwards": rng.choice([1, 1, 2]),
        }
        if (drawn | fixed)["our_model"] and rng.random() < 0.5:
            drawn |= {"row_width": rng.choice([8, 16, 128]), "longest": rng.choice([8, 40, 300])}
        drawn["keep"] = rng.choice(["none", "shards", "whole"])
        drawn["resumed_keep"] = rng.choice([None] * 9 + ["none", "shards", "whole"])
        drawn["deterministic"] = rng.random() < 0.2
        drawn["overflows"] = fixed.get("precision") == "fp16"
        mix = cls(seed, **drawn | fixed)
        if mix.our_model and rng.random() < 0.3:
            mix = replace(mix, **GRAPHED | {"row_width": mix.row_width or 16} | fixed)
        is_marian = rng.random() < 0.25
        return replace(mix, marian=fixed.get("marian", is_marian and mix.our_model))

    @property
    def max_tokens(self):
        """Most batches of short sentences fit, and those with long ones need other shapes."""
        return 64 if self.graph or self.compiled else 24

    def batches(self, update):
        """An update's micro-batches, which the ranks take in turn."""
        count = self.ranks * self.accumulation - self.missing_batches * (update == UPDATES - 1)
        first = self.seed * 1000 + update * 100
        return [batch(first + index, longest=self.longest) for index in range(count)]

    def kept_layers(self, update, side):
        draws = np.random.default_rng((self.seed, update, side)).random(LAYERS)
        return [depth for depth in range(LAYERS) if draws[depth] > self.layerdrop]


GRAPH = Mix(**GRAPHED, ranks=1, row_width=16, accumulation=3, our_adam=False)


MARIAN = (
    "--no-encoder-normalize-before --no-decoder-normalize-before --activation-fn swish "
    "--output-bias --marian-positions --starts-from-pad"
)


def _model_flags(mix):
    # GELU, because rounding can put a ReLU's input on the other side of its kink.
    return (
        f"nowhere {SMALL} --encoder-layers {LAYERS} --decoder-layers {LAYERS} --activation-fn gelu "
        f"--dropout {mix.dropout} --attention-dropout {mix.dropout} --label-smoothing {SMOOTHING} "
        + "--encoder-normalize-before --decoder-normalize-before " * (not mix.marian)
        + "--share-all-embeddings " * mix.tied
    )


def _reversed_sources(sample):
    inputs = sample["net_input"]
    return sample | {"net_input": inputs | {"src_tokens": inputs["src_tokens"].flip(0)}}


def reference(mix):
    """Each update's gradients, and the final weights."""
    from fairseq.optim.adam import Adam

    args = parse_flags(
        f"{_model_flags(mix)} --arch transformer --criterion label_smoothed_cross_entropy"
    )
    task = toy_task()
    torch.manual_seed(mix.seed)
    model, criterion = task.build_model(args), task.build_criterion(args)
    if mix.marian:
        make_marian(model)
    for name, param in model.named_parameters(remove_duplicate=False):
        if mix.freeze and re.search(mix.freeze, name):
            param.requires_grad_(False)
    params = {n: p for n, p in model.named_parameters() if not n.endswith(("_weight", "_bias"))}
    adam = Adam(params.values(), LR, eps=EPS, weight_decay=DECAY)

    class SomeLayers(torch.nn.ModuleList):
        def __iter__(self):
            return (self[depth] for depth in self.kept)

    gradients = []
    for update in range(UPDATES):
        for side, stack in enumerate((model.encoder, model.decoder)):
            stack.layers.__class__, stack.layers.kept = SomeLayers, mix.kept_layers(update, side)
        adam.zero_grad()
        samples = mix.batches(update)
        for sample in samples:
            inputs = [sample, _reversed_sources(sample)][: mix.forwards]
            loss = sum(criterion(model, each)[0] for each in inputs)
            if loss.requires_grad:  # or all that isn't frozen was skipped
                (loss / sum(sample["ntokens"] for sample in samples)).backward()
        torch.nn.utils.clip_grad_norm_(params.values(), CLIP)
        gradients.append({n: p.grad.clone() for n, p in params.items() if p.grad is not None})
        adam.step()
    return gradients, {name: param.detach() for name, param in params.items()}


def build_trainer(mix, *more_flags):
    """Our trainer, built as `fairseq-train` builds it."""
    recompute_inside = mix.policy and not mix.recompute_outside
    switches = {
        "--cpu": mix.device == "cpu",
        f"--{mix.precision}": mix.precision != "fp32",
        "--no-reshard-after-forward": not mix.reshard,
        "--not-fsdp-flatten-parameters": not mix.flatten,
        "--cpu-offload": mix.offload_weights,
        "--use-old-adam": not mix.our_adam,
        "--checkpoint-activations": recompute_inside,
        "--offload-activations": recompute_inside and mix.offload_activations,
        f"--recompute-policy {mix.policy}": mix.policy,
        f"--freeze '{mix.freeze}'": mix.freeze,
        f"--shard-group-size {mix.shard_group_size}": mix.shard_group_size,
        f"--row-width {mix.row_width} --max-tokens {mix.max_tokens}": mix.row_width,
        f"--keep-on-device {mix.keep}": True,
        "--cuda-graph": mix.graph,
        "--compile-layers": mix.compiled,
        MARIAN: mix.marian,
    }
    cfg = parse_for_this_rank(
        f"{_model_flags(mix)} {PLUGIN} --ddp-backend fully_sharded --min-params-to-wrap 0 "
        f"--arch {'fsdp_' * mix.our_model}transformer --optimizer {'cpu_' * mix.our_adam}adam "
        f"--criterion {'fused_' * mix.our_criterion}label_smoothed_cross_entropy --seed {mix.seed} "
        f"--lr {LR} --adam-eps {EPS} --weight-decay {DECAY} --clip-norm {CLIP} "
        "--fp16-init-scale 16 "
        f"--encoder-layerdrop {mix.layerdrop} --decoder-layerdrop {mix.layerdrop} "
        + " ".join([*(flag for flag, is_on in switches.items() if is_on), *more_flags])
    )
    from fairseq import distributed, trainer

    from fsdp_mt.checkpoint_activations import checkpoint_wrapper

    task = toy_task()
    torch.manual_seed(mix.seed)
    with distributed.fsdp_enable_wrap(cfg.distributed_training):
        model = distributed.fsdp_wrap(task.build_model(cfg.model))
    for unit in units_of(model):
        unit.prefetch |= mix.seed % 2 == 1
    if mix.policy and mix.recompute_outside:
        for unit in units_of(model)[1:]:
            checkpoint_wrapper(unit, mix.offload_activations)
    built = trainer.Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
    built.reset_dummy_batch(batch(0))
    return built


def units_of(model):
    from fsdp_mt.sharding import FullyShardedDataParallel

    return [module for module in model.modules() if isinstance(module, FullyShardedDataParallel)]


def local_batches(mix, update):
    rank, size = rank_and_size()
    samples = mix.batches(update)[rank::size]
    return samples + [{}] * (mix.accumulation - len(samples))


def gradients_at_each_step(trainer):
    """A list that gains, on rank 0, the gradients by name that each step of the optimizer takes."""
    gradients, step = [], trainer.task.optimizer_step

    def record(optimizer, *args):
        layout, factor = trainer.layout, optimizer._multiply_factor
        slices = {entry.name: entry.local.grad for entry in layout.trained()}
        whole = layout.gather({name: grad for name, grad in slices.items() if grad is not None})
        gradients.append({name: grad * factor for name, grad in whole.items()})
        step(optimizer, *args)

    trainer.task.optimizer_step = record
    return gradients


def fingerprint(trainer):
    """A hash of this rank's weights and moments."""
    states = trainer.optimizer.optimizer.state.values()
    moments = [state[key] for state in states for key in ("exp_avg", "exp_avg_sq")]
    tensors = [*trainer.model.parameters(), *moments]
    return hashlib.sha256(b"".join(t.detach().cpu().numpy().tobytes() for t in tensors)).hexdigest()


def sharded(mix):
    """Each update's gradients, the final weights, and counts that show what was switched on."""
    from fsdp_mt.randomness import deterministic_kernels

    with deterministic_kernels() if mix.deterministic else contextlib.nullcontext():
        return _sharded(mix)


def overflow(trainer, mix):
    scaler = trainer.optimizer.scaler
    scale, scaler.loss_scale = scaler.loss_scale, 2.0**30
    assert trainer.train_step(local_batches(mix, 0)) is None
    scaler.loss_scale = scale


def last_update_after_a_resume(mix, state):
    """Its gradients. `state` is rank 0's, from before that update."""
    from fairseq_plugins.checkpoints.contents import Checkpoint
    from fairseq_plugins.training.persistence import resume
    from fsdp_mt.distributed.collectives import broadcast_object

    trainer = build_trainer(replace(mix, keep=mix.resumed_keep, graph=False))
    state = broadcast_object(state, trainer.group)
    state["extra_state"]["train_iterator"] = {"epoch": 1, "iterations_in_epoch": 1}
    resume.restore(trainer, Checkpoint(Path("nowhere"), state), reset_meters=True)
    repeat_forward(trainer, mix)
    gradients = gradients_at_each_step(trainer)
    trainer.train_step(local_batches(mix, UPDATES - 1))
    return gradients[0]


def repeat_forward(trainer, mix):
    once = trainer.criterion.forward

    def twice(model, sample):
        loss, size, log = once(model, sample)
        return loss + once(model, _reversed_sources(sample))[0], size, log

    if mix.forwards == 2:
        trainer.criterion.forward = twice


def _sharded(mix):
    from fsdp_mt import devices

    trainer = build_trainer(mix)
    if mix.overflows:
        overflow(trainer, mix)
    units, seen = units_of(trainer.model), Counter()
    for unit in units[1:]:

        def count(module, args):
            seen["replays" if torch._C._current_graph_task_id() != -1 else "calls"] += 1
            seen[str(args[0].dtype)] += 1

        unit.self_attn_layer_norm.register_forward_pre_hook(count)

    def count_rows(module, args, kwargs):
        seen["passes"] += 1
        seen["passes in rows"] += bool(kwargs["batch"] and kwargs["batch"].row_shape)

    if mix.our_model:
        trainer.model.encoder.register_forward_pre_hook(count_rows, with_kwargs=True)

    repeat_forward(trainer, mix)

    def host_buffer(like, peer, make=devices.host_buffer):
        seen["host activations"] += not isinstance(like, torch.nn.Parameter)
        return make(like, peer)

    def note_the_kept(*args, step=trainer.strategy.micro_batch):
        result = step(*args)
        for shard in trainer.layout.shards if trainer.strategy.tree.is_accumulating else ():
            seen["whole sums"] += shard.gradient.whole_sum is not None
            seen["shard sums"] += shard.gradient._shard_sum is not None
        return result

    trainer.strategy.micro_batch = note_the_kept
    gradients = gradients_at_each_step(trainer)
    with mock.patch.object(devices, "host_buffer", host_buffer):
        for update in range(UPDATES):
            if mix.resumed_keep and update == UPDATES - 1:
                saved = copy.deepcopy(trainer.state_dict())
            assert trainer.train_step(local_batches(mix, update)) is not None
    if mix.resumed_keep:
        seen["resumed gradients"] = last_update_after_a_resume(mix, saved)
    seen["host gradients"] = sum(s.gradient._host is not None for s in trainer.layout.shards)
    seen["units"] = len(units)
    seen["graph checks"] = int(mix.graph and trainer.strategy.graph._is_checked)
    assert not (mix.graph and trainer.strategy.graph._has_failed)
    seen["local elements"] = sum(param.numel() for param in trainer.model.parameters())
    seen["shard"] = fingerprint(trainer)
    state = trainer.model.state_dict()
    names = {entry.name for entry in trainer.layout.entries.values()}
    return gradients, {name: state[name] for name in names & state.keys()}, seen


def expected_replays(mix, checks=0):
    """Backward replays each recomputed layer that it passes through. A graph's check adds two."""

    def trains(prefix):
        return not mix.freeze or not all(
            re.search(mix.freeze, f"{prefix}{leaf}") for leaf in ("fc2.weight", "fc2.bias")
        )

    period = 2 if mix.policy == "every:2" else 1
    embedding_trains = not mix.freeze or not re.search(mix.freeze, "encoder.embed_tokens.weight")
    count = 0
    for update, side in product(range(UPDATES), (0, 1)):
        if side == 0 and not mix.kept_layers(update, 1):
            continue  # no decoder layer looks at the encoder
        needs_gradient = embedding_trains or side == 1
        for depth in mix.kept_layers(update, side):
            needs_gradient |= trains(f"{('encoder', 'decoder')[side]}.layers.{depth}.")
            count += needs_gradient and depth % period == 0
    passes = count * mix.accumulation * mix.forwards + 2 * checks * count // UPDATES
    return passes * bool(mix.policy)
