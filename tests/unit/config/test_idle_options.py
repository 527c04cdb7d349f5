"""An option of the model or the trainer that would do nothing is refused or warned of, by name."""

import pytest

from fairseq_plugins.config.idle_options import RULES, idle_options
from fairseq_plugins.config.nodes import config_with
from fairseq_plugins.launch.preflight import check_run
from fairseq_plugins.launch.recipe_runs import compose_recipe
from fsdp_mt.errors import OptionError
from tests.support.commands import RECIPES, REPO
from tests.support.runs import OURS, PLUGIN, flags, parse

SHARDED, PIPELINE = "--ddp-backend fully_sharded", "--pipeline-model-parallel"
OF_DDP = "--bucket-cap-mb 5 --ddp-comm-hook fp16 --gradient-as-bucket-view --broadcast-buffers"
OF_AMP = "--amp-init-scale 4 --amp-scale-window 9"

# (options that are idle, the run in which they are, a run in which they are not)
WARNED = [
    ("--fp16-scale-window 9 --fp16-scale-tolerance 0.1 --threshold-loss-scale 1", "", "--fp16"),
    ("--fp16-init-scale 4 --min-loss-scale 1", "--bf16", "--fp16"),
    ("--amp", "", None),
    (f"--amp-batch-retries 1 {OF_AMP}", "--fp16", None),
    (OF_AMP, "--amp", None),
    ("--no-reshard-after-forward --fp32-reduce-scatter --use-sharded-state", "", SHARDED),
    ("--not-fsdp-flatten-parameters --fsdp-trace", "", SHARDED),
    ("--keep-on-device shards", SHARDED, f"{SHARDED} --cpu-offload"),
    (OF_DDP, SHARDED, ""),
    (OF_DDP, f"{PIPELINE} --pipeline-devices 0,1", "--ddp-backend c10d"),
    (OF_DDP, "--ddp-backend legacy_ddp", ""),
    ("--pipeline-balance 4,4 --pipeline-devices 0,1", "", PIPELINE),
    ("--pipeline-chunks 2 --pipeline-checkpoint always", "", f"{PIPELINE} --pipeline-devices 0,1"),
    ("--pipeline-encoder-balance 4 --pipeline-encoder-devices 0", "", None),
    ("--pipeline-decoder-balance 4 --pipeline-decoder-devices 0", "", None),
    (
        "--slowmo-momentum 0.5 --slowmo-base-algorithm sgp --localsgd-frequency 2",
        "",
        "--ddp-backend slowmo",
    ),
    ("--distributed-num-procs 99 --fast-stat-sync --all-gather-list-size 99", "", None),
    ("--device-id 1", "", "--distributed-no-spawn"),
    ("--ema-decay 0.5 --ema-start-update 2 --ema-update-freq 2 --ema-fp32", "", "--store-ema"),
    ("--ema-seed-model seed.pt", "", "--store-ema"),
    ("--optimizer-overrides {'eps':1}", "--reset-optimizer", ""),
    ("--keep-last-epochs 3", "", None),
    (
        "--keep-interval-updates 2 --keep-interval-updates-pattern 4",
        "",
        "--save-interval-updates 2",
    ),
    ("--patience 2 --keep-best-checkpoints 2", "--disable-validation", ""),
    ("--best-checkpoint-metric ppl", "--disable-validation", ""),
    ("--lr-shrink 0.5", "--lr-scheduler reduce_lr_on_plateau --disable-validation", ""),
    ("--checkpoint-shard-count 2", "", None),
    ("--min-params-to-wrap 5", SHARDED, f"{SHARDED} --min-params-to-wrap 0"),
    ("--adaptive-softmax-dropout 0.1 --adaptive-softmax-factor 2 --tie-adaptive-proj", "", None),
    ("--tie-adaptive-weights --quant-noise-pq-block-size 4", "", None),
    ("--base-sublayers 2 --base-shuffle 0", "", None),
    ("--encoder-learned-pos --decoder-learned-pos", "--no-token-positional-embeddings", ""),
]

