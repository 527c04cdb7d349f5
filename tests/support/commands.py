"""Runs the installed commands as a user would."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).parents[2]
RECIPES = REPO / "recipes"
USER_DIR = REPO / "fairseq_plugins"
BIN = Path(sys.executable).parent


def run(command, *, cwd=None, stdin="", env=None, fails=False, timeout=240):
    """The finished process. It must succeed, or fail if `fails`."""
    program, *args = shlex.split(command)
    with subprocess.Popen(
        [BIN / program, *args],
        cwd=cwd,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (env or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert bool(process.returncode) == fails, f"{command}\n{stdout[-3000:]}\n{stderr[-5000:]}"
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def last_line(process):
    return process.stderr.rstrip().splitlines()[-1]
