"""OPUS-MT computes what it does in transformers: after import, and after each export."""

import functools
import json
import re
import shutil

import pytest
import torch
import transformers

from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.binary import DatasetReader, read_dictionary
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.subwords import Subwords
from tests.support import marian, published
from tests.support.checkpoints import read_checkpoint
from tests.support.commands import REPO
from tests.support.exports import with_python
from tests.support.imported import assert_near, decode, fsdp_mt, logits, refusal, translate_greedily
from tests.support.published import edit_json
from tests.support.runs import PLUGIN, SAVERS, parse_flags, train
from tests.support.translating import printed

pytestmark = pytest.mark.filterwarnings("ignore:.*sacremoses")

BIAS = "decoder.output_projection.bias"
LINES = [*published.SENTENCES, *published.sentences(5, seed=1)]


def pair_of(layout):
    return Pair("eng", "nld") if layout == "multilingual" else Pair("en", "de")


def marked(layout, line):
    return f">>nld<< {line}" if layout == "multilingual" else line


def load(folder):
    auto = (transformers.AutoTokenizer, transformers.AutoModelForSeq2SeqLM)
    return [each.from_pretrained(folder) for each in auto]


@pytest.fixture(scope="module")
def opus(tmp_path_factory):
    """The published folder of a layout, and its import."""

    @functools.cache
    def make(layout):
        folder = tmp_path_factory.mktemp(layout)
        fsdp_mt(f"import {marian.save(layout, folder / 'hf')} --out {folder}/model")
        return folder / "hf", folder / "model"

    return make


def greedy(folder, layout):
    """With the limit of `translate_greedily`, which counts the tokens before </s>."""
    tokenizer, model = load(folder)
    batch = tokenizer([marked(layout, line) for line in LINES], padding=True, return_tensors="pt")
    found = model.generate(**batch, num_beams=1, min_length=2, max_length=98)
    return tokenizer.batch_decode(found, skip_special_tokens=True)


@pytest.mark.parametrize("layout", marian.LAYOUTS)
@torch.no_grad()
def test_an_import_has_the_pieces_logits_and_output_of_transformers(layout, opus):
    original, imported = opus(layout)
    (tokenizer, model), ours = load(original), Translator(imported)
    symbols = ours.task(pair_of(layout)).source_dictionary.symbols
    symbols = [re.sub(r"__(\w+)__", r">>\1<<", symbol) for symbol in symbols]
    columns = [symbols.index(tokenizer.decoder[n]) for n in range(len(tokenizer.decoder))]
    for line in LINES:
        source, _ = decode(ours, pair_of(layout), line)
        batch = tokenizer(
            marked(layout, line), text_target=marian.german(line), return_tensors="pt"
        )
        ids = tokenizer.convert_tokens_to_ids([symbols[number] for number in source[0]])
        assert ids == batch["input_ids"][0].tolist()
        target = torch.tensor([[2, *(columns[number] for number in batch["labels"][0, :-1])]])
        found, expected = logits(ours, source, target), model(**batch).logits
        assert_near(found[..., columns], expected, "from Marian")
        assert_near(found.log_softmax(-1)[..., columns], expected.log_softmax(-1), "normalized")
    expected = greedy(original, layout)
    assert translate_greedily(ours, LINES, pair_of(layout)) == expected
    assert len(set(expected)) > 1


@pytest.mark.parametrize("layout", marian.LAYOUTS)
@torch.no_grad()
def test_the_export_for_transformers_is_the_original_again(layout, opus, tmp_path):
    original, imported = opus(layout)
    fsdp_mt(f"export {imported} --format hf --out {tmp_path}/hf")
    (tokenizer, model), (new_tokenizer, new_model) = load(original), load(tmp_path / "hf")
    assert type(new_model) is transformers.MarianMTModel
    for line in LINES:
        texts = {"text": marked(layout, line), "text_target": marian.german(line)}
        assert new_tokenizer(**texts) == tokenizer(**texts)
        batch = tokenizer(**texts, return_tensors="pt")
        assert_near(new_model(**batch).logits, model(**batch).logits, "to Marian")
    translate = with_python(tmp_path / "hf", "num_beams=beam", "num_beams=1, max_length=98")
    assert translate["translate"](LINES, *pair_of(layout)) == greedy(original, layout)

    fsdp_mt(f"import {tmp_path}/hf --out {tmp_path}/again")
    first, second = (
        read_checkpoint(x / "checkpoint_last.pt") for x in (imported, tmp_path / "again")
    )
    assert second["task_state"] == first["task_state"]
    torch.testing.assert_close(second["model"], first["model"], rtol=0, atol=0)


