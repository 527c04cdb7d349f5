"""Real ranks that outlive a test, since starting them takes seconds. A hang is a failed test."""

import io
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

TIMEOUT = 180


class Ranks:
    """`size` processes that run functions together. One alone has no process group."""

    def __init__(self, size, backend="gloo", env=None):
        self.size = size
        self._settings = (backend, env or {})
        self._workers = []

    def run(self, function, *args, **kwargs):
        """Each rank's result of `function(*args, **kwargs)`."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function, args, kwargs))
        results, deadline = {}, time.monotonic() + TIMEOUT
        try:
            while waiting := [pipe for _, pipe in self._workers if pipe not in results]:
                ready = wait(waiting, max(0, deadline - time.monotonic()))
                assert ready, f"{function.__name__} hung on {self.size} ranks"
                for pipe in ready:
                    failure, results[pipe] = torch.load(
                        io.BytesIO(pipe.recv_bytes()), weights_only=False
                    )
                    assert failure is None, failure
        except BaseException:
            self.close()
            raise
        return [results[pipe] for _, pipe in self._workers]

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = (rank, self.size, self._folder.name, theirs, *self._settings)
            process = context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = []


def _serve(rank, size, folder, pipe, backend, env):
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # as the launcher does, for gloo's sake
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if backend == "nccl":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if size > torch.cuda.device_count():
            # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    if size > 1:
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    while True:
        function, args, kwargs = pipe.recv()
        try:
            answer = (None, function(*args, **kwargs))
        except BaseException:
            answer = (f"on rank {rank}:\n{traceback.format_exc()}", None)
        buffer = io.BytesIO()
        torch.save(answer, buffer)
        pipe.send_bytes(buffer.getvalue())


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