# (keys of a recipe that are idle, whether they are refused, other keys that give them an effect)
BY_KEYS = [
    ({"common.memory_efficient_fp16": True}, True, {"common.fp16": True}),
    ({"common.memory_efficient_bf16": True}, True, {"common.bf16": True}),
    ({"distributed_training.fp16": True}, True, {"common.fp16": True}),
    (
        {"distributed_training.memory_efficient_fp16": True},
        True,
        {"common.memory_efficient_fp16": True, "common.bf16": True},
    ),
    ({"optimizer.lr": [0.5]}, True, {"lr_scheduler.lr": [0.5]}),
    ({"model.decoder_input_dim": 512}, True, {"model.decoder_embed_dim": 512}),
    ({"checkpoint.keep_last_epochs": 3}, False, {"checkpoint.no_epoch_checkpoints": False}),
    ({"task.max_source_positions": 2048}, False, {"model.max_source_positions": 2048}),
    ({"task.max_target_positions": 2048}, False, {"model.max_target_positions": 2048}),
    (
        {"bmuf.block_lr": 2.0, "bmuf.block_momentum": 0.5, "bmuf.global_sync_iter": 2}
        | {"bmuf.warmup_iterations": 2, "bmuf.use_nbm": True, "bmuf.average_sync": True},
        False,
        {"optimization.use_bmuf": True},
    ),
]

REFUSED = [
    ("--amp", "--fp16"),
    ("--amp", "--bf16"),
    (f"--finetune-from-model {__file__}", f"--continue-once {__file__}"),
]


def flags_in(options):
    return {word for word in options.split() if word.startswith("--")}


@pytest.fixture
def config(data, tmp_path):
    return lambda *options: parse(flags(data, tmp_path, PLUGIN, OURS, "--optimizer adam", *options))


@pytest.mark.parametrize(("idle", "run", "other_run"), WARNED)
def test_an_idle_option_gets_a_warning(idle, run, other_run, config, caplog):
    check_run(config(idle, run))
    warnings = [r.getMessage() for r in caplog.records if "has no effect" in r.getMessage()]
    also_idle = {"--amp"} & flags_in(run)  # on a CPU
    assert {warning.split()[0] for warning in warnings} == flags_in(idle) | also_idle
    if other_run is not None:
        assert list(idle_options(config(idle, other_run), refused=False)) == []


@pytest.mark.parametrize(("idle", "run"), REFUSED)
def test_one_that_would_make_another_run_is_refused(idle, run, config):
    with pytest.raises(OptionError, match=f"{idle.split()[0]} .* has no effect"):
        check_run(config(idle, run))


@pytest.fixture(scope="module")
def recipe():
    return compose_recipe(RECIPES / "tiny.yaml", ["task.data=DIR"])


@pytest.mark.parametrize(("idle", "is_refused", "remedy"), BY_KEYS)
def test_so_it_is_with_the_keys_of_a_recipe(idle, is_refused, remedy, recipe):
    said = " ".join(idle_options(config_with(recipe, idle), is_refused))
    assert [key for key in idle if key not in said] == []
    assert list(idle_options(config_with(recipe, idle | remedy), is_refused)) == []


def test_each_option_in_the_table_has_a_case_here():
    given = " ".join(case[0] for case in (*WARNED, *REFUSED))
    tried = {flag[2:].replace("-", "_").removeprefix("fsdp_") for flag in flags_in(given)}
    tried |= {key.split(".")[1] for idle, *_ in BY_KEYS for key in idle}
    assert {name for rule in RULES for name in rule.names.split()} == tried


@pytest.mark.parametrize("name", ["tiny", "multi30k", "pipeline"])
def test_a_released_recipe_has_no_idle_option(name):
    path = REPO / f"tests/fixtures/released_recipes/{name}.yaml"
    cfg = compose_recipe(path, ["task.data=DIR"])
    assert [*idle_options(cfg, refused=True), *idle_options(cfg, refused=False)] == []
