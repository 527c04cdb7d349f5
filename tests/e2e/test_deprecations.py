"""Our commands hide the libraries' deprecation warnings, and other programs keep them."""

import re

import pytest

from tests.support.commands import REPO, USER_DIR, run
from tests.support.runs import PLUGIN, STOCK, flags

# Looking for fairseq is what wakes the start-up hook, and takes none of an import's seconds.
PROGRAM = """
import importlib.util, multiprocessing, warnings

def warn():
    importlib.util.find_spec("fairseq")
    warnings.warn("one", FutureWarning)
    warnings.warn("Two lines:\\nthis is Deprecated")
    warnings.warn("three")

if __name__ == "__main__":
    rank = multiprocessing.get_context("spawn").Process(target=warn)
    rank.start()
    rank.join()
"""
ALL, REST = ["one", "Two", "three"], ["three"]


@pytest.mark.parametrize(
    ("command", "env", "shown"),
    [
        ("fsdp-mt", "", REST),
        ("fsdp_mt_cli/__main__.py", "", REST),
        ("fairseq_cli/hydra_train.py", "", REST),
        (f"fairseq-generate --user-dir {USER_DIR} --user-dir mine", "", REST),
        (f"train.py --user-dir={USER_DIR}", "", REST),
        ("fairseq-train --user-dir mine", "", ALL),
        ("mine.py", "", ALL),
        ("fsdp-mt", "default", ALL),
        ("fsdp-mt", "default::FutureWarning", ["one", "three"]),
    ],
)
def test_what_a_commands_spawned_rank_shows(command, env, shown, tmp_path):
    program = tmp_path / command.split()[0]
    program.parent.mkdir(exist_ok=True)
    program.write_text(PROGRAM)
    variables = {"PYTHONWARNINGS": env, "PYTHONPATH": str(REPO)}
    said = run(f"python {command}", cwd=tmp_path, env=variables).stderr
    assert re.findall(r"Warning: (\w+)", said) == shown


def test_a_stock_model_trains_without_a_warning(data, tmp_path):
    options = (PLUGIN, STOCK, "--max-update 1 --num-workers 1 --no-save")
    said = run(f"fairseq-train {flags(data, tmp_path, *options)}", env={"PYTHONWARNINGS": ""})
    assert not re.search("Future|deprecat", said.stderr, re.IGNORECASE)
