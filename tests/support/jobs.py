"""Training jobs in the background, whose processes a test can find and signal.

As a script, this module is a server that starts jobs warm: it has made the imports, and forks each
job's launcher, which forks its ranks. That spares a job most of its time.
"""

import contextlib
import functools
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support.commands import BIN, REPO
from tests.support.processes import hear_ctrl_c, parent_of, working_in

TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
_ENV = {"PYTHONPATH": str(REPO), "GLOO_SOCKET_IFNAME": "lo", "STATS": "stats"}


def wait_until(condition, what, seconds=180):
    """The first true value of `condition()`. `what()` says what has gone wrong without one."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, what()
        time.sleep(0.03)
    return value


class Job:
    """An endless run on two ranks, each with a data worker. It works in a folder of its own."""

    def __init__(self, folder, pid, wait):
        self.folder, self.pid, self._wait = folder, pid, wait

    def log(self):
        return (self.folder / "log").read_text()

    def updates(self):
        path = self.folder / "stats"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def processes(self):
        return working_in(self.folder)

    def ranks(self):
        return [pid for pid in self._children_of(self.pid) if not _tracks_resources(pid)]

    def workers(self):
        return self._children_of(*self.ranks())

    def _children_of(self, *parents):
        return [pid for pid in self.processes() if parent_of(pid) in parents]

    def wait_for(self, condition):
        def holds():
            assert self.pid in self.processes(), self.log()
            return condition()

        return wait_until(holds, self.log)

    def end(self):
        """The launcher's exit status, once no process is left."""
        wait_until(lambda: not self.processes(), lambda: f"{self.processes()} go on\n{self.log()}")
        return self._wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        while left := self.processes():
            send(signal.SIGKILL, left)
        self._wait()


def _tracks_resources(pid):
    """Python starts that helper beside spawned processes."""
    with contextlib.suppress(OSError):
        return b"resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return True


def send(number, pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _arguments(command, spawns):
    size = "--distributed-world-size 2" * spawns
    return shlex.split(f"{command} --max-update 0 --num-workers 1 {size}")


def start(launcher, command, folder, prepare=hear_ctrl_c):
    """`launcher` is `python`, with which fairseq spawns the ranks, or a call of torchrun."""
    program, *args = shlex.split(f"{launcher} -m tests.support.runs")
    folder.mkdir()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [BIN / program, *args, *_arguments(command, launcher == "python")],
            cwd=folder,
            env=os.environ | _ENV,
            stdout=log,
            stderr=log,
            preexec_fn=prepare,
            start_new_session=True,
        )
    return Job(folder, process.pid, process.wait)


@contextlib.contextmanager
def warm_starts():
    """Gives a function like `start`, but without a launcher to choose."""
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        env=os.environ | _ENV,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def answer():
            return int(server.stdout.readline())

        def start_warm(command, folder):
            folder.mkdir()
            print(json.dumps([str(folder), _arguments(command, True)]), file=server.stdin)
            server.stdin.flush()
            return Job(folder, answer(), functools.cache(answer))

        yield start_warm


def _serve():
    import torch._dynamo  # an optimizer imports it
    import torch.multiprocessing
    from fairseq_cli.train import cli_main

    import fairseq_plugins  # noqa: F401
    from tests.support.runs import append_to_stats, recording

    torch.multiprocessing.spawn = functools.partial(
        torch.multiprocessing.start_processes, start_method="fork"
    )
    hear_ctrl_c()
    for line in sys.stdin:
        folder, sys.argv[1:] = json.loads(line)
        os.chdir(folder)
        log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if not (pid := os.fork()):
            os.setsid()
            os.dup2(log, 1)
            os.dup2(log, 2)
            with recording(append_to_stats):
                return cli_main()
        os.close(log)
        os.chdir("/")
        wait_until(lambda pid=pid: os.getsid(pid) == pid, str)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    return None


if __name__ == "__main__":
    _serve()
