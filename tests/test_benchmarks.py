"""The benchmarks run to their end at a tiny size, and count right. No test looks at a time."""

import argparse
import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch

from benchmarks import check_gpu, heats, results, room
from benchmarks.fairseq_ranks import PACKAGES, Content
from benchmarks.jobs import ROOT, Job, JobError, serve
from benchmarks.prepare import made_up_pairs, write
from benchmarks.profiling import covered
from benchmarks.settings import SETTINGS, Schedule, Setting
from benchmarks.sizes import TINY
from benchmarks.systems import add_system_arguments
from benchmarks.trainees import Turn
from benchmarks.workload import PEER, US
from fsdp_mt.corpus.pairs import Pair


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    """Runs one on the CPU, with a corpus so small that an epoch ends within a run."""
    folder = tmp_path_factory.mktemp("benchmarks")
    pairs = list(itertools.islice(made_up_pairs(), 60))
    for language in ("de", "fr", "cs"):
        write(folder / "train", Pair("en", language), iter(pairs), len(pairs))

    def run(name, *args):
        command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, args)]
        command += ["--multi30k", folder, "--data", folder / "prepared"]
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)

    return run


def rows(text, first_cell):
    """The cells of the Markdown rows that start with this one."""
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return [row[1:] for row in cells if row[:1] == [first_cell]]


def losses(text, setting):
    return {row[0]: float(row[-1]) for row in rows(text, setting) if len(row) == 7}


def test_check_gpu_runs_on_the_cpu(benchmark, tmp_path):
    parts, path = ("speed", "offload", "profile"), tmp_path / "report.md"
    run = benchmark(
        "check_gpu", *parts, "--settings", "big-4096-no-recomputation", "--report", path
    )
    report = path.read_text()
    assert run.returncode == 0, report
    assert [rows(report, part)[0][0] for part in parts] == ["passed"] * 3
    assert {US, PEER, f"{US} --cuda-graph"} == set(losses(report, "big-4096-no-recomputation"))
    assert len(losses(report, "offload")) == 4
    for setting in (
        "big-4096-no-recomputation",
        "offload",
    ):  # near ln(8,000), so all are a token's, in nats
        assert all(8 < loss < 11 for loss in losses(report, setting).values())
    assert rows(report, "`aten::mm`")


def test_another_checkout_is_the_one_that_runs_and_a_crash_stops_no_other(benchmark, tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / "other" / package)
    with (tmp_path / "other/fairseq_plugins/__init__.py").open("a") as file:
        file.write("\nimport fsdp_mt, logging\n")
        file.write("logging.getLogger(__name__).warning(fsdp_mt.__file__)\n")
    options = ["--tiny", "--settings", "8k", "--ranks", 1, "--no-stock", "--variant=--no-such-flag"]
    options += ["--against", tmp_path / "other", "--plot", tmp_path / "plot.png"]
    run = benchmark("training", *options)
    assert run.returncode == 1
    found = losses(run.stdout, "8k")
    assert list(found) == [US, PEER, f"{US} in other"], run.stdout + run.stderr
    assert found[US] == found[f"{US} in other"]
    assert f"in other warned: {tmp_path.resolve()}/other/fsdp_mt/" in run.stdout
    assert "unrecognized arguments: --no-such-flag" in run.stdout


def test_a_failed_part_keeps_what_it_had_and_later_parts_run(monkeypatch, tmp_path):
    path = tmp_path / "report.md"

    def broken(*unused):
        yield check_gpu.Section("first figures")
        raise RuntimeError("planted")

    def later(*unused):
        yield check_gpu.Section(f"The report so far said {rows(path.read_text(), 'speed')[0][0]}.")

    monkeypatch.setattr(check_gpu, "PARTS", {"speed": broken, "host": later})
    assert check_gpu.main(["--report", str(path)]) == 1
    for text in ("first figures", "RuntimeError: planted", "The report so far said failed."):
        assert text in path.read_text()


def test_a_rank_that_never_answers_is_given_up():
    with (
        Job(1, serve, None, timeout=0) as job,
        pytest.raises(JobError, match="not answered"),
    ):
        job.receive()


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

    from benchmarks.transformers_peer import PeerOptions, build_model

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
