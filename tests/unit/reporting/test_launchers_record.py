"""The launcher's part in a run's record."""

import logging

import pytest
import yaml

from fairseq_plugins.launch import launcher
from fairseq_plugins.launch.training_run import run_training
from fairseq_plugins.reporting.run_record import copying_warnings
from fsdp_mt.errors import TrainingError
from tests.support.runs import OURS, PLUGIN, flags, parse


@pytest.mark.parametrize("had_the_folder", [True, False])
def test_a_killed_rank_is_in_its_own_jobs_log(had_the_folder, data, tmp_path, monkeypatch):
    def launch(cfg, main):
        cfg.distributed_training.distributed_init_method = "file:///gone"
        if had_the_folder:
            main(cfg)
        raise TrainingError("Rank 0 was ended by SIGKILL.")

    command = flags(data, tmp_path, PLUGIN, OURS)
    run_training(lambda cfg: None, parse(command))  # an earlier job, or another
    monkeypatch.setattr(launcher, "launch", launch)
    with pytest.raises(TrainingError):
        launcher.launch_training(parse(command), lambda cfg: None)
    assert ("ended by SIGKILL" in (tmp_path / "fsdp-mt.log").read_text()) == had_the_folder
    recorded = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert recorded["distributed_training"]["distributed_init_method"] is None


def test_the_warnings_about_options_are_in_the_log(data, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(launcher, "launch", lambda cfg, main: main(cfg))
    command = flags(data, tmp_path, PLUGIN, OURS, "--all-gather-list-size 99")
    for _ in range(2):
        launcher.launch_training(parse(command), lambda cfg: None)
    _, *starts = (tmp_path / "fsdp-mt.log").read_text().split("Started at")
    assert [start.count("list_size) has no effect") for start in starts] == [1, 1]
    assert caplog.text.count("list_size) has no effect") == 2


def test_a_program_that_sets_up_no_logging_still_sees_the_warnings(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        with copying_warnings() as copy:
            logging.getLogger("fairseq_plugins.launch").warning("Mind this.")
    assert capsys.readouterr().err == "Mind this.\n"
    assert copy.getvalue().endswith("| WARNING | fairseq_plugins.launch | Mind this.\n")
