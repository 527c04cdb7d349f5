"""The recipes, through `fsdp-mt train` and plain Hydra."""

import pytest

from tests.support.commands import RECIPES, last_line, run
from tests.support.compare import load


@pytest.mark.parametrize(
    ("command", "size"),
    [
        ("fsdp-mt train tiny", 1),
        ("fsdp-mt train multi30k", 2),
        (f"fairseq-hydra-train --config-dir {RECIPES} --config-name tiny", 2),
        (f"fairseq-hydra-train --config-dir {RECIPES} --config-name multi30k", 1),
    ],
)
def test_a_recipe_trains(command, size, prepared, tmp_path):
    (tmp_path / "data").symlink_to(prepared)
    process = run(
        f"{command} task.data=data common.cpu=true optimization.max_update=2 "
        "dataset.max_tokens=200 "
        f"distributed_training.distributed_world_size={size} fsdp.recompute_policy=every:2",
        cwd=tmp_path,
    )
    assert "9 FSDP units, 4 recomputed layers" in process.stdout
    saved = load(tmp_path / "checkpoints")
    assert saved["optimizer_history"][-1]["num_updates"] == 2
    assert saved["cfg"]["distributed_training"]["distributed_world_size"] == size
    assert saved["model"]["decoder.layers.3.fc1.weight"].shape == (256, 128)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task.data=nowhere", "fsdp-mt: The data folder nowhere does not exist"),
        ("task.data=. common.user_dir=null fsdp.trace=true", "does not name the plugin"),
        ("task.data=. common.user_dir=null", "AssertionError: Could not infer task type"),
    ],
)
def test_under_plain_hydra_the_cause_is_the_last_line(overrides, message, tmp_path):
    command = f"fairseq-hydra-train --config-dir {RECIPES} --config-name tiny {overrides}"
    assert message in last_line(run(command, cwd=tmp_path, fails=True))
