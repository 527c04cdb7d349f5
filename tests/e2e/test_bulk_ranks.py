"""`translate` and `score` on several ranks, with sharded weights, and with kills."""

import math
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from fairseq_plugins.inference import torch_backend
from fairseq_plugins.inference.torch_backend import TorchBackend
from fairseq_plugins.inference.trained import load_sharded
from fairseq_plugins.translator import Translator
from fsdp_mt.distributed.crew import Crew
from fsdp_mt.serialization.stored_tensors import Extent
from fsdp_mt.sharding.runtime import Unit
from fsdp_mt.translation.backend import Loading
from fsdp_mt.translation.text_translator import TextTranslator
from tests.support.commands import BIN, last_line, run
from tests.support.decoding import PREFIXED, REPLACING
from tests.support.imported import model_of
from tests.support.logs import logged
from tests.support.processes import children, hear_ctrl_c
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, train
from tests.support.translating import lively, printed, sentences

LINES = sentences(150)


@pytest.fixture(scope="module")
def job(prepared, tmp_path_factory):
    """The arguments of a run that samples, and the file that one process writes."""
    folder = tmp_path_factory.mktemp("bulk")
    (folder / "in").write_text("\n".join(LINES))
    command = (
        f"translate {lively(prepared, folder)} --from en --to de --window 8 "
        "--batch-tokens 128 --sampling --json --max-length 8 --output"
    )
    printed(f"{command} {folder}/whole.gz", LINES)
    return command, folder / "in", (folder / "whole.gz").read_bytes()


def wait_for_growth(path, process):
    before = path.read_bytes() if path.exists() else None
    deadline = time.monotonic() + 200
    while not path.exists() or path.read_bytes() == before or b'"items": 0' in path.read_bytes():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_kills_and_changes_of_layout_leave_the_file_the_same(job, tmp_path, monkeypatch):
    """A run that is to be killed gets only some of the lines, so that it can't end first."""
    command, source, expected = job
    output = tmp_path / "out.gz"
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    for layout, count, kills_helper in (
        ("", 50, False),
        ("--ranks 2 --shard-weights", 90, True),
        ("--ranks 2", 130, False),
    ):
        args = [BIN / "fsdp-mt", *f"{command} {output} {layout}".split()]
        with subprocess.Popen(args, **pipes) as process:
            print(*LINES[:count], sep="\n", file=process.stdin, flush=True)
            wait_for_growth(tmp_path / "out.gz.progress", process)
            os.kill(children(process.pid)[-1] if kills_helper else process.pid, signal.SIGKILL)
            # It returns only when the other ranks have closed their standard error too.
            errors = process.communicate("\n".join(LINES[count:]), timeout=60)[1]
        assert process.returncode
        assert ("Another rank has ended" in errors) == kills_helper
        assert "Traceback" not in errors
        assert "leaked semaphore" not in errors
    torchrun = f"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 --no-python {BIN}"
    finished = run(f"{torchrun}/fsdp-mt {command} {output} --input {source}")
    assert "Going on after line" in finished.stderr
    assert output.read_bytes() == expected


def test_ranks_report_a_missing_model_once(tmp_path):
    failed = run(f"fsdp-mt translate {tmp_path}/no.pt --from en --to de --ranks 2", fails=True)
    assert failed.stderr.count("fsdp-mt:") == 1
    assert "There is no checkpoint" in last_line(failed)


@pytest.mark.parametrize("is_ctrl_c", [False, True])
def test_a_rank_that_ends_as_it_starts_is_not_waited_for(is_ctrl_c, tmp_path):
    args = [BIN / "fsdp-mt", *f"translate {tmp_path} --from en --to de --ranks 2".split()]
    options = {"text": True, "start_new_session": True, "preexec_fn": hear_ctrl_c}
    with subprocess.Popen(args, stderr=subprocess.PIPE, **options) as process:
        others = []
        while not others or b"spawn_main" not in Path(f"/proc/{others[-1]}/cmdline").read_bytes():
            assert process.poll() is None
            time.sleep(0.05)
            others = children(process.pid)
        if is_ctrl_c:
            os.killpg(process.pid, signal.SIGINT)
        else:
            os.kill(others[-1], signal.SIGKILL)
        try:
            errors = process.communicate(timeout=20)[1]
        finally:
            process.kill()
    assert process.returncode == (130 if is_ctrl_c else 1)
    assert not errors if is_ctrl_c else "Rank 1 ended as it started" in errors


