"""A made-up machine with two NUMA nodes and a GPU, and ranks on it."""

import math
from types import SimpleNamespace

from fsdp_mt.host.cores import RankCpus

GPU = SimpleNamespace(pci_domain_id=0, pci_bus_id=0xDC, pci_device_id=0)


def span(start, stop):
    return frozenset(range(start, stop))


# Two NUMA nodes of 32 cores, whose second threads are the CPUs from 64 on.
NODES = span(0, 32) | span(64, 96), span(32, 64) | span(96, 128)


def rank(node, allowed=NODES[0] | NODES[1], host="a", quota=math.inf):
    near = frozenset() if node is None else NODES[node] & allowed
    return RankCpus(host, allowed, near, span(64, 128) & allowed, quota)
