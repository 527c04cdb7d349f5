"""Finds a task's place in a job that SLURM's `srun` has started.

fairseq's own way counts only GPUs, asserts a world size that it could read, and goes on alone if
it finds no `scontrol`.
"""

import logging
import os
import re
import subprocess

import torch
from omegaconf import DictConfig

from fsdp_mt.errors import OptionError

logger = logging.getLogger(__name__)


def is_in_job() -> bool:
    return bool(_node_list())


def count_tasks() -> int:
    """Those that `srun` has started together with this one."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def warn_if_tasks_stay_apart() -> None:
    """It is no error, since each task may have a run of its own."""
    if (tasks := count_tasks()) > 1:
        logger.warning(
            "Each of SLURM's %d tasks runs alone. To make them one job, add --distributed-port, "
            "which in a recipe is distributed_training.distributed_port.",
            tasks,
        )


def join_job(options: DictConfig, on_gpu: bool) -> int:
    """Set where the ranks meet, their number and this task's first. Returns how many it runs.

    Args:
        options: the `distributed_training` node.
    """
    nodes, tasks, task = (_number(f"SLURM_{name}") for name in ("NNODES", "NTASKS", "PROCID"))
    if tasks > 1 and "SLURM_STEP_NODELIST" not in os.environ:
        raise OptionError(f"The job has {tasks} tasks, but only this one has started. Use srun.")
    count = _ranks_on_a_node(options, on_gpu, nodes) if tasks == nodes else 1
    options.distributed_init_method = f"tcp://{_first_host()}:{options.distributed_port}"
    options.distributed_world_size, options.distributed_rank = tasks * count, task * count
    if tasks != nodes or (count == 1 and not on_gpu):
        options.distributed_no_spawn = True
        sees_only_its_own = on_gpu and _is_bound()
        if sees_only_its_own and options.distributed_backend == "nccl":
            _refuse_hidden_peers()
        options.device_id = 0 if sees_only_its_own else _number("SLURM_LOCALID")
    elif options.distributed_no_spawn and count > 1:
        raise OptionError("--distributed-no-spawn needs one SLURM task for each rank. Drop it.")
    return count


def _is_bound() -> bool:
    """Whether a task that shares its node sees no more GPUs than its own."""
    tres = re.findall(r"gres[/:]gpu[^,]*", os.environ.get("SLURM_TRES_PER_TASK", ""))
    asked = os.environ.get("SLURM_GPUS_PER_TASK") or ",".join(tres)  # like 2, or volta:3,kepler:1
    own = sum(map(int, re.findall(r"(?:^|[:=,])(\d+)(?=,|$)", asked)))
    return torch.cuda.device_count() <= max(own, 1)


def _refuse_hidden_peers() -> None:
    """SLURM's cgroups may close the other tasks' GPUs to this one, and NCCL then fails on them."""
    if "allow-task-sharing" not in os.environ.get("SLURM_GRES_FLAGS", ""):
        raise OptionError(
            f"Each SLURM task sees only {torch.cuda.device_count()} of its node's GPUs, as with "
            "--gpus-per-task, but NCCL needs those of the other tasks too. Add --gpu-bind=none to "
            "srun, or ask for --ntasks-per-node=1 and --gpus-per-node."
        )


def _ranks_on_a_node(options: DictConfig, on_gpu: bool, nodes: int) -> int:
    if on_gpu:
        return torch.cuda.device_count()
    size = options.distributed_world_size
    if size > 1 and size % nodes:
        raise OptionError(
            f"--distributed-world-size is {size}, which {nodes} nodes can't share evenly. Make it "
            f"a multiple of {nodes}."
        )
    return max(1, size // nodes)


def _node_list() -> str:
    return os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")


def _number(variable: str) -> int:
    if not os.environ.get(variable, "").isdecimal():
        raise OptionError(f"SLURM has not set {variable}. Start the command with srun.")
    return int(os.environ[variable])


def _first_host() -> str:
    command = ["scontrol", "show", "hostnames", _node_list()]
    try:
        return subprocess.check_output(command, text=True).split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError) as error:
        raise OptionError(
            f"`{' '.join(command)}` names no host, so the ranks can't meet. Put SLURM's commands "
            "on the PATH, also in a container, or launch with torchrun."
        ) from error
