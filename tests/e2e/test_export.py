"""`fsdp-mt export`, judged by the libraries that it writes for."""

import dataclasses
import re
import shutil
import sys

import pytest
import torch

from fairseq_plugins.conversion.exporting.averaging import choose_checkpoints
from fairseq_plugins.conversion.exporting.description import describe
from fairseq_plugins.tasks.task_options import to_stock_args
from fairseq_plugins.tasks.translation import FsdpTranslationTask, inference_config
from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt_cli.main import main
from tests.support import exports
from tests.support.checkpoints import read_checkpoint
from tests.support.commands import REPO
from tests.support.imported import translate_greedily
from tests.support.runs import OURS, PLUGIN, SHARDED, flags, train

FORMATS = ("fairseq", "hf", "ctranslate2")
EN_DE, EN_FR = Pair("en", "de"), Pair("en", "fr")


@pytest.fixture(scope="module")
def model(prepared, ranks, tmp_path_factory):
    """A save directory with sharded checkpoints of updates 53, 106 and 159."""
    folder = tmp_path_factory.mktemp("model")
    size = "--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 --decoder-embed-dim 32"
    length = "--max-update 159 --max-tokens 400 --lr 0.01 --disable-validation"
    saves = f"--ddp-backend fully_sharded {SHARDED} --save-interval 99 --save-interval-updates 53"
    ranks(2).run(train, flags(prepared, folder, PLUGIN, OURS, size, length, saves))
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


def variant(model, path, options=(), tokens=(), symbols=None):
    """The model with other options, language tokens or target symbols, and with random weights."""

    def change(state):
        settings = state["task_state"]["language_settings"]
        settings |= dict(tokens)
        target = "tgt" if settings["decoder_langtok"] else None
        settings["langtoks"] = {"main": (settings["encoder_langtok"], target)}
        if symbols:
            state["task_state"]["target_symbols"] = symbols(state["task_state"]["target_symbols"])
        args = to_stock_args(inference_config(source_lang="en", target_lang="de"))
        task = FsdpTranslationTask.from_state(args, state["task_state"])
        vars(state["cfg"]["model"]).update(options)
        state["model"] = task.build_model(state["cfg"]["model"]).state_dict()
        generator = torch.Generator().manual_seed(0)
        for name, tensor in state["model"].items():
            if name.endswith((".weight", ".bias")):
                is_gain = "norm" in name and name.endswith(".weight")
                tensor.normal_(
                    is_gain,
                    0.1 if re.search("tokens|norm|bias", name) else 0.4,
                    generator=generator,
                )
        # Each library has its own way to show stray bytes and language tokens.
        for row, symbol in enumerate(state["task_state"]["target_symbols"]):
            state["model"]["decoder.output_projection.weight"][row] *= symbol[0] not in "<_"

    return changed(model, path, change)


def translate(kind, folder, pair, lines, stock):
    if kind == "fairseq":
        return stock(exports.with_fairseq, folder, pair, lines)
    # Our limit on the length, which only a model that never ends reaches.
    names = exports.with_python(folder, '"max_decoding_length": 1023', '"max_decoding_length": 96')
    if kind == "hf":
        names["model"].generation_config.max_length = 98
    return names["translate"](lines, *pair, beam=1)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_library_translates_as_we_do(kind, model, lines, stock, tmp_path):
    folder = export(tmp_path / "out", kind, model).rename(tmp_path / "moved")
    translator = Translator(model)
    for pair in (EN_DE, EN_FR):
        wanted = translate_greedily(translator, lines, pair)
        assert len(set(wanted)) > 5
        assert translate(kind, folder, pair, lines, stock) == wanted


def test_we_translate_and_score_from_an_export_for_fairseq(model, prepared, tmp_path, capsys):
    reports = []
    for path in (model, export(tmp_path / "out", "fairseq", model)):
        capsys.readouterr()
        main(["evaluate", str(path), f"--data={prepared}", "--json", "--beam=1"])
        reports.append(capsys.readouterr().out)
    assert reports[0] == reports[1]


def test_int8_is_smaller_and_near(model, lines, tmp_path):
    sizes, scores = [], []
    for name, more in (("plain", []), ("int8", ["--int8"])):
        folder = export(tmp_path / name, "ctranslate2", model, *more)
        names = exports.with_python(folder)
        pieces = [
            ["__en__", *each, "</s>"] for each in names["subwords"].encode(lines, out_type=str)
        ]
        found = names["translator"].score_batch(pieces, [["__fr__", "▁f", "1"]] * len(lines))
        scores.append(torch.tensor([each.log_probs for each in found]))
        sizes.append((folder / "model.bin").stat().st_size)
        assert ("CT2_USE_MKL=1" in (folder / "README.md").read_text()) == bool(more)
    assert 0 < (scores[0] - scores[1]).abs().mean() < 0.05
    assert sizes[0] - sizes[1] > 2.5 * 20_000  # of 3 bytes less for each weight of a matrix
    with pytest.raises(SystemExit, match="--int8 is for --format ctranslate2"):
        export(tmp_path / "out", "hf", model, "--int8")