def on_sharded_ranks(path, precision=None):
    """Rank 0's results, and the bytes of weights that this rank read, keeps and had gathered."""
    read, gathered, is_loading = [], [0], False
    read_into, start_gather = Extent.read_into, Unit._start_gather

    def count_reads(extent, buffer):
        read.append(extent.size * is_loading)
        read_into(extent, buffer)

    def load(*args):
        nonlocal is_loading
        is_loading = True
        return load_sharded(*args)

    def count_gathered(unit):
        start_gather(unit)
        whole = (each for each in unit.tree.units if each._is_gathered)
        gathered.append(sum(shard.gathered_bytes for each in whole for shard in each.shards))

    crew, results = Crew(dist.get_rank(), dist.get_world_size()), None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Extent, "read_into", count_reads)
        patch.setattr(torch_backend, "load_sharded", load)
        patch.setattr(Unit, "_start_gather", count_gathered)
        backend = TorchBackend([path], Loading("cpu", precision, shards=True), crew)
        if crew.rank:
            backend.serve()
        else:
            results = all_uses(TextTranslator(backend))
            crew.dismiss()
    held = sum(each.nbytes for each in backend.models[0].parameters())
    return results, sum(read), held, max(gathered)


def all_uses(translator):
    lines = [*LINES[:5], "e1 " * 35]  # two batches, so that a rank has none
    return (
        translator.search(lines, "en-de", 3, nbest=2, max_length=6),
        translator.search(lines, "en-fr", sampling=True, max_length=6),
        translator.score(lines, LINES[:6], "en-de"),
    )


@pytest.mark.parametrize(("arch", "precision"), [("", None), ("", "bf16"), ("transformer", None)])
def test_no_rank_reads_or_holds_all_of_a_sharded_checkpoint(arch, precision, data, ranks, tmp_path):
    options = f"--max-update 1 --use-sharded-state {'--arch transformer' * bool(arch)}"
    options += " --encoder-ffn-embed-dim 4096 --decoder-ffn-embed-dim 4096"  # for oneDNN's kernels
    ranks(2).run(train, flags(data, tmp_path, PLUGIN, OURS, SAVERS, options))
    plain = Translator(tmp_path, precision=precision)
    count = sum(each.numel() for each in model_of(plain).parameters())
    found = ranks(3).run(on_sharded_ranks, tmp_path, precision)
    assert found[0][0] == all_uses(plain)
    whole = count * (2 if precision else 4)
    for _, read, held, gathered in found:
        assert held / whole < 0.34
        assert 0.3 < read / (4 * count) < 0.36
        assert 0 < gathered < 0.6 * whole


@pytest.mark.parametrize("tokens", [PREFIXED, REPLACING])
def test_scores_weighted_by_tokens_are_validations_loss(
    tokens, prepared, corpus, ranks, tmp_path, capsys
):
    command = flags(prepared, tmp_path, PLUGIN, OURS, f"--lang-pairs en-de --max-update 3 {tokens}")
    (rows,) = ranks(1).run(logged, command)
    printed(f"score {tmp_path}/checkpoint_last.pt {corpus}/valid --pairs en-de")
    mean, count = re.search(r"mean of (\S+) nats over (\d+)", capsys.readouterr().err).groups()
    valid = rows["valid"][-1]
    assert float(mean) / -math.log(2) == pytest.approx(valid["nll_loss"], abs=6e-4)  # 3 decimals
    words = sum(
        map(
            len,
            Translator(tmp_path)._backend.subwords.encode(
                (corpus / "valid.de").read_text().splitlines()
            ),
        )
    )
    assert int(count) == words + 13 * (2 if tokens == PREFIXED else 1)
