"""Runs the probes, each in new processes: a broken library can crash or hang whoever imports it."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from fsdp_mt_cli.diagnosis.finding import REINSTALL, Finding

_REMEDIES = {
    "devices": "Install a build of torch that fits this machine's system and GPU driver.",
    "apex": "Run `pip uninstall apex`, or build NVIDIA's anew against this torch.",
    "plugin": f"Mend any problem above. If there is none, reinstall. {REINSTALL}",
    "gloo": "Let processes connect on 127.0.0.1, and unset GLOO_SOCKET_IFNAME if it is wrong. "
    "On a slow machine, raise --timeout.",
    "nccl": "Run again with NCCL_DEBUG=INFO for the cause. In a container, enlarge /dev/shm. If it "
    "hangs, try NCCL_P2P_DISABLE=1.",
}


def check(timeout: float) -> Iterator[Finding]:
    found = _probe("devices", timeout)
    yield from found
    if not any(finding.topic == "cpu" for finding in found):
        return  # all the others need torch
    yield from _probe("apex", timeout)
    yield from _probe("plugin", timeout)
    yield from _probe("gloo", timeout, ranks=2)
    if any(finding.topic == "cuda:1" for finding in found):
        yield from _probe("nccl", timeout, ranks=2)


def _probe(name: str, timeout: float, ranks: int = 1) -> list[Finding]:
    """The first rank's findings, or else the first failure."""
    with tempfile.TemporaryDirectory(prefix="fsdp-mt-") as folder, contextlib.ExitStack() as stack:
        logs = {}
        for rank in range(ranks):
            log = Path(folder, f"{rank}.log")
            command = [sys.executable, "-m", f"{__package__}.probes", name, folder, str(rank)]
            with log.open("w") as file:  # elsewhere, as `-m` would import from the current folder
                process = subprocess.Popen(command, stdout=file, stderr=file, cwd=folder)
            stack.enter_context(process)
            stack.callback(process.kill)
            logs[process] = log
        if failure := _wait(logs, timeout):
            return [Finding(name, failure, _REMEDIES[name])]
        return [Finding(*each) for each in json.loads(Path(folder, "0.json").read_text())]


def _wait(logs: dict["subprocess.Popen[bytes]", Path], timeout: float) -> str | None:
    """What went wrong, if anything."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        codes = [process.poll() for process in logs]
        for code, log in zip(codes, logs.values(), strict=True):
            if code and code < 0:
                return f"the check crashed: {signal.strsignal(-code)}"
            if code:
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                return f"the check failed: {last_line}"
        if None not in codes:
            return None
        time.sleep(0.05)
    return f"the check did not end within {timeout:g} seconds"
