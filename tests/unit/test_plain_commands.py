"""`fairseq-preprocess` and `fairseq-score`, as the start-up hook mends them."""

import io
import sys

import numpy as np
import pytest
from fairseq.data.indexed_dataset import MMapIndexedDataset, MMapIndexedDatasetBuilder
from fairseq_cli import score


def test_the_index_of_merged_workers_points_beyond_two_gibibytes(tmp_path):
    with MMapIndexedDataset.Index.writer(tmp_path / "worker.idx", np.uint16) as index:
        index.write([2**29] * 6)
    (tmp_path / "worker.bin").touch()
    builder = MMapIndexedDatasetBuilder(tmp_path / "all.bin", np.uint16)
    builder.merge_file_(str(tmp_path / "worker"))
    builder.finalize(tmp_path / "all.idx")
    merged = MMapIndexedDataset.Index(tmp_path / "all.idx")
    assert [int(merged[line][0]) for line in range(6)] == [line * 2**30 for line in range(6)]


@pytest.fixture
def scored(tmp_path, monkeypatch, capsys):
    (tmp_path / "ref").write_text("a b c d e\nf g h i j\n")

    def run(flags, output="a b c d e\nF G H I J\n"):
        monkeypatch.setattr(sys, "argv", ["fairseq-score", "-r", str(tmp_path / "ref"), *flags])
        monkeypatch.setattr(sys, "stdin", io.StringIO(output))
        score.cli_main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("flags", "result"),
    [
        ([], "BLEU4 = 50.00"),
        (["--sacrebleu"], "BLEU = 50.00"),
        (["--sacrebleu", "--ignore-case"], "BLEU = 100.00"),
        (["--sentence-bleu"], "0 BLEU4 = 100.00"),
    ],
)
def test_each_mode_scores(flags, result, scored):
    assert f"\n{result}" in scored(flags)


def test_sacrebleu_refuses_an_output_that_is_cut_short(scored):
    with pytest.raises(SystemExit, match=r"has 1 lines, but .*ref has 2"):
        scored(["--sacrebleu"], "a b c d e\n")
