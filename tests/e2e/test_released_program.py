"""A program and a pickled module of release 0.1.0 still work. Both are in tests/fixtures."""

import pytest

from tests.support.commands import REPO, run

PARTS = ["recomputation", "sharding", "error_classes", "pickled_module", "translation"]


@pytest.mark.quick
def test_a_program_of_the_release_runs_unchanged(tmp_path):
    program = REPO / "tests" / "fixtures" / "released_program.py"
    lines = run(f"python {program}", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert [line for line in lines.splitlines() if line.startswith("passed: ")] == [
        f"passed: {part}" for part in PARTS
    ]
