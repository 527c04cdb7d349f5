"""Every recipe takes a step."""

import math

import pytest

from fairseq_plugins.config.idle_options import idle_options
from fairseq_plugins.launch.preflight import check_run
from fairseq_plugins.launch.recipe_runs import compose_recipe
from fairseq_plugins.launch.training_run import run_training
from tests.support.commands import RECIPES
from tests.support.compare import load
from tests.support.runs import recording


def step_once(recipe, overrides):
    from fairseq_cli.train import main

    cfg = compose_recipe(recipe, overrides)
    check_run(cfg)
    assert list(idle_options(cfg, refused=False)) == []
    updates = []
    with recording(updates.append):
        run_training(main, cfg)
    return updates


@pytest.mark.parametrize(
    "recipe",
    # These two need a model to start from, and have tests of their own.
    [path for path in sorted(RECIPES.glob("*.yaml")) if path.stem not in ("finetune", "distill")],
    ids=lambda path: path.stem,
)
def test_every_recipe_takes_a_step(recipe, prepared, ranks, tmp_path):
    sizes = {"layers": 2, "embed_dim": 16, "ffn_embed_dim": 24, "attention_heads": 2}
    small = [f"model.{side}_{k}={v}" for side in ("encoder", "decoder") for k, v in sizes.items()]
    short = (
        f"task.data={prepared} checkpoint.save_dir={tmp_path} common.cpu=true "
        "distributed_training.distributed_world_size=1 dataset.max_tokens=200 "
        "dataset.num_workers=0 optimization.max_update=1"
    )
    ((update,),) = ranks(1).run(step_once, recipe, [*small, *short.split()])
    assert 0 < update["gnorm"] < math.inf
    assert 0 < update["loss"] < math.inf
    assert load(tmp_path)["optimizer_history"][-1]["num_updates"] == 1
