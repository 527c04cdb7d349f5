"""The benchmarks run to their end at a tiny size. No test looks at a time."""

import itertools
import os
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks import check_gpu
from benchmarks.harness.fairseq_ranks import PACKAGES
from benchmarks.harness.jobs import ROOT, Job, JobError, serve
from benchmarks.harness.workload import PEER, US
from benchmarks.prepare import made_up_pairs, write
from fsdp_mt.corpus.pairs import Pair
from tests.support.runs import SMALL


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A corpus so small that an epoch ends within a run."""
    folder = tmp_path_factory.mktemp("benchmarks")
    pairs = list(itertools.islice(made_up_pairs(), 60))
    for language in ("de", "fr", "cs"):
        write(folder / "train", Pair("en", language), iter(pairs), len(pairs))
    return folder


def python(*args):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def benchmark(folder):
    """Runs one on the CPU."""
    corpus = ("--multi30k", folder, "--data", folder / "prepared")
    return lambda name, *args: python("-m", f"benchmarks.{name}", *args, *corpus)


def shrunk(name, *args, **constants):
    """Runs one with other values for the constants that set its size."""
    code = f"from benchmarks import {name} as b; vars(b).update({constants}); b.main()"
    return python("-c", code, *args)


def printed(run):
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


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


def test_host_counts_the_calls_of_both_systems(benchmark):
    text = printed(benchmark("host", "--turns", 1))
    for system in (US, PEER):
        ((_, _, calls, *_),) = rows(text, system)
        assert int(calls.replace(",", "")) > 0


def test_rows_gives_the_fill_of_each_width(benchmark):
    found = rows(printed(benchmark("rows")), "1,024")
    assert [row[0] for row in found] == ["64", "128", "256"]
    assert all(0 < float(row[3]) <= 1 for row in found)


def test_workers_compares_a_peak_with_the_log_and_the_plan(benchmark):
    (row,) = rows(printed(benchmark("workers", "--workers", 1, f"--flags={SMALL}")), "1")
    assert all(float(row[column]) > 0 for column in (0, 1, 3))


def test_planner_compares_a_plan_with_a_peak(folder):
    settings = [("tiny", 8_000, 1, f"--max-tokens 256 {SMALL}")]
    (row,) = rows(printed(shrunk("planner", "--multi30k", folder, SETTINGS=settings)), "tiny")
    assert all(float(gigabytes) > 0 for gigabytes in row[3:5])


def test_resuming_saves_and_loads_on_two_ranks(folder):
    options = ("--multi30k", folder, "--kinds", "sharded", "--updates", 1)
    text = printed(shrunk("resuming", *options, BIG=SMALL))
    assert [row[4] for row in rows(text, "sharded")] == ["0", "1"]


def test_collation_compares_few_and_many_directions(folder):
    text = printed(shrunk("collation", "--multi30k", folder, LANGUAGES=3, BATCHES=1))
    assert re.findall(r"^(\d+) directions, .* ratio", text, re.MULTILINE) == ["3", "3", "6", "6"]


def test_prepare_runs_beside_sentencepiece_and_fairseq():
    text = printed(shrunk("prepare", "--scale", 0.0005, VALID=10))
    assert text.count("From 100 to 1,000 pairs") == 2
    assert "Against sentencepiece and fairseq-preprocess" in text


def test_prepare_times_all_directions_of_a_table():
    text = printed(shrunk("prepare", "--multi-parallel", "--scale", 0.0002, "--against", ROOT))
    assert text.count("CPU-seconds") == 2
    assert "of the other's time" in text


def test_operations_compares_attention_and_dropout():
    text = printed(shrunk("operations", ROUNDS=1))
    assert (text.count("scaled_dot_product_attention"), text.count("F.dropout")) == (8, 2)
