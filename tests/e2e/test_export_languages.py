"""How a language is named to the tokenizer of an export for transformers."""

import functools

import pytest
import torch
import transformers

from fairseq_plugins.checkpoints.reading import open_model
from fairseq_plugins.finetuning.growth import grown
from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.interop.hf.hf_vocabulary import HfVocabulary
from fsdp_mt.serialization.stored_tensors import read_all
from tests.support import exports, published
from tests.support.checkpoints import read_checkpoint
from tests.support.imported import assert_near, decode, fsdp_mt, logits, model_of, refusal
from tests.support.published import FAMILIES, SENTENCES
from tests.support.runs import OURS, PLUGIN, flags, train

LINES = ["e3 e14 e15", "f9  f2 \U0001f99c"]


@pytest.fixture(scope="module")
def trained(prepared, ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    ranks(1).run(train, flags(prepared, folder, PLUGIN, OURS, "--max-update 1"))
    return folder / "checkpoint_last.pt"


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        source = published.save_for_transformers(family, folder / "hf")
        fsdp_mt(f"import {source} --out {folder}/model")
        return folder / "model" / "checkpoint_last.pt"

    return make


def with_tokens(model, path, encoder, has_decoder_token):
    state = read_checkpoint(model)
    state["task_state"]["language_settings"] |= {
        "encoder_langtok": encoder,
        "decoder_langtok": has_decoder_token,
        "langtoks": {"main": (encoder, "tgt" if has_decoder_token else None)},
    }
    torch.save(state, path)
    return path


def with_language(model, path, code, target):
    """As finetuning leaves it, with `code` as the source of its first direction."""
    checkpoint = open_model(model)
    own = checkpoint.task_state
    settings = own["language_settings"]
    token = f"[{code}]" if settings["lang_tok_style"] == "mbart" else f"__{code}__"
    larger = own | {
        "directions": [f"{code}-{target}"],
        "language_settings": settings | {"langs": [*settings["langs"], code]},
        **{side: [*own[side], token] for side in ("source_symbols", "target_symbols")},
    }
    state = grown(checkpoint, larger).state
    torch.save(
        read_checkpoint(model) | {"task_state": larger} | {"model": read_all(state["model"])}, path
    )
    return path


def export(model, out, caplog, flag=""):
    """The warnings, and the names that the README defines."""
    caplog.clear()
    fsdp_mt(f"export {model} --format hf --out {out} {flag}")
    names = exports.with_python(out)
    return caplog.text, names


def ids_of(model, pair, lines):
    translator = Translator(model)
    return [decode(translator, pair, line)[0][0].tolist() for line in lines]


@pytest.mark.parametrize(("encoder", "side"), [("src", "source"), ("tgt", "target")])
def test_a_tokenizer_without_src_lang_is_announced_with_a_call_that_works(
    encoder, side, trained, tmp_path, caplog
):
    model = with_tokens(trained, tmp_path / "model.pt", encoder, True)
    warning, names = export(model, tmp_path / "hf", caplog)
    assert "src_lang and tgt_lang do nothing" in warning
    assert f"the {side} language's token" in warning
    assert ("--with-src-lang" in warning) == (encoder == "src")
    call = warning.partition("as a text: ")[2].splitlines()[0]
    assert eval(call, names | {"lines": LINES}).input_ids == ids_of(model, ("en", "de"), LINES)


def test_sources_without_a_token_need_no_warning(trained, tmp_path, caplog):
    model = with_tokens(trained, tmp_path / "model.pt", None, True)
    assert "src_lang" not in export(model, tmp_path / "plain", caplog)[0]
    assert "changes nothing" in export(model, tmp_path / "hf", caplog, "--with-src-lang")[0]
    command = f"export {model} --format fairseq --with-src-lang --out {tmp_path}/other"
    assert "--with-src-lang is for --format hf" in refusal(command)


@pytest.mark.parametrize("has_decoder_token", [True, False])
def test_a_model_from_prepare_gets_src_lang_on_request(
    has_decoder_token, trained, tmp_path, caplog
):
    model = with_tokens(trained, tmp_path / "model.pt", "src", has_decoder_token)
    weights = published.randomize(model_of(Translator(model))).state_dict()
    torch.save(read_checkpoint(model) | {"model": weights}, model)
    warning, names = export(model, tmp_path / "hf", caplog, "--with-src-lang")
    assert "src_lang" not in warning

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf", src_lang="fr")
    texts = [ids[1:] for ids in ids_of(model, ("fr", "de"), LINES)]
    assert tokenizer(LINES).input_ids == [[tokenizer.get_lang_id("fr"), *ids] for ids in texts]
    assert tokenizer.decode(tokenizer(LINES[0]).input_ids, skip_special_tokens=True) == LINES[0]

    fsdp_mt(f"import {tmp_path}/hf --out {tmp_path}/back")
    before, after = Translator(model), Translator(tmp_path / "back")
    assert (after.pairs, after.languages) == (before.pairs, before.languages)
    for pair in (("fr", "de"), ("en", "de")):
        names["tokenizer"].src_lang = pair[0]
        source = names["tokenizer"](LINES[0], return_tensors="pt").input_ids
        assert decode(after, pair, LINES[0])[0].tolist() == source.tolist()
        target = torch.tensor([[2, 270, 271]])
        wanted = logits(before, decode(before, pair, LINES[0])[0], target)[..., :-3]
        theirs = names["model"](input_ids=source, decoder_input_ids=target).logits
        assert_near(theirs[..., : wanted.size(2)].detach(), wanted, "with src_lang")
    suppressed = names["model"].generation_config.suppress_tokens
    assert tokenizer.get_lang_id("es") in suppressed
    assert tokenizer.get_lang_id("de") not in suppressed
    settings = [
        read_checkpoint(each)["task_state"]["language_settings"]
        for each in (model, tmp_path / "back" / "checkpoint_last.pt")
    ]
    assert settings[0] == settings[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_published_vocabulary_from_fairseq_gets_its_class_on_request(
    family, imported, tmp_path, caplog
):
    state, pair = read_checkpoint(imported(family)), FAMILIES[family]
    name, state["task_state"]["hf_tokenizer"] = state["task_state"]["hf_tokenizer"], None
    state["task_state"]["directions"] = ["-".join(pair)]
    torch.save(state, tmp_path / "model.pt")
    warning, _ = export(tmp_path / "model.pt", tmp_path / "hf", caplog, "--with-src-lang")
    assert "src_lang" not in warning
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf", src_lang=pair[1])
    assert type(tokenizer).__name__ == name
    original = type(tokenizer).from_pretrained(imported(family).parents[1] / "hf", src_lang=pair[1])
    assert tokenizer(SENTENCES).input_ids == original(SENTENCES).input_ids
    assert tokenizer.decode(tokenizer("dog").input_ids, skip_special_tokens=True) == "dog"
    fsdp_mt(f"import {tmp_path}/hf --out {tmp_path}/back")
    back = read_checkpoint(tmp_path / "back" / "checkpoint_last.pt")["task_state"]
    for key in ("source_symbols", "directions"):
        assert back[key] == state["task_state"][key]


@pytest.mark.parametrize(
    ("family", "code", "warned"),
    [
        ("nllb", "ree", None),  # a part of "street", but no piece
        ("nllb", "er", 'Use: tokenizer.src_lang = "__er__"'),
        ("mbart50", "bg_BG", 'Set it afterwards: tokenizer.src_lang = "bg_BG"'),
        ("m2m", "gsw", "None of transformers' tokenizers"),
    ],
)
def test_a_new_language_is_named_as_the_export_says(
    family, code, warned, imported, tmp_path, caplog
):
    pair, lines = Pair(code, FAMILIES[family][1]), ["der zebra street", "The dog runs"]
    model = with_language(imported(family), tmp_path / "model.pt", *pair)
    warning, names = export(model, tmp_path / "hf", caplog, "--with-src-lang")
    assert warned in warning if warned else "src_lang" not in warning

    def generate(input_ids, attention_mask, **options):
        rows = zip(input_ids, attention_mask.bool(), strict=True)
        seen.extend(row[mask].tolist() for row, mask in rows)
        return input_ids

    seen, names["model"].generate = [], generate
    names["translate"](lines, *pair)
    assert seen == ids_of(model, pair, lines)
    fsdp_mt(f"import {tmp_path}/hf --out {tmp_path}/back")
    assert ids_of(tmp_path / "back", pair, lines) == seen


def test_the_check_covers_a_language_that_no_direction_has(imported, tmp_path, monkeypatch):
    def write_without_malay(self, folder):
        write(self, folder)
        for path in folder.glob("tokenizer*.json"):
            path.write_text(path.read_text().replace("zsm_Latn", "zsm_Arab"))

    write = HfVocabulary.write
    monkeypatch.setattr(HfVocabulary, "write", write_without_malay)
    error = refusal(f"export {imported('nllb')} --format hf --out {tmp_path}/hf")
    assert "an empty text in zsm_Latn gets the ids" in error
