"""Stand-ins for SLURM's commands. As a script it is `srun`, for $NODES nodes of $TASKS tasks."""

import os
import signal
import subprocess
import sys


def variables(nodes, tasks_per_node, task):
    """Those that srun sets for a task."""
    tasks, names = nodes * tasks_per_node, f"node[1-{nodes}]"
    values = {"JOB_ID": 7, "JOB_NODELIST": names, "STEP_NODELIST": names, "NNODES": nodes}
    values |= {"NTASKS": tasks, "STEP_NUM_TASKS": tasks, "NTASKS_PER_NODE": tasks_per_node}
    values |= {"PROCID": task, "NODEID": task // tasks_per_node, "LOCALID": task % tasks_per_node}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def install(folder):
    """Write `srun` and `scontrol`, which notes its arguments in the file `asked`."""
    scripts = {
        "srun": f'exec "{sys.executable}" -I "{__file__}" "$@"',
        "scontrol": f'echo "$@" >> "{folder}/asked"; [ "$1" != show ] || echo 127.0.0.1',
    }
    for name, line in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)


def srun(arguments):
    while arguments[0].startswith("--"):
        print("srun was given", arguments[0], flush=True)
        arguments = arguments[1:]
    nodes, each = int(os.environ["NODES"]), int(os.environ["TASKS"])
    tasks = [
        subprocess.Popen(arguments, env=os.environ | variables(nodes, each, task))
        for task in range(nodes * each)
    ]
    signal.signal(signal.SIGUSR1, lambda number, _: [task.send_signal(number) for task in tasks])
    return max(abs(task.wait()) for task in tasks)


if __name__ == "__main__":
    sys.exit(srun(sys.argv[1:]))
