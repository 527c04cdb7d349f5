"""A run leaves its config, its versions and its log in the save directory."""

import contextlib
import logging
import os
import re
import sys
from unittest import mock

import pytest
import torch
import yaml

from fairseq_plugins.reporting.run_record import RunRecord
from fsdp_mt.errors import TrainingError
from fsdp_mt.serialization.folder_lock import locked
from tests.support.ranks import rank_and_size
from tests.support.runs import OURS, PLUGIN, flags, parse, parse_for_this_rank, refusal, train

SHORT = (PLUGIN, OURS, "--max-update 1 --log-format simple --log-interval 1 --disable-validation")


@contextlib.contextmanager
def log_level(level):
    earlier = logging.root.level
    logging.root.setLevel(level)
    try:
        yield
    finally:
        logging.root.setLevel(earlier)


def train_aloud(command):
    with log_level(logging.INFO):
        return train(command)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def limit_in(path):
    return yaml.safe_load(path.read_text())["optimization"]["max_update"]


def test_a_resume_loses_nothing_and_a_refused_job_changes_nothing(data, ranks, tmp_path):
    folder = tmp_path / "run"
    command = flags(data, folder, *SHORT)
    ranks(2).run(train_aloud, f"{command} --log-file {tmp_path}/own.log")
    first = (folder / "fsdp-mt.log").read_text()
    assert first.count("| train_inner |") == first.count("Started at") == 1
    assert "num_updates=1" in (tmp_path / "own.log").read_text()
    versions = (folder / "versions.txt").read_text().splitlines()
    assert {f"torch=={torch.__version__}", "fairseq==0.12.2"} <= set(versions)

    before = contents(folder)
    with locked(folder / ".lock"):
        ranks(2).run(refusal, train_aloud, f"{command} --max-update 9")
    ranks(2).run(train_aloud, f"{command} --max-update 9 --max-epoch 1 --no-save")
    assert contents(folder) == before

    for limit in (2, 3, 3):
        ranks(2).run(train_aloud, f"{command} --max-update {limit}")
    limits = {path.name: limit_in(path) for path in folder.glob("*.yaml")}
    assert limits == {"config.1.yaml": 1, "config.2.yaml": 2, "config.yaml": 3}
    assert [path.name for path in folder.glob("*.txt")] == ["versions.txt"]
    log = (folder / "fsdp-mt.log").read_text()
    assert log.startswith(first)
    assert re.findall(r"train_inner .*num_updates=(\d+)", log)[:3] == ["1", "2", "3"]


def test_the_log_file_has_each_line_once_in_later_epochs(data, ranks, tmp_path):
    epochs = f"--max-update 3 --max-tokens 20000 --no-save --log-file {tmp_path}/own.log"
    ranks(1).run(train_aloud, flags(data, tmp_path, *SHORT, epochs))
    log = (tmp_path / "own.log").read_text()
    assert re.findall(r"epoch (\d+):.*num_updates=(\d+)", log) == [
        (f"{number:03}", str(number)) for number in (1, 2, 3)
    ]


def train_recorded_config(path, overrides):
    from fairseq_cli.train import main

    from fairseq_plugins.launch.launcher import launch_training
    from fairseq_plugins.launch.recipe_runs import compose_recipe
    from tests.support.runs import recording

    updates = []
    with recording(updates.append):
        launch_training(compose_recipe(path, overrides), main)
    return updates


def test_the_config_of_flags_is_a_recipe_and_a_users_own_stays(data, ranks, tmp_path):
    (tmp_path / "config_a.yaml").write_text("mine: true\n")
    (updates,) = ranks(1).run(train, flags(data, tmp_path, *SHORT, "--checkpoint-suffix _a"))
    assert (tmp_path / "config_a.yaml").read_text() == "mine: true\n"
    recorded, elsewhere = tmp_path / "fsdp-mt-config_a.yaml", f"checkpoint.save_dir={tmp_path}/b"
    assert ranks(1).run(train_recorded_config, recorded, [elsewhere]) == [updates]


def fail(command, failing_ranks, error):
    """Each rank stays alive, so that the next test has it."""
    from fairseq_plugins.launch.training_run import run_stock_training

    def main(cfg):
        torch.distributed.barrier()
        if rank_and_size()[0] in failing_ranks:
            raise error

    try:
        run_stock_training(main, parse_for_this_rank(command))
    except type(error):
        return True
    return False


@pytest.mark.parametrize(
    ("failing_ranks", "error", "line"),
    [([0, 1], TrainingError("It broke."), "fsdp-mt: It broke."), ([1], KeyError(7), "KeyError: 7")],
)
def test_the_error_of_any_rank_is_logged_once(failing_ranks, error, line, data, ranks, tmp_path):
    for starts in (1, 2):
        failed = ranks(2).run(fail, flags(data, tmp_path, *SHORT), failing_ranks, error)
        assert sum(failed) == len(failing_ranks)
        assert (tmp_path / "fsdp-mt.log").read_text().count(line) == starts


def test_a_full_disk_costs_one_warning_and_hides_no_error(tmp_path, caplog, capsys):
    def fail_on_a_full_disk():
        with record.kept(is_first_rank=True), open("/dev/full", "w") as full:
            os.dup2(full.fileno(), logging.root.handlers[-1].stream.fileno())
            for line in ("one", "two"):
                logging.warning(line)
            raise TrainingError("It broke.")

    record = RunRecord(tmp_path, suffix="", recipe="", opening="Started")
    with pytest.raises(TrainingError):
        fail_on_a_full_disk()
    assert caplog.text.count("fsdp-mt.log: No space left on device") == 1
    assert "Traceback" not in capsys.readouterr().err


def test_hydras_own_logging_leaves_the_log_in_place(data, ranks, tmp_path):
    ranks(1).run(train_as_hydras_job, flags(data, tmp_path, *SHORT))
    assert "done training" in (tmp_path / "fsdp-mt.log").read_text()


def train_as_hydras_job(command):
    from fairseq_cli.train import main
    from omegaconf import open_dict

    with open_dict(cfg := parse(command)):
        root = {"level": "INFO", "handlers": []}
        cfg.job_logging_cfg = {"version": 1, "root": root, "disable_existing_loggers": False}
    with mock.patch.object(logging.root, "handlers", []), log_level(logging.WARNING):
        sys.modules["fairseq_plugins.launch.training_run"].run_training(main, cfg)
