"""Two jobs can't save in one directory."""

import os
import socket

from fsdp_mt.serialization.folder_lock import locked
from tests.support.runs import OURS, PLUGIN, flags, refusal, train


def test_a_second_job_is_refused_unless_it_overwrites_nothing(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, "--max-update 1")
    with locked(tmp_path / ".lock"):
        for said in ranks(2).run(refusal, train, command):
            assert f"{tmp_path}: process {os.getpid()} on {socket.gethostname()}." in said
        for harmless in ("--no-save", "--checkpoint-suffix _b"):
            assert len(ranks(2).run(train, f"{command} {harmless}")[0]) == 1
    assert len(ranks(2).run(train, command)[0]) == 1
    assert not list(tmp_path.glob(".*"))
