"""The checks of `fsdp-mt doctor` that can run in this process."""

import sys

import pytest

from fsdp_mt_cli.diagnosis import installation, probe_runner, probes
from fsdp_mt_cli.main import main
from tests.support.fake_packages import put


def test_a_wrong_version_is_reported(tmp_path, monkeypatch):
    put(tmp_path, {"omegaconf-2.3.0.dist-info/METADATA": "Name: omegaconf\nVersion: 2.3.0\n"})
    monkeypatch.syspath_prepend(tmp_path)
    (problem,) = [finding for finding in installation.check() if finding.remedy]
    assert problem.text == "2.3.0, but omegaconf<2.1 is needed"


@pytest.mark.parametrize("version", ["2.17.0", "2.17.0.dev20270101+cu132", "3.0.0"])
def test_a_torch_beyond_the_tested_ones_gets_a_warning(version, tmp_path, monkeypatch, capsys):
    put(tmp_path, {"torch-9.dist-info/METADATA": f"Name: torch\nVersion: {version}\n"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(probe_runner, "check", lambda timeout: [])
    main(["doctor"])
    output = capsys.readouterr().out
    assert f"warning  torch          {version} is newer than any that is tested" in output
    assert 'pip install "torch<2.17,>=2.11"' in output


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