@pytest.mark.parametrize("layout", marian.LAYOUTS)
@torch.no_grad()
def test_the_export_for_ctranslate2_has_the_originals_output_and_scores(layout, opus, tmp_path):
    (original, imported), pair = opus(layout), pair_of(layout)
    fsdp_mt(f"export {imported} --format ctranslate2 --out {tmp_path}/ct2")
    readme = with_python(
        tmp_path / "ct2", '"max_decoding_length": 127', '"max_decoding_length": 96'
    )
    assert readme["translate"](LINES, *pair, beam=1) == greedy(original, layout)

    tokenizer, model = load(original)
    lines = published.sentences(5, seed=1)
    targets = list(map(marian.german, lines))
    expected = [
        -model(**tokenizer(marked(layout, line), text_target=text, return_tensors="pt")).loss.item()
        for line, text in zip(lines, targets, strict=True)
    ]
    translators = [Translator(path) for path in (imported, tmp_path / "ct2")]
    for each in translators:
        assert each.score(lines, targets, pair) == pytest.approx(expected, abs=1e-4)
    own, exported = (each.search(LINES, pair, 1, max_length=20) for each in translators)
    assert [found[0].text for found in exported] == [found[0].text for found in own]


def test_stock_fairseq_cant_express_it(opus, tmp_path):
    message = refusal(f"export {opus('bilingual')[1]} --format fairseq --out {tmp_path}/out")
    assert "--output-bias, --marian-positions, --starts-from-pad, --activation-fn swish" in message
    assert "different subword models" in message
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("text"), published.sentences(150, seed=2)
    greek = str.maketrans("abdefgilnorstu", "αβδεφγιλνορστυ")
    sides = {
        "en": lines,
        "de": map(marian.german, lines),
        "el": (x.translate(greek) for x in lines),
    }
    for code, side in sides.items():
        (folder / f"all.{code}").write_text("".join(f"{line}\n" for line in side), encoding="utf-8")
    return folder / "all"


def finetune(data, model, folder, *more):
    return (
        f"{data} {PLUGIN} --finetune-from-model {model} --save-dir {folder} --cpu --dropout 0 "
        "--optimizer cpu_adam --criterion fused_label_smoothed_cross_entropy --lr 0.003 "
        "--max-tokens 200 --num-workers 0 --no-epoch-checkpoints --log-format none --max-update 3 "
        f"--label-smoothing 0.1 {' '.join(more)}"
    )


def test_each_side_of_the_data_has_its_own_subwords(opus, text, ranks, tmp_path):
    (original, imported), data = opus("bilingual"), tmp_path / "data"
    fsdp_mt(f"prepare --pairs en-de --train {text} --model {imported} --out {data}")
    with pytest.raises(Exception, match="wasn't prepared for de-en"):
        ranks(1).run(train, finetune(data, imported, tmp_path / "run", "--lang-pairs de-en"))
    fsdp_mt(f"prepare --pairs en-de,de-en --train {text} --add --corpus more --out {data}")
    assert json.loads((data / "prepared.json").read_text())["has_target_model"]

    tokenizer, symbols = load(original)[0], read_dictionary(data / "dict.en.txt")
    for folder, pair in ((data, "en-de"), (data / "corpora/more", "de-en")):
        for code, role in zip(pair.split("-"), ("text", "text_target"), strict=True):
            lines = (folder / "raw" / f"valid.{pair}.{code}").read_text().splitlines()
            reader = DatasetReader.open(folder / f"valid.{pair}.{code}")
            ids = [tokenizer.encoder[symbols[x]] for x in reader.read(0, len(lines))[0]]
            assert ids == [x for row in tokenizer(**{role: lines})["input_ids"] for x in row]


def test_it_learns_a_language_and_a_tag_then_shrinks_and_exports(opus, text, ranks, tmp_path):
    (original, imported), data, run = opus("bilingual"), tmp_path / "data", tmp_path / "run"
    prepare = f"prepare --pairs en-de,en-el --train {text}"
    fsdp_mt(f"{prepare} --model {imported} --new-pieces 40 --out {data}")
    more = "--encoder-langtok tgt --loader stream --tagged-corpora main --subword-sampling 0.5"
    ranks(2).run(train, finetune(data, imported, run, SAVERS, more))
    assert (data / "spm.model").read_bytes() == (imported / "spm.model").read_bytes()
    assert read_checkpoint(run / "checkpoint_last.pt")["fsdp_mt"]["format_version"] == 4

    fsdp_mt(f"shrink {run} --data {data} --decoder-layers 1 --out {tmp_path}/small")
    for model in (run, tmp_path / "small"):
        expected = translate_greedily(Translator(model), LINES, Pair("en", "el"), "main")
        for kind, old, new in (
            ("hf", "num_beams=beam", "num_beams=1, max_length=98"),
            ("ctranslate2", '"max_decoding_length": 127', '"max_decoding_length": 96'),
        ):
            fsdp_mt(f"export {model} --format {kind} --out {model}-{kind}")
            translate = with_python(tmp_path / f"{model.name}-{kind}", old, new)["translate"]
            assert translate(LINES, "en", "el", 1, "main") == expected
    before, after = (
        json.loads((x / "vocab.json").read_text()) for x in (original, tmp_path / "run-hf")
    )
    assert after.items() > (before | {"<pad>": len(after) - 1}).items()


