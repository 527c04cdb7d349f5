"""The threads that a run gives its host optimizer."""

import dataclasses
import logging
import os
from unittest import mock

import pytest
import torch

from fairseq_plugins.config import modes
from fairseq_plugins.launch import host_threads, training_run
from fsdp_mt.host import cores
from tests.support.cores import GPU, rank, span
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, parse_for_this_rank


def placement():
    return os.sched_getaffinity(0), torch.get_num_threads()


def threads_in_a_run(command, environ):
    """On a made-up GPU whose node has 24 cores. None if the rank was left as it was."""
    seen, node = [placement()], span(0, 24)
    own = dataclasses.replace(rank(None), near_gpu=node)
    with (
        mock.patch.dict(os.environ, environ, clear=True),
        mock.patch.multiple(
            torch.cuda, current_device=lambda: 0, get_device_properties=lambda *_: GPU
        ),
        mock.patch.object(modes, "uses_cuda", return_value=True),
        mock.patch.object(cores, "read_rank_cpus", return_value=own),
        mock.patch.object(os, "sched_setaffinity") as bind,
    ):
        cfg = parse_for_this_rank(command)
        training_run.run_training(lambda _: seen.append(torch.get_num_threads()), cfg)
    masks = [call.args[1] for call in bind.call_args_list]
    assert masks in ([], [node, seen[0][0]])
    assert placement() == seen[0]
    return seen[1] if masks else None


def test_a_run_takes_its_share_of_what_all_ranks_report(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--num-workers 2")
    assert ranks(2).run(threads_in_a_run, command, {}) == [10, 10]


@pytest.mark.parametrize(
    ("options", "environ", "threads", "line"),
    [
        (SAVERS, {}, 24, ": 24, on 24 CPUs of the GPU's NUMA node"),
        (SAVERS, {"OMP_NUM_THREADS": "3"}, None, "because of OMP_NUM_THREADS=3"),
        ("", {}, None, None),
    ],
)
def test_only_offload_changes_the_threads_and_the_log_says_how(
    options, environ, threads, line, data, tmp_path, caplog
):
    caplog.set_level(logging.INFO, host_threads.logger.name)
    command = flags(data, tmp_path, PLUGIN, OURS, options)
    assert threads_in_a_run(command, environ) == threads
    lines = [each.message for each in caplog.records if each.name == host_threads.logger.name]
    assert [line in each for each in lines] == [True] * bool(line)
