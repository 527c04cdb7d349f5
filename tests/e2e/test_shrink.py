"""A shrunk model splits its data as before, computes the same, and is a MODEL like any other."""

import functools
import json
import re

import pytest
import torch
import transformers

from fairseq_plugins.conversion.shrinking import evenly_spaced
from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.subwords import Subwords
from tests.support import marian, published
from tests.support.checkpoints import read_checkpoint
from tests.support.commands import REPO
from tests.support.decoding import PREFIXED, untrained
from tests.support.imported import decode, fsdp_mt, logits, model_of, refusal
from tests.support.runs import PLUGIN, SAVERS, train
from tests.support.translating import printed

pytestmark = pytest.mark.filterwarnings("ignore:.*sacremoses")

WORDS = ["garden", "street", "Männer", "spielen", "the", "zebra", "jumps"]
LINES = [f"{a} {b} {c}" for a in WORDS for b in WORDS for c in WORDS[:3]]
CODES = published.FAMILIES | {"separate": ("en", "de"), "multilingual": ("eng", "deu")}


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    """A folder with `model`, its `data` in two languages, and `small`."""

    @functools.cache
    def make(family):
        folder, pair = tmp_path_factory.mktemp(family), Pair(*CODES[family])
        save = marian.save if family in marian.LAYOUTS else published.save_for_transformers
        fsdp_mt(f"import {save(family, folder / 'hf')} --out {folder}/model")
        for code, lines in zip(pair, (LINES, LINES[::-1]), strict=True):
            (folder / f"all.{code}").write_text("\n".join(lines), encoding="utf-8")
        prepare = f"prepare --pairs {pair} --train {folder}/all --keep in_valid_or_test"
        fsdp_mt(f"{prepare} --model {folder}/model --out {folder}/data")
        fsdp_mt(f"shrink {folder}/model --data {folder}/data --out {folder}/small")
        fsdp_mt(f"{prepare} --model {folder}/small --out {folder}/small-data")
        return folder, pair

    return make


@pytest.mark.parametrize("family", CODES)
def test_the_data_keeps_its_pieces_and_the_rows_their_logits(family, shrunk):
    folder, pair = shrunk(family)
    large, small = (Translator(folder / name) for name in ("model", "small"))
    old, new = (each.task(pair) for each in (large, small))
    for side in ("subwords", "subwords.target"):
        first, second = (functools.reduce(getattr, side.split("."), x) for x in (old, new))
        assert second.encode(LINES) == first.encode(LINES)
    rows = [old.target_dictionary.indices[symbol] for symbol in new.target_dictionary.symbols]
    assert len(rows) < 0.85 * len(old.target_dictionary)
    assert sorted(small.languages) == sorted(pair)
    for line in LINES[::30]:
        (source, _), (own, _) = (decode(each, pair, line) for each in (large, small))
        assert [rows[number] for number in own[0]] == source[0].tolist()
        expected = logits(large, source, source)[..., rows]
        torch.testing.assert_close(logits(small, own, own), expected, atol=1e-5, rtol=0)

    def is_spelt(task, line):
        return all(piece in task.source_dictionary for piece in task.subwords.encode_line(line))

    other = [line for line in published.sentences(200) if is_spelt(old, line)]
    assert len(other) > 100
    assert all(is_spelt(new, line) for line in other)


@pytest.mark.parametrize("family", CODES)
def test_it_passes_the_check_of_every_export(family, shrunk, tmp_path, capsys):
    folder, _ = shrunk(family)
    is_stock = family not in ("mbart25", *marian.LAYOUTS)
    for kind in ("hf", "ctranslate2", *["fairseq"] * is_stock):
        fsdp_mt(f"export {folder}/small --format {kind} --out {tmp_path}/{kind}")
        assert "Checked on" in capsys.readouterr().out


def finetuning(model, save_dir, updates):
    return (
        f"{PLUGIN} --finetune-from-model {model} --save-dir {save_dir} --cpu {SAVERS} "
        "--optimizer cpu_adam --criterion fused_label_smoothed_cross_entropy --lr 0.01 "
        f"--max-tokens 400 --num-workers 0 --log-format none --max-update {updates}"
    )


def test_it_is_finetuned_on_data_that_is_prepared_again(shrunk, ranks, tmp_path):
    folder, _ = shrunk("nllb")
    command = finetuning(folder / "small", tmp_path, 8)
    with pytest.raises(Exception, match="Make the data with `fsdp-mt prepare --model MODEL`"):
        ranks(1).run(train, f"{folder}/data {command}")
    (updates,) = ranks(1).run(train, f"{folder}/small-data {command}")
    assert updates[-1]["loss"] < updates[0]["loss"]


