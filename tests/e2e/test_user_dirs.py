"""The plugin beside a user's own, in processes that have loaded neither."""

import json

import pytest

from tests.support.commands import RECIPES, USER_DIR, run
from tests.support.runs import OURS, PLUGIN, SAVERS, flags

ARCHITECTURE = """
from fairseq.models import ARCH_CONFIG_REGISTRY, register_model_architecture

tiny = ARCH_CONFIG_REGISTRY["fsdp_transformer_tiny"]
register_model_architecture("fsdp_transformer", "mine")(tiny)
"""
IMPORTS_OURS = """
from fairseq.modules.checkpoint_activations import checkpoint_wrapper

import fairseq_plugins

print("The wrapper is in", checkpoint_wrapper.__module__)
"""
SWEEP = """
import json
import sys


def main():
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from fairseq.options import get_training_parser, parse_args_and_arch

    for words in json.load(sys.stdin):
        args = parse_args_and_arch(get_training_parser(), words)
        print(args.arch, args.fsdp_freeze, args.user_dir)
    print(convert_namespace_to_omegaconf(args).fsdp.freeze)


main()
"""
WRAPS_FIRST = """
from fairseq import options

stock = options.parse_args_and_arch


def parse(*args, **kwargs):
    print("my wrapper")
    return stock(*args, **kwargs)


options.parse_args_and_arch = parse
for words in {lists}:
    print(options.parse_args_and_arch(options.get_training_parser(), words).fsdp_freeze)
"""


@pytest.fixture
def plugin(tmp_path):
    def write(name, code):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "__init__.py").write_text(code)

    return write


def test_spawned_ranks_load_both_though_the_users_is_named_first(plugin, data, tmp_path):
    plugin("my_plugin", ARCHITECTURE)
    more = "--arch mine --distributed-world-size 2 --max-update 1 --no-save --num-workers 1"
    command = flags(data, tmp_path, "--user-dir=my_plugin", PLUGIN, OURS, SAVERS, more)
    log = run(f"fairseq-train {command} --disable-validation", cwd=tmp_path).stdout
    assert "4 recomputed layers" in log
    assert "done training" in log


def test_a_recipe_takes_a_model_of_the_users_plugin(plugin, tmp_path):
    plugin("my_plugin", ARCHITECTURE)
    overrides = "'common.user_dir=${fsdp_mt:user_dir}:my_plugin' model=mine"
    shown = run(f"fsdp-mt train tiny {overrides} --show-config", cwd=tmp_path).stdout
    assert "model:\n  _name: mine\n" in shown


def test_lists_of_flags_parse_as_command_lines_do(plugin, tmp_path):
    plugin("my_plugin", ARCHITECTURE)
    plugin("older/my_plugin", "raise ImportError")
    (tmp_path / "sweep.py").write_text(SWEEP)
    lists = [
        f"data {PLUGIN} --arch fsdp_transformer --freeze fc1",
        f"data --user-dir older/my_plugin --user-dir my_plugin {PLUGIN} --arch mine --freeze fc2",
    ]
    process = run("python sweep.py", cwd=tmp_path, stdin=json.dumps([x.split() for x in lists]))
    assert process.stdout.splitlines()[-3:] == [
        f"fsdp_transformer fc1 {USER_DIR}",
        f"mine fc2 older/my_plugin:my_plugin:{USER_DIR}",
        "fc2",
    ]
    assert process.stderr.count("The user dir older/my_plugin is left out") == 1


def test_a_wrapper_that_a_script_made_before_the_plugin_came_runs_once_in_each_call(tmp_path):
    lists = [f"data {PLUGIN} --arch fsdp_transformer --freeze fc{n}".split() for n in (1, 2)]
    (tmp_path / "wraps.py").write_text(WRAPS_FIRST.format(lists=lists))
    lines = run("python wraps.py", cwd=tmp_path).stdout.splitlines()
    assert lines == ["my wrapper", "fc1", "my wrapper", "fc2"]


def test_under_hydra_a_plugin_that_imports_ours_is_enough(plugin, prepared, tmp_path):
    plugin("my_plugin", IMPORTS_OURS)
    plugin("my_models", ARCHITECTURE)
    log = run(
        f"fairseq-hydra-train --config-dir {RECIPES} --config-name tiny task.data={prepared} "
        "common.user_dir=my_plugin:my_models model._name=mine fsdp.recompute_policy=every:2 "
        "optimization.max_update=1 dataset.disable_validation=true checkpoint.no_save=true "
        "dataset.max_tokens=40 dataset.num_workers=0",
        cwd=tmp_path,
    ).stdout
    assert "The wrapper is in fsdp_mt." in log
    assert "4 recomputed layers" in log
