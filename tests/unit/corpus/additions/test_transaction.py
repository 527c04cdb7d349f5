"""Jobs that add to one folder at the same time, or are killed while they commit."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys

import pytest

from fsdp_mt.corpus.additions import transaction
from fsdp_mt.corpus.folder import binarized_pairs, corpus_folders
from fsdp_mt.corpus.integrity import FolderCheck
from fsdp_mt.corpus.preparation.split_files import SplitFiles
from fsdp_mt_cli.main import main
from tests.support.data_folders import add, add_command, binarized, numbered, prepare

FORK = multiprocessing.get_context("fork")  # a new interpreter for each kill would take minutes
CHANGES = {"os.rename", "os.symlink", "os.link", "os.remove", "os.rmdir"}


def started(function, *args):
    process = FORK.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    return process.exitcode


def as_read(out):
    """Every file that can be opened, and what the folder's own readers make of them."""
    names = (path.relative_to(out) for path in out.rglob("*") if path.is_file())
    files = {name: (out / name).read_bytes() for name in names if not str(name).startswith(".")}
    corpora = {name: each.pairs for name, each in corpus_folders(out).items()}
    return files, corpora, binarized_pairs(out, "train"), FolderCheck(out).corpora


def die_at(step, command):
    commit, steps = transaction.commit, itertools.count()

    def count(event, args):
        if event in CHANGES and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def watched(*args):
        sys.addaudithook(count)
        commit(*args)
        os._exit(0)

    transaction.commit = watched
    main(command)


@pytest.mark.parametrize("options", ["--corpus=bt --pairs=de-en", "--pairs=en-de --overwrite"])
def test_a_kill_at_any_step_leaves_all_or_nothing(options, out, tmp_path):
    before, whole = as_read(out), shutil.copytree(out, tmp_path / "whole")
    add(whole, options, train=numbered("x"))
    after, outcomes = as_read(whole), []
    for step in itertools.count():
        folder = shutil.copytree(out, tmp_path / str(step))
        command = add_command(folder, options, train=numbered("x"))
        if (code := exit_code(started(die_at, step, command))) == 0:
            break
        assert code == -signal.SIGKILL
        outcomes.append([before, after].index(seen := as_read(folder)))

        with pytest.raises(SystemExit, match="already"):  # even such a job clears up
            add(folder, "--pairs=en-de", train=numbered("x"))
        assert as_read(folder) == seen
        names = {path.relative_to(folder) for path in folder.rglob("*")}
        model = [out, whole][outcomes[-1]]
        assert names == {path.relative_to(model) for path in model.rglob("*")}
        assert not any((folder / name).is_symlink() for name in names)
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(0), outcomes.count(1)) > 10


def meet_before_the_commit(barrier, command):
    write = SplitFiles.write

    def write_and_wait(files, place):
        SplitFiles.write = write
        summary = write(files, place)
        barrier.wait(120)
        return summary

    SplitFiles.write = write_and_wait
    main(command)


def test_jobs_commit_in_turn_and_one_of_two_rivals_is_refused(out):
    jobs = [f"--corpus={c} --pairs={p}" for c in ("a", "b") for p in ("en-de", "de-en", "en-fr")]
    jobs += ["--pairs=fr-de", "--pairs=fr-en", "--pairs=fr-en"]
    barrier = FORK.Barrier(len(jobs))
    commands = [add_command(out, job, train=numbered(n)) for n, job in enumerate(jobs)]
    processes = [started(meet_before_the_commit, barrier, command) for command in commands]
    codes = list(map(exit_code, processes))
    assert (codes[:-2], sorted(codes[-2:])) == ([0] * 7, [0, 1])
    sizes = {name: len(files.pairs) for name, files in corpus_folders(out).items()}
    assert sizes == {"main": 4, "a": 3, "b": 3}
    winner = 7 + codes[-2:].index(0)
    assert binarized(out, "train", "fr", "fr-en")[0].startswith(f"fr {winner} ")
    assert not list(FolderCheck(out, whole=True).problems())
    assert not list(out.glob(".*"))


def test_a_job_is_filtered_against_a_set_that_came_while_it_ran(out, tmp_path, monkeypatch):
    write, rows = SplitFiles.write, numbered("x")

    def write_and_be_overtaken(files, place):
        monkeypatch.setattr(SplitFiles, "write", write)
        with pytest.raises(SystemExit, match="Another job is adding"):
            prepare(tmp_path, "--overwrite")
        add(out, "--corpus=quick --pairs=en-fr", test=rows[1:2])
        return write(files, place)

    monkeypatch.setattr(SplitFiles, "write", write_and_be_overtaken)
    add(out, "--corpus=slow --pairs=en-de", train=rows)
    assert list(corpus_folders(out)) == ["main", "quick", "slow"]
    assert binarized(out / "corpora/slow", "train", "en") == ["en x 0", "en x 2"]
