"""The launcher's part in a run's record."""

import pytest
import yaml

from fairseq_plugins.launch import launcher
from fairseq_plugins.launch.training_run import run_training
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