def test_one_new_symbol_gets_a_bias_and_a_token_in_the_decoder_is_refused(
    opus, text, ranks, tmp_path
):
    imported, data, run = opus("bilingual")[1], tmp_path / "data", tmp_path / "run"
    fsdp_mt(f"prepare --pairs en-de --train {text} --model {imported} --out {data}")
    ranks(1).run(train, finetune(data, imported, run, "--loader stream --tagged-corpora main"))
    old, new = (read_checkpoint(x / "checkpoint_last.pt")["model"][BIAS] for x in (imported, run))
    assert len(new) == len(old) + 1
    with pytest.raises(SystemExit, match="--decoder-langtok is True, but"):
        parse_flags(finetune(data, imported, tmp_path / "other", "--decoder-langtok"))


def test_a_target_piece_that_only_the_source_had_is_learnt_and_exported(
    opus, text, ranks, tmp_path
):
    imported, data, run = opus("separate")[1], tmp_path / "data", tmp_path / "run"
    files = f"en={text}.de,fr={text}.en"  # the new targets are the model's source language
    fsdp_mt(
        f"prepare --pairs en-fr --train {files} --model {imported} --new-pieces 40 --out {data}"
    )
    ranks(1).run(train, finetune(data, imported, run, "--lr 0 --max-update 1"))
    before, after = (read_checkpoint(x / "checkpoint_last.pt") for x in (imported, run))
    symbols = after["task_state"]["target_symbols"]
    row = symbols.index("\u2581street")
    assert before["model"][BIAS][row] < -30 < -5 < after["model"][BIAS][row]

    fsdp_mt(f"export {run} --format hf --out {tmp_path}/hf")
    tokenizer = load(tmp_path / "hf")[0]
    ids = tokenizer(text_target="street")["input_ids"]
    assert tokenizer.convert_ids_to_tokens(ids) == ["\u2581street", "</s>"]


def test_text_of_the_vocabulary_that_is_no_piece_is_written(opus):
    subwords = Subwords.load_both(opus("bilingual")[1] / "spm.model")
    pieces = ["\u2581", "東京", "__de__", "<unk>", "\u2581Neither", "<tag:main>", "madeupword0001"]
    assert subwords.decode(pieces) == "東京 Neither"


def test_a_checkpoint_of_format_4_resumes_and_translates(text, ranks, tmp_path):
    fixture, run = REPO / "tests/fixtures/format_4.pt", tmp_path / "run"
    found = printed(f"translate {fixture} --from en --to de --beam 1 --max-length 6", LINES[:2])
    assert found == ["So und playsoo", "b plays läuft und plays läuft"]
    fsdp_mt(f"prepare --pairs en-de --train {text} --model {fixture} --out {tmp_path}/data")
    run.mkdir()
    shutil.copy(fixture, run / "checkpoint_last.pt")
    (updates,) = ranks(1).run(train, finetune(tmp_path / "data", tmp_path / "gone", run))
    assert len(updates) == 1


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        (lambda folder: (folder / "target.spm").unlink(), "", "has no target.spm"),
        (lambda folder: (folder / "source.spm").write_text("?"), "", "source.spm"),
        (edit_json("vocab.json", more=9999), "", "gives 'more' the id 9999"),
        (edit_json("config.json", eos_token_id=5), "", "eos_token_id of"),
        (edit_json("config.json", decoder_start_token_id=5), "", "starts from id 5"),
        (edit_json("tokenizer_config.json", source_lang=None), "", "with --langs"),
        (lambda _: None, "--langs eng-fra", "no token for the target language fra"),
        (lambda _: None, "--spm x", "Drop --dict and --spm"),
    ],
)
def test_a_faulty_folder_gets_the_reason(edit, flags, message, opus, tmp_path):
    edit(shutil.copytree(opus("multilingual")[0], tmp_path / "source"))
    assert message in refusal(f"import {tmp_path}/source --out {tmp_path}/model {flags}")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("name", "flags", "pairs"),
    [
        ("fi+et", "", "fi-de et-de"),
        ("mul", "--langs fr-de,it-de", "fr-de it-de"),
        ("", "--langs a,b", "a-b"),
    ],
)
def test_the_directions_come_from_the_tokenizer_or_the_flag(name, flags, pairs, opus, tmp_path):
    source = shutil.copytree(opus("bilingual")[0], tmp_path / "source")
    edit_json("tokenizer_config.json", source_lang=name)(source)
    fsdp_mt(f"import {source} --out {tmp_path}/model {flags}")
    assert list(map(str, Translator(tmp_path / "model").pairs)) == pairs.split()
