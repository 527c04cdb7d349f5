"""Many directions load under a low soft limit on open files, and a low hard one is named."""

import gc
import importlib
import itertools
import os
import re
import resource
import shutil
from unittest import mock

import pytest

from fairseq_plugins.launch.preflight import check_run
from fsdp_mt.errors import OptionError
from tests.support.runs import OURS, PLUGIN, STOCK, flags, parse

LANGUAGES = [f"x{a}{b}" for a, b in itertools.product("abcdefghij", repeat=2)][:94]


@pytest.fixture(scope="module")
def command(data, tmp_path_factory):
    """For 188 directions, of which each two share their files."""
    folder = tmp_path_factory.mktemp("many")
    for split, language, end in itertools.product(("train", "valid"), LANGUAGES, ("bin", "idx")):
        for old, new in (("en", "en"), ("de", language)):
            name = f"{split}.en-{language}.{new}.{end}"
            os.link(data / f"valid.en-de.{old}.{end}", folder / name)
    shutil.copy(data / "dict.txt", folder)
    pairs = ",".join(f"en-{language},{language}-en" for language in LANGUAGES)
    options = f"--lang-pairs {pairs} --langs en,{','.join(LANGUAGES)}"
    return flags(folder, folder / "run", PLUGIN, options, f"--fixed-dictionary {folder}/dict.txt")


@pytest.mark.parametrize("task", [OURS, STOCK], ids=["ours", "stock"])
def test_the_soft_limit_is_raised(task, command):
    from fairseq import tasks

    cfg, limits = parse(f"{command} {task}"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        check_run(cfg)
        loader = tasks.setup_task(cfg.task)
        for split in ("valid", "train"):
            loader.load_dataset(split)
        assert len(loader.dataset("train").datasets) == 188
        loader.datasets.clear()
        gc.collect()  # which closes the files
        # Commands that check nothing first rely on the plugin's import.
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        importlib.reload(importlib.import_module("fairseq_plugins.tasks"))
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1504
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_hard_limit_is_refused_with_one_that_is_enough(command, caplog):
    def check_under(limit, more=""):
        with mock.patch.object(resource, "getrlimit", return_value=(limit, limit)):
            check_run(parse(f"{command} {OURS} --num-workers 2 {more}"))

    with pytest.raises(OptionError, match="376 corpora keep 1504 files open") as refusal:
        check_under(1024)
    enough = int(re.search(r"raised to (\d+)", str(refusal.value))[1])
    check_under(enough)
    assert "ulimit" not in caplog.text
    check_under(enough, "--update-freq 64")
    assert "ulimit" in caplog.text
