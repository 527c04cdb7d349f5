"""The cores of a GPU rank's host optimizer, on made-up machines."""

import math

import pytest

from fsdp_mt.host import cores
from fsdp_mt.host.cores import RankCpus, choose_share, read_rank_cpus, users_setting
from tests.support.cores import GPU, NODES, rank, span

TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "8"}


def shares(ranks, workers=0):
    chosen = (choose_share(own, ranks, workers) for own in ranks)
    return [(share.cpus, share.threads) for share in chosen]


def test_ranks_share_the_cores_of_their_gpus_node_on_their_own_machine():
    ranks = [rank(0), rank(0), rank(0), rank(1), rank(0, host="b")]
    assert shares(ranks) == [*[(NODES[0], 10)] * 3, (NODES[1], 32), (NODES[0], 32)]


def test_without_a_known_node_they_share_the_whole_machine():
    assert shares([rank(None)] * 8) == [(span(0, 128), 8)] * 8


def test_a_mask_that_is_the_ranks_own_is_not_divided_again():
    masks = [span(0, 8), span(8, 16), span(16, 24)]  # the last is far from its GPU
    ranks = [rank(0, masks[0]), rank(0, masks[1]), rank(1, masks[2])]
    assert shares(ranks) == [(mask, 8) for mask in masks]


def test_a_scrap_of_the_node_does_not_confine_a_rank():
    own = rank(0, span(30, 46))
    assert choose_share(own, [own], 0) == cores.CoreShare(span(30, 46), 16, is_near_gpu=False)


@pytest.mark.parametrize(("count", "workers", "threads"), [(4, 1, 7), (4, 9, 4), (64, 4, 1)])
def test_data_workers_get_up_to_half_of_the_share(count, workers, threads):
    assert shares([rank(0)] * count, workers)[0][1] == threads


def test_a_containers_quota_limits_the_threads():
    assert shares([rank(0, quota=12.5), rank(1, quota=12.5)]) == [(node, 6) for node in NODES]


@pytest.mark.parametrize(
    ("environ", "setting"),
    [
        ({}, None),
        ({"OMP_NUM_THREADS": "1"}, "OMP_NUM_THREADS=1"),
        ({"OMP_NUM_THREADS": "1"} | TORCHRUN, None),
        ({"OMP_NUM_THREADS": "1"} | TORCHRUN | {"LOCAL_WORLD_SIZE": "1"}, "OMP_NUM_THREADS=1"),
        ({"OMP_NUM_THREADS": "6"} | TORCHRUN, "OMP_NUM_THREADS=6"),
        ({"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} | TORCHRUN, "MKL_NUM_THREADS=1"),
        ({"OMP_PLACES": "cores"}, "OMP_PLACES=cores"),
    ],
)
def test_a_users_setting_is_told_from_torchruns(environ, setting):
    assert users_setting(environ) == setting


def read(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return read_rank_cpus(cores.pci_address(GPU), span(1, 8), folder)


@pytest.mark.parametrize(("node", "near"), [("0", {1, 4, 6, 7}), ("-1", set())])
def test_the_node_and_the_cores_are_read_within_the_mask(node, near, tmp_path):
    gpu, cpu = "bus/pci/devices/0000:dc:00.0", "devices/system/cpu/cpu"
    files = {f"{gpu}/numa_node": node, f"{gpu}/local_cpulist": "0-1,4,6-9"}
    files |= {f"{cpu}{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    found = read(tmp_path, files)
    assert (found.near_gpu, found.siblings) == (near, {5, 6, 7})


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "250000 100000"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_a_system_may_tell_a_quota_or_nothing_at_all(files, quota, tmp_path):
    found = read(tmp_path, {f"fs/cgroup/{name}": text for name, text in files.items()})
    assert found == RankCpus(found.host, span(1, 8), quota=quota)
