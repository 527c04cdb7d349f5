"""The benchmarks count right, and share a machine among their systems."""

import argparse

import torch

from benchmarks import optimizer
from benchmarks.comparison import heats, results, room
from benchmarks.comparison.benchmark_settings import SETTINGS, Schedule, Setting
from benchmarks.comparison.systems import add_system_arguments
from benchmarks.harness.fairseq_ranks import Content
from benchmarks.harness.profiling import covered
from benchmarks.harness.sizes import TINY
from benchmarks.harness.trainees import Turn
from benchmarks.harness.workload import PEER, US


def test_the_figures_leave_out_the_warm_up_and_take_the_worst_rank():
    setting = Setting(TINY, 100, 64, schedule=Schedule(warm_up=1, turns=1, updates_a_turn=2))
    heat = heats.Heat("small", setting, [])
    heat.contents = [[Content(999, 999, 0), Content(10, 20, 0), Content(30, 40, 0)]] * 2
    heat.turns = {
        US: [[Turn(1, 1e9, 3), Turn(2, 2e9, 5)]],
        PEER: [[Turn(6, 8e9, 4), Turn(3, 1e9, 4)]],
    }
    flops = TINY.flops(100, 40, 60)
    assert results.results_of([heat], peak=flops) == [
        ("small", US, 60, 1, 2, 1, 1 / 2, 4),
        ("small", PEER, 20, 3, 8, 1 / 4, 1 / 6, 4),
    ]


def test_flops_and_weights_equal_torchs_counts_of_the_peer():
    from torch.utils.flop_counter import FlopCounterMode

    from benchmarks.harness.transformers_peer import PeerOptions, build_model

    size = TINY._replace(ffn=40)
    model = build_model(PeerOptions(size, 50, torch.float32, "eager", recompute=False))
    with FlopCounterMode(display=False) as counter:
        source, previous = torch.full((3, 7), 5), torch.full((3, 4), 5)
        model(source, decoder_input_ids=previous).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    assert counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm] == size.flops(50, 21, 12)
    assert sum(p.numel() for p in model.parameters() if p.dim() == 2) == size.weights(50)


def test_systems_that_dont_fit_beside_each_other_are_split_up(monkeypatch):
    monkeypatch.setattr(heats, "DEVICE", "cuda")
    monkeypatch.setattr(room, "device_room", lambda: 75e9)
    parser = argparse.ArgumentParser()
    add_system_arguments(parser, ranks=1)
    args = parser.parse_args(["--host-gb=128", "--variant=a", "--variant=b", "--variant=c"])

    def layout(*names):
        planned = [heat for name in names for heat in heats._heats(name, SETTINGS[name], args)]
        assert all(heat.systems[0].name == US for heat in planned)
        return [[len(heat.systems) for heat in wave] for wave in heats._waves(planned, args)]

    assert layout("base", "big-no-recomputation") == [[6, 3, 3]]  # by the GPU's memory
    assert layout("offload") == [[4], [2]]  # by the host's


def test_overlapping_kernels_count_once():
    assert covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


def test_the_optimizers_take_their_steps_on_the_same_tensors(capsys):
    optimizer.compare("two tensors", [(4, 8), (8,)])
    lines = capsys.readouterr().out.splitlines()
    assert "40 parameters, in two tensors" in lines
    assert {"fsdp-mt", "fairseq"} <= {line.split()[0] for line in lines if "times ours" in line}
