"""The benchmarks run to their end at a tiny size. No test looks at a time."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest

from benchmarks import check_gpu
from benchmarks.fairseq_ranks import PACKAGES
from benchmarks.jobs import ROOT, Job, JobError, serve
from benchmarks.prepare import made_up_pairs, write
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
