"""`fsdp-mt doctor`, on this installation and on broken ones."""

import os
import sys

import pytest
import torch

from fsdp_mt_cli.diagnosis import installation, probe_runner, probes
from tests.commands import REPO, last_line, run


def lines_by_topic(process):
    lines = [line for line in process.stdout.splitlines() if not line.startswith(" ")]
    return {line.split()[1]: line for line in lines}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return os.pathsep.join([str(folder), str(REPO)])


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


def test_a_wrong_version_is_reported(tmp_path, monkeypatch):
    put(tmp_path, {"omegaconf-2.3.0.dist-info/METADATA": "Name: omegaconf\nVersion: 2.3.0\n"})
    monkeypatch.syspath_prepend(tmp_path)
    (problem,) = [finding for finding in installation.check() if finding.remedy]
    assert problem.text == "2.3.0, but omegaconf<2.1 is needed"


NVIDIAS = {"apex/__init__.py": "", "apex/multi_tensor_apply/__init__.py": ""}
KERNELS = {"fused_layer_norm_cuda.py": "", "amp_C.py": "multi_tensor_adam_capturable = None"}


@pytest.mark.parametrize(
    ("files", "message", "is_problem"),
    [
        ({}, "absent", False),
        ({"apex/__init__.py": "import pyramid"}, "is not NVIDIA's", True),
        (NVIDIAS, "CUDA extensions are missing", True),
        (NVIDIAS | KERNELS | {"amp_C.py": ""}, "multi_tensor_adam_capturable", True),
        (NVIDIAS | KERNELS, "GPUs use its", False),
    ],
)
def test_the_states_of_apex(files, message, is_problem, tmp_path, monkeypatch):
    put(tmp_path, files)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        for name in ("apex", "amp_C", "fused_layer_norm_cuda"):
            patch.setitem(sys.modules, name, None)  # so that the stand-ins are gone afterwards
            del sys.modules[name]
        (finding,) = probes.apex()
    assert message in finding.text
    assert bool(finding.remedy) == is_problem
