"""`fsdp-mt export`, judged by the libraries that it writes for."""

import shutil

import pytest
import torch

from fairseq_plugins.checkpoint_files import read_checkpoint
from fairseq_plugins.exporting.averaging import choose_checkpoints
from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt_cli.main import main
from tests import exports
from tests.commands import REPO
from tests.runs import OURS, PLUGIN, SAVERS, SHARDED, flags, train

EN_DE, EN_FR = Pair("en", "de"), Pair("en", "fr")


@pytest.fixture(scope="module")
def model(prepared, ranks, tmp_path_factory):
    """A save directory with sharded checkpoints of updates 53, 106 and 159."""
    folder = tmp_path_factory.mktemp("model")
    size = "--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 --decoder-embed-dim 32"
    length = "--max-update 159 --max-tokens 400 --lr 0.01 --disable-validation"
    saves = f"{SHARDED} --save-interval 99 --save-interval-updates 53"
    ranks(2).run(train, flags(prepared, folder, PLUGIN, OURS, SAVERS, size, length, saves))
    return folder


@pytest.fixture(scope="module")
def lines(corpus):
    return (corpus / "valid.en").read_text().splitlines()


def export(out, kind, *arguments):
    main(["export", *map(str, arguments), f"--format={kind}", f"--out={out}"])
    return out


def changed(model, path, change):
    state = read_checkpoint(model / "checkpoint_last.pt")
    change(state)
    torch.save(state, path)
    return path


def test_stock_fairseq_and_we_translate_alike_from_an_export(model, lines, stock, tmp_path):
    export(tmp_path / "out", "fairseq", model).rename(tmp_path / "moved")
    wanted = Translator(model).translate(lines, EN_FR, 1)
    assert len(set(wanted)) > 5
    assert stock(exports.with_fairseq, tmp_path / "moved", EN_FR, lines) == wanted
    assert Translator(tmp_path / "moved").translate(lines, EN_FR, 1) == wanted


def test_the_last_checkpoints_are_averaged(model, tmp_path):
    paths = sorted(model.glob("checkpoint_*_1??.pt"))
    first, second = (read_checkpoint(path)["model"] for path in paths)
    found = torch.load(export(tmp_path / "out", "fairseq", model, "--last=2") / "model.pt")["model"]
    assert found.keys() == first.keys()
    for name in (name for name in found if name.endswith((".weight", ".bias"))):
        torch.testing.assert_close(found[name], (first[name] + second[name]) / 2)
    assert not torch.equal(first["encoder.layer_norm.bias"], second["encoder.layer_norm.bias"])


def test_last_counts_in_the_order_of_training(tmp_path):
    names = ["9", "_10_950", "_10_1000", "10", "_11_1050"]
    for name in [*names, "_best", "_last", ".best_loss_1.500"]:
        (tmp_path / f"checkpoint{name}.pt").touch()
    assert choose_checkpoints([tmp_path], 4) == [tmp_path / f"checkpoint{n}.pt" for n in names[1:]]
    with pytest.raises(SystemExit, match="has only 5 numbered checkpoints"):
        export(tmp_path / "out", "fairseq", tmp_path, "--last=6")
    with pytest.raises(SystemExit, match="--last takes one save directory"):
        export(tmp_path / "out", "fairseq", tmp_path, tmp_path, "--last=2")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda state: state["task_state"]["source_symbols"].reverse(), "vocabularies differ"),
        (
            lambda state: state["task_state"]["language_settings"].update(encoder_langtok="tgt"),
            "--encoder-langtok is src there and tgt here",
        ),
        (
            lambda state: vars(state["cfg"]["model"]).update(encoder_attention_heads=4),
            "--encoder-attention-heads is 2 there and 4 here",
        ),
        (
            lambda state: state["model"].update({"encoder.layer_norm.bias": torch.zeros(1)}),
            r"encoder.layer_norm.bias is \(32,\) there and \(1,\) here",
        ),
        (
            lambda state: state["model"]["encoder.layer_norm.bias"].fill_(torch.nan),
            "encoder.layer_norm.bias hold inf or NaN",
        ),
    ],
)
def test_models_that_differ_are_not_averaged(model, tmp_path, change, reason):
    other = changed(model, tmp_path / "other.pt", change)
    with pytest.raises(SystemExit, match=reason):
        export(tmp_path / "out", "fairseq", model, other)
    assert list(tmp_path.iterdir()) == [other]


@pytest.mark.parametrize("name", ["format_1", "format_2", "format_2_sharded"])
def test_checkpoints_of_earlier_releases_are_exported(name, tmp_path):
    path = REPO / "tests" / "fixtures" / f"{name}.pt"
    translators = Translator(path), Translator(export(tmp_path / "out", "fairseq", path))
    wanted, found = (each.translate(["e1 e2", "e3"], EN_DE) for each in translators)
    assert found == wanted


def test_nothing_is_overwritten(model, tmp_path):
    shutil.copy(model / "checkpoint_last.pt", tmp_path)
    for out in (tmp_path, tmp_path / "checkpoint_last.pt"):
        with pytest.raises(SystemExit, match="exists already"):
            export(out, "fairseq", model)
