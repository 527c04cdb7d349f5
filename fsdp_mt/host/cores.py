"""Shares a machine's cores among its GPU ranks, for the optimizer that runs on the host."""

import contextlib
import math
import os
import socket
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

# A scheduler may leave a job only a scrap of the GPU's node. Distant CPUs are then the better ones.
_FEWEST_NEAR_CPUS = 4
_PLACEMENT_VARIABLES = ("MKL_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


@dataclass(frozen=True)
class RankCpus:
    """What one rank sees of its machine."""

    host: str
    allowed: frozenset[int]
    near_gpu: frozenset[int] = frozenset()  # those of `allowed` on the GPU's NUMA node, if known
    siblings: frozenset[int] = frozenset()  # those of `allowed` that are a core's further threads
    quota: float = math.inf  # a container's limit, in CPUs


@dataclass(frozen=True)
class CoreShare:
    cpus: frozenset[int]
    threads: int
    is_near_gpu: bool


def choose_share(own: RankCpus, ranks: Sequence[RankCpus], data_workers: int) -> CoreShare:
    """Where a rank runs, and on how many threads. `ranks` are all of the job's, `own` included.

    Ranks on one NUMA node each get all its CPUs, and only their thread counts are shared out.
    Fixed slices would collide with those of another job on the machine.
    """
    neighbours = [rank for rank in ranks if rank.host == own.host]
    cpus = _usable_cpus(own, neighbours)
    users = Counter(cpu for rank in neighbours for cpu in _usable_cpus(rank, neighbours))
    share = sum(Fraction(1, users[cpu]) for cpu in cpus - own.siblings)
    cores = int(min(share, own.quota / len(neighbours)))
    threads = max(1, cores - min(data_workers, cores // 2))
    return CoreShare(cpus, threads, cpus == own.near_gpu)


def _usable_cpus(rank: RankCpus, neighbours: Sequence[RankCpus]) -> frozenset[int]:
    rivals = sum(other.near_gpu == rank.near_gpu for other in neighbours)
    return rank.near_gpu if len(rank.near_gpu) >= _FEWEST_NEAR_CPUS * rivals else rank.allowed


def users_setting(environ: Mapping[str, str]) -> str | None:
    """The variable with which the user has taken charge of the threads, if any."""
    # torchrun sets this for several ranks where the user has not, and leaves no sign of that.
    may_be_torchruns = (
        environ.get("OMP_NUM_THREADS") == "1"
        and "TORCHELASTIC_RUN_ID" in environ
        and environ.get("LOCAL_WORLD_SIZE") != "1"
    )
    names = (*_PLACEMENT_VARIABLES, *(() if may_be_torchruns else ("OMP_NUM_THREADS",)))
    return next((f"{name}={environ[name]}" for name in names if environ.get(name)), None)


def pci_address(gpu: Any) -> str:
    """The name in sysfs of the GPU with these `torch.cuda.get_device_properties`."""
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def read_rank_cpus(address: str, allowed: frozenset[int], sysfs: Path = Path("/sys")) -> RankCpus:
    """`address` is that of the rank's GPU. Virtual machines may tell nothing about it."""
    gpu = sysfs / "bus/pci/devices" / address
    has_node = _read(gpu / "numa_node") not in ("", "-1")
    near = _read_cpu_list(gpu / "local_cpulist") & allowed if has_node else frozenset()

    def is_sibling(cpu: int) -> bool:
        core = _read_cpu_list(sysfs / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return cpu != min(core & allowed, default=cpu)

    siblings = frozenset(filter(is_sibling, allowed))
    return RankCpus(socket.gethostname(), allowed, near, siblings, _quota(sysfs / "fs/cgroup"))


def _quota(cgroup: Path) -> float:
    """Threads beyond it would only have the whole container throttled."""
    first_version = [_read(cgroup / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    time, period = _read(cgroup / "cpu.max").split() or first_version
    return int(time) / int(period) if time.isdecimal() else math.inf


def _read_cpu_list(path: Path) -> frozenset[int]:
    """From the kernel's notation, such as 0-15,32-47."""
    spans = [part.split("-") for part in _read(path).split(",") if part]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


@contextlib.contextmanager
def running_on(share: CoreShare) -> Iterator[None]:
    """Move this thread there. Later threads and workers follow it, as do the pages they fill."""
    cpus, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, share.cpus)
    torch.set_num_threads(share.threads)
    try:
        yield
    finally:  # a sweep's next run may be in this process
        os.sched_setaffinity(0, cpus)
        torch.set_num_threads(threads)
