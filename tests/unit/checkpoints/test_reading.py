"""Reading a checkpoint file that is cut short, too new or unsafe."""

import os

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.logging import meters

import fairseq_plugins  # noqa: F401 (patches fairseq's loader)
from fairseq_plugins.checkpoints.reading import open_checkpoint
from fsdp_mt.errors import CheckpointError
from tests.support.checkpoints import read_checkpoint


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_pickled_code_is_not_run(tmp_path):
    torch.save({"model": RunsCode(tmp_path / "ran")}, tmp_path / "model.pt")
    for read in (read_checkpoint, checkpoint_utils.load_checkpoint_to_cpu):
        with pytest.raises(CheckpointError, match=r"holds a pickled .*mkdir"):
            read(str(tmp_path / "model.pt"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("keep", [0, 10, 500])
def test_a_truncated_file_is_named(keep, tmp_path):
    path = tmp_path / "cut.pt"
    torch.save({"model": {"weight": torch.ones(500)}}, path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(CheckpointError, match=r"cut\.pt can't be read as a checkpoint"):
        read_checkpoint(path)


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"model": {}, "fsdp_mt": {"format_version": 99}}, tmp_path / "new.pt")
    with pytest.raises(CheckpointError, match="format version 99"):
        read_checkpoint(tmp_path / "new.pt")


def test_the_arrays_in_stock_meters_need_no_trust(tmp_path):
    torch.save({"model": {}, "extra_state": {"counts": np.arange(4)}}, tmp_path / "model.pt")
    assert read_checkpoint(tmp_path / "model.pt")["extra_state"]["counts"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize("kind", [meters.AverageMeter, meters.StopwatchMeter, meters.TimeMeter])
def test_meters_under_their_old_names_need_no_trust(kind, is_archive, tmp_path, monkeypatch):
    path, state = tmp_path / "old.pt", {"model": {}, "extra_state": {"meter": kind()}}
    with monkeypatch.context() as patch:
        patch.setattr(kind, "__module__", "fairseq.meters")
        torch.save(state, path, _use_new_zipfile_serialization=is_archive)
    needs_trust = not is_archive and torch.__version__ >= (2, 16)
    if needs_trust:  # that torch reads no such file safely
        with pytest.raises(CheckpointError, match=r"before 1\.6.*add --trust-checkpoint"):
            read_checkpoint(path)
    assert type(open_checkpoint(path, trust=needs_trust).extra_state["meter"]) is kind