@pytest.mark.parametrize("arch", ["fsdp_transformer", "transformer"])
def test_a_student_has_evenly_spaced_layers(arch, prepared, tmp_path, capsys):
    options = f"{PREFIXED} --arch {arch} --encoder-layers 6 --decoder-layers 4"
    path = untrained(prepared, tmp_path, options)
    fsdp_mt(f"shrink {path} --encoder-layers 3 --decoder-layers 2 --out {tmp_path}/small")
    teacher, student = map(read_checkpoint, (path, tmp_path / "small/checkpoint_last.pt"))
    taken = {"encoder": [0, 2, 5], "decoder": [0, 3]}
    for name, tensor in student["model"].items():
        name = re.sub(
            r"(\w+)\.layers\.(\d)", lambda m: f"{m[1]}.layers.{taken[m[1]][int(m[2])]}", name
        )
        assert torch.equal(tensor, teacher["model"][name]), name
    for key in ("source_symbols", "subword_model", "directions"):
        assert student["task_state"][key] == teacher["task_state"][key]

    model = model_of(Translator(tmp_path / "small"))
    assert (len(model.encoder.layers), len(model.decoder.layers)) == (3, 2)
    count = sum(each.numel() for each in model.parameters())
    assert re.search(rf"parameters +[\d,]+ +{count:,} +\d+\.\d%", capsys.readouterr().out)


def test_the_spacing_takes_no_layer_twice():
    for total in range(1, 30):
        for count in range(2, total + 1):
            kept = evenly_spaced(total, count)
            assert (kept[0], kept[-1], len(set(kept))) == (0, total - 1, count)
    assert evenly_spaced(12, 1) == [0]


def test_finetuning_is_planned_from_the_model_alone(shrunk):
    folder, _ = shrunk("nllb")
    counts = []
    for path in (folder / "model", folder / "small"):
        command = f"plan finetune checkpoint.finetune_from_model={path} --device-memory 8 --json"
        planned = json.loads("".join(printed(command)))["parameters"]
        counts.append(planned - sum(x.numel() for x in model_of(Translator(path)).parameters()))
    assert counts == [0, 0]


def test_a_sharded_checkpoint_shrinks(tmp_path):
    path = REPO / "tests/fixtures/format_2_sharded.pt"
    fsdp_mt(f"shrink {path} --encoder-layers 1 --out {tmp_path}/small")
    large, small = Translator(path), Translator(tmp_path / "small")
    assert small.translate(["e1 e2"], "en-de") == large.translate(["e1 e2"], "en-de")


def test_data_with_a_new_language_keeps_what_spells_it(prepared, corpus, tmp_path):
    """The model has bytes, and the other corpus and the test set have pieces of their own."""
    path, data = untrained(prepared, tmp_path), tmp_path / "data"
    english = (corpus / "train.en-de.en").read_text()
    (tmp_path / "new.en").write_text(english)
    (tmp_path / "new.bg").write_text(english.replace("e", "жы"), encoding="utf-8")
    fsdp_mt(
        f"prepare --pairs en-bg --train {tmp_path}/new --model {path} --new-pieces 9 --out {data}"
    )
    fsdp_mt(f"prepare --pairs en-fr --train {corpus}/train.en-fr --add --corpus fr --out {data}")
    fsdp_mt(f"shrink {path} --data {data} --out {tmp_path}/small")
    assert Translator(tmp_path / "small").languages == ["en", "fr"]
    old, new = (Subwords.load(folder / "spm.model") for folder in (prepared, tmp_path / "small"))
    lines = ["e1 e2", "f3 f4", *json.loads((data / "report.json").read_text())["added"]["pieces"]]
    assert new.encode(lines) == old.encode(lines)
    assert new.decode(new.encode_line("d12 東京")) == "d12 東京"


@pytest.mark.parametrize("family", ["nllb", "m2m", "mbart50"])
def test_a_small_model_learns_new_pieces_and_is_exported(family, shrunk, ranks, tmp_path):
    folder, (english, _) = shrunk(family)
    lines, cherokee = published.sentences(100), {ord("a") + n: 0x13A0 + n for n in range(26)}
    (tmp_path / f"all.{english}").write_text("\n".join(lines), encoding="utf-8")
    (tmp_path / "all.chr").write_text("\n".join(lines).translate(cherokee), encoding="utf-8")
    text = f"--pairs chr-{english} --train {tmp_path}/all"
    fsdp_mt(f"prepare {text} --model {folder}/small --new-pieces 80 --out {tmp_path}/data")
    ranks(1).run(train, f"{tmp_path}/data {finetuning(folder / 'small', tmp_path / 'run', 1)}")
    fsdp_mt(f"export {tmp_path}/run --format hf --out {tmp_path}/hf")
    subwords = Subwords.load(tmp_path / "data/spm.model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    for word in ("garden", "street", "zebra"):
        pieces = subwords.encode_line(word.translate(cherokee))
        assert tokenizer.tokenize(word.translate(cherokee)) == pieces
        assert len(pieces) < len(word)


def test_bad_requests_get_the_reason_and_write_nothing(shrunk, data, prepared, tmp_path):
    folder, _ = shrunk("nllb")
    words = REPO / "tests/fixtures/format_2.pt"
    for arguments, message in (
        (f"{folder}/model", "Say what to keep"),
        (f"{folder}/model --decoder-layers 3", "decoder has only 2"),
        (f"{folder}/model --data {prepared}", "is not the model's dictionary"),
        (f"{folder}/model --data {tmp_path}/none", "has no binarized text"),
        (f"{words} --data {data}", "has no subword model"),
        (f"{folder}/hf --decoder-layers 1", "Run `fsdp-mt import`"),
    ):
        assert message in refusal(f"shrink {arguments} --out {tmp_path}/out")
        assert not list(tmp_path.iterdir())
    assert "exists already" in refusal(f"shrink {words} --encoder-layers 1 --out {folder}")
