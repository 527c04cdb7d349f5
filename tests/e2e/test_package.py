"""The start-up hook, and what the wheel holds."""

import shutil
import zipfile
from pathlib import Path

from tests.support.commands import REPO, USER_DIR, run

PACKAGES = ["fsdp_mt_cli", "fairseq_plugins", "_fsdp_mt_hook", "fsdp_mt"]


def python(code, **options):
    return run(f"python -c '{code}'", **options).stdout.strip()


def test_the_help_and_the_package_import_no_torch():
    code = 'import sys, fsdp_mt, fsdp_mt_cli.main; print("torch" in sys.modules)'
    assert python(code) == "False"
    assert "translate" in run("fsdp-mt --help").stdout


def test_user_dir_prints_the_plugins_folder(tmp_path):
    assert run("fsdp-mt user-dir", cwd=tmp_path).stdout == f"{USER_DIR}\n"


def test_the_hook_loads_nothing_until_fairseq_or_hydra_is_imported(tmp_path):
    starts = '("_fsdp", "fsdp", "fairseq", "dataclasses")'
    code = f"import sys, json; print([m for m in sys.modules if m.startswith({starts})])"
    assert python(code, cwd=tmp_path) == "['_fsdp_mt_hook']"


def test_fairseq_imports_without_the_plugin_and_other_dataclasses_are_untouched(tmp_path):
    code = (
        "import dataclasses, sys; before = dataclasses.dataclass; import fairseq; "
        'other = dataclasses.make_dataclass("Other", ["x"]); '
        'print(dataclasses.dataclass is before, other.__hash__, "fairseq_plugins" in sys.modules)'
    )
    assert python(code, cwd=tmp_path) == "True None False"


def test_fairseq_imports_on_a_torch_without_torchscript():
    code = (
        'import torch; vars(torch.jit).pop("script", None); '  # as in torch 2.16
        "from fairseq.models import model_utils as m; "
        'print(m.coalesce(None, torch.ones(1)), m.torch is torch, hasattr(torch.jit, "script"))'
    )
    assert python(code) == "tensor([1.]) True False"


def test_the_hook_can_be_switched_off():
    code = 'import sys; print(any(f.__module__ == "_fsdp_mt_hook" for f in sys.meta_path))'
    assert python(code) == "True"
    assert python(code, env={"FSDP_MT_NO_HOOK": "1"}) == "False"


def test_hydra_finds_its_plugins_without_find_module():
    code = (
        "import importlib.machinery as m; m.FileFinder.find_module = None; "  # as in Python 3.12
        "from hydra.core.plugins import Plugins; print(len(Plugins.instance().discover()) > 3)"
    )
    assert python(code) == "True"


def test_the_wheel_has_the_hook_and_the_recipes_but_no_stray_top_level_name(tmp_path):
    def ignored(folder, names):
        outputs = ("build", "demo", "checkpoints") if Path(folder) == REPO else ()
        return shutil.ignore_patterns(".*", "*.egg-info", *outputs)(folder, names)

    shutil.copytree(REPO, tmp_path / "source", ignore=ignored)
    python(
        f'from setuptools import build_meta; build_meta.build_wheel("{tmp_path}")',
        cwd=tmp_path / "source",
    )
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    recipes = [path.relative_to(REPO) for path in (REPO / "recipes").rglob("*.yaml")]
    assert "fsdp_mt_cli/recipes/tiny.yaml" in names
    assert {f"fsdp_mt_cli/{path}" for path in recipes} <= set(names)
    top = {name.split("/")[0] for name in names if "dist-info" not in name}
    assert top == {*PACKAGES, "fsdp_mt.pth"}
    assert {"fsdp_mt/py.typed", "fairseq_plugins/py.typed"} <= set(names)
    modules = [path for package in PACKAGES for path in (REPO / package).rglob("*.py")]
    assert {str(path.relative_to(REPO)) for path in modules} <= set(names)
