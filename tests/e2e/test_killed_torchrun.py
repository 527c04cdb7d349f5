"""torchrun starts each rank in a session of its own, so no kill of torchrun's reaches them."""

import contextlib
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import jobs
from tests.support.commands import BIN
from tests.support.runs import OURS, PLUGIN, flags


def is_importing_torch(pid):
    with contextlib.suppress(OSError):  # between the fork and its own program, it is torchrun
        is_rank = b"--no-python" not in Path(f"/proc/{pid}/cmdline").read_bytes()
        return is_rank and "libtorch" in Path(f"/proc/{pid}/maps").read_text()
    return False


@pytest.mark.parametrize("program", ["fairseq-train", "fsdp-mt"])
def test_ranks_end_though_it_was_killed_while_they_imported(program, data, tmp_path):
    words = {
        "fairseq-train": flags(data, tmp_path / "run", PLUGIN, OURS),
        "fsdp-mt": "translate model.pt --from en --to de --ranks 2",
    }[program]
    name, *args = shlex.split(f"{jobs.TORCHRUN} --no-python {BIN / program} {words}")
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen([BIN / name, *args], cwd=tmp_path, stdout=log, stderr=log)
    with jobs.Job(tmp_path, process.pid, process.wait) as job:
        job.wait_for(lambda: sum(map(is_importing_torch, job.ranks())) == 2)
        process.kill()
        jobs.wait_until(lambda: not job.processes(), job.log, seconds=90)
