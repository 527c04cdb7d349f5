"""`fsdp-mt doctor`, on this installation and on broken ones."""

import pytest
import torch

from fsdp_mt_cli.diagnosis import probe_runner
from tests.support.commands import last_line, run
from tests.support.fake_packages import put


def lines_by_topic(process):
    lines = [line for line in process.stdout.splitlines() if not line.startswith(" ")]
    return {line.split()[1]: line for line in lines}


def test_a_sound_installation_has_no_problem():
    lines = lines_by_topic(run("fsdp-mt doctor"))
    assert {"fsdp-mt", "fairseq", "hook", "cpu", "apex", "plugin", "gloo"} <= lines.keys()
    assert all(line.startswith("ok") for line in lines.values())
    assert torch.__version__.partition("+")[0] in lines["torch"]
    assert "bf16" in lines["cpu"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise ImportError('libtorch.so is missing')", "libtorch.so is missing"),
        ("import os; os.kill(os.getpid(), 9)", "the check crashed: Killed"),
    ],
)
def test_it_reports_without_torch_and_without_the_hook(code, message, tmp_path):
    env = {"PYTHONPATH": put(tmp_path, {"torch.py": code}), "FSDP_MT_NO_HOOK": "1"}
    process = run("fsdp-mt doctor", env=env, fails=True)
    lines = lines_by_topic(process)
    assert lines["fairseq"].startswith("ok")
    assert message in lines["devices"]
    assert "Install a build of torch" in process.stdout
    assert "Unset FSDP_MT_NO_HOOK" in process.stdout
    assert last_line(process) == "fsdp-mt: Found 2 problems."


def test_a_fairseq_that_does_not_import_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", put(tmp_path, {"fairseq.py": "raise ValueError('broken')"}))
    (finding,) = probe_runner._probe("plugin", 120)
    assert finding.text == "the check failed: ValueError: broken"
    assert "pip install" in finding.remedy


def test_ranks_that_hang_are_given_up(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", put(tmp_path, {"torch.py": "import time; time.sleep(600)"}))
    (finding,) = probe_runner._probe("gloo", 0.5, ranks=2)
    assert finding.text == "the check did not end within 0.5 seconds"
    assert "127.0.0.1" in finding.remedy


def test_the_command_starts_without_the_libraries_of_other_subcommands(tmp_path):
    broken = {f"{name}.py": "raise ImportError" for name in ("lxml", "sacrebleu", "tabulate")}
    process = run("fsdp-mt doctor --help", env={"PYTHONPATH": put(tmp_path, broken)})
    assert "--timeout" in process.stdout