def test_a_refused_int8_export_names_the_kernels_that_overflow(model, tmp_path, monkeypatch):
    monkeypatch.setattr("fsdp_mt.interop.ctranslate2.ct2_writer._INT8_TOLERANCE", 0)
    with pytest.raises(SystemExit, match=r"(?s)failed its check.*CT2_USE_MKL=1"):
        export(tmp_path / "out", "ctranslate2", model, "--int8")
    assert not list(tmp_path.iterdir())


def both(**options):
    return {f"{side}_{name}": options[name] for side in ("encoder", "decoder") for name in options}


UNTIED = {"share_all_embeddings": False, "share_decoder_input_output_embed": False}
MBART = both(learned_pos=True) | {"layernorm_embedding": True, "activation_fn": "gelu"}
POST_NORM = both(normalize_before=False)
WIDER = {f"decoder_{name}_dim": 48 for name in ("embed", "input", "output")}
# What each variant changes, and why formats refuse it.
VARIANTS = {
    "mbart": ({"options": MBART, "tokens": {"lang_tok_replacing_bos_eos": True}}, {}),
    "mbart25": (
        {"options": MBART, "tokens": {"lang_tok_replacing_bos_eos": True, "keep_source_eos": True}},
        {"fairseq": "both </s> and a language token"},
    ),
    "untied, unscaled, and with the target's token in the source": (
        {
            "options": UNTIED | {"no_scale_embedding": True, "activation_fn": "gelu_accurate"},
            "tokens": {"encoder_langtok": "tgt", "decoder_langtok": False},
        },
        {},
    ),
    "stock, without language tokens": (
        {
            "options": {"_name": "transformer", "share_all_embeddings": False},
            "tokens": {"encoder_langtok": None, "decoder_langtok": False},
        },
        {},
    ),
    "stock post-norm": ({"options": POST_NORM | {"_name": "transformer"}}, {"hf": "post-norm"}),
    "two widths and vocabularies": (
        {"options": UNTIED | WIDER, "symbols": lambda symbols: symbols[:4] + symbols[:99:-1]},
        {"hf": "32 wide and its decoder 48.*vocabularies differ"},
    ),
    "no positions or last norm": (
        {"options": {"no_token_positional_embeddings": True, "no_decoder_final_norm": True}},
        {"hf": "no position embeddings.*--no-decoder-final-norm"},
    ),
    "a projection and an odd activation": (
        {"options": UNTIED | {"decoder_output_dim": 8, "activation_fn": "linear"}},
        {"hf": "--decoder-output-dim", "ctranslate2": "--decoder-output-dim.*like linear"},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_layout_is_kept_or_refused_with_the_reason(name, model, lines, stock, tmp_path):
    changes, refusals = VARIANTS[name]
    path = variant(model, tmp_path / "variant.pt", **changes)
    wanted = translate_greedily(Translator(path), lines[:3], EN_FR)
    assert len(set(wanted)) > 1
    for kind in FORMATS:
        if kind in refusals:
            with pytest.raises(SystemExit, match=f"(?s)can't be exported.*{refusals[kind]}"):
                export(tmp_path / kind, kind, path)
            assert not (tmp_path / kind).exists()
        else:
            folder = export(tmp_path / kind, kind, path)
            assert translate(kind, folder, EN_FR, lines[:3], stock) == wanted, kind


@pytest.mark.parametrize("arguments", [*FORMATS, "ctranslate2 --int8"])
def test_a_wrong_export_fails_its_check_and_leaves_nothing(arguments, model, tmp_path, monkeypatch):
    def describe_wrongly(*args):
        source = describe(*args)
        return dataclasses.replace(source, options=source.options | {"no_scale_embedding": True})

    monkeypatch.setattr("fairseq_plugins.conversion.exporting.describe", describe_wrongly)
    kind, *more = arguments.split()
    with pytest.raises(SystemExit, match="Nothing was written, as the export failed its check"):
        export(tmp_path / "out", kind, model, *more)
    assert list(tmp_path.iterdir()) == []


def test_a_missing_library_is_named_with_its_extra(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r"pip install transformers.*extra \[hf\]"):
        export(tmp_path / "out", "hf", model)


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
