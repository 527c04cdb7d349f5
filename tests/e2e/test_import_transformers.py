"""`fsdp-mt import` of a folder of transformers, against transformers."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from fairseq import tasks
from safetensors.torch import load_file, save_file

from fairseq_plugins.launch.preflight import check_run
from fairseq_plugins.translator import Translator
from tests.support import published
from tests.support.checkpoints import read_checkpoint
from tests.support.commands import run
from tests.support.imported import LONGEST, assert_near, decode, fsdp_mt, logits, refusal
from tests.support.published import FAMILIES, SENTENCES, edit_json
from tests.support.runs import PLUGIN, parse


@pytest.fixture(scope="module")
def hf(tmp_path_factory):
    root = tmp_path_factory.mktemp("hf")
    return functools.cache(lambda family: published.save_for_transformers(family, root / family))


@pytest.mark.parametrize(
    ("family", "has_sentencepiece"),
    [*((family, True) for family in FAMILIES), ("nllb", False), ("mbart50", False)],
)
@torch.no_grad()
def test_a_model_of_transformers_keeps_its_ids_logits_and_output(
    family, has_sentencepiece, hf, tmp_path
):
    folder, pair = hf(family), FAMILIES[family]
    if not has_sentencepiece:
        folder = published.without_sentencepiece(folder, tmp_path / "saved")
    fsdp_mt(f"import {folder} --out {tmp_path}/model")
    ours = Translator(tmp_path / "model")
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, src_lang=pair[0])
    tokenizer.tgt_lang = pair[1]
    stored = read_checkpoint(tmp_path / "model" / "checkpoint_last.pt")
    assert stored["fsdp_mt"]["format_version"] == (3 if family == "mbart25" else 2)
    assert len(ours.languages) == {"m2m": 100, "nllb": 202, "mbart25": 25, "mbart50": 52}[family]

    outputs = set()
    for text in SENTENCES:
        source, found = decode(ours, pair, text)
        assert source.tolist() == tokenizer([text])["input_ids"]
        labels = tokenizer(text_target="")["input_ids"]
        start = labels[-1:] if family == "mbart25" else [tokenizer.eos_token_id, labels[0]]
        expected = theirs.generate(
            source,
            decoder_input_ids=torch.tensor([start]),
            decoder_start_token_id=start[0],
            max_length=LONGEST + 1,
            forced_eos_token_id=None,
            suppress_tokens=[tokenizer.pad_token_id],
        )
        hidden = {*start, tokenizer.eos_token_id}
        assert found == [token for token in expected[0].tolist() if token not in hidden]
        wanted = theirs(input_ids=source, decoder_input_ids=expected).logits
        assert_near(logits(ours, source, expected), wanted, "imported")
        outputs.add(tuple(found))
    assert len(outputs) > 1


@pytest.mark.parametrize("family", FAMILIES)
def test_prepared_data_trains_on_the_ids_of_the_sources_tokenizer(family, hf, tmp_path):
    pair, data, model = FAMILIES[family], tmp_path / "data", tmp_path / "model"
    sides = (SENTENCES, SENTENCES[::-1])
    for code, lines in zip(("en", "de"), sides, strict=True):
        (tmp_path / f"text.{code}").write_text("\n".join(lines), encoding="utf-8")
    fsdp_mt(f"import {hf(family)} --out {model}")
    text = f"--train {tmp_path}/text --valid {tmp_path}/text"
    fsdp_mt(f"prepare --pairs {'-'.join(pair)} {text} --model {model} --out {data}")

    command = f"{data} {PLUGIN} --finetune-from-model {model} --optimizer adam --max-tokens 99"
    cfg = parse(command)
    check_run(cfg)
    task = tasks.setup_task(cfg.task)
    task.load_dataset("valid")
    dataset = task.dataset("valid")
    tokenizer = transformers.AutoTokenizer.from_pretrained(hf(family), src_lang=pair[0])
    tokenizer.tgt_lang = pair[1]
    for index, (source, target) in enumerate(zip(*sides, strict=True)):
        inputs = dataset.collater([dataset[index]])["net_input"]
        expected = tokenizer([source], text_target=[target], return_tensors="pt")
        assert torch.equal(inputs["src_tokens"], expected["input_ids"])
        shifted = expected["labels"].roll(1)
        # mBART-25 also learns to repeat its token after EOS, where translation has ended.
        wanted = shifted[:, :-1] if family == "mbart25" else shifted
        assert torch.equal(inputs["prev_output_tokens"], wanted)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_import_then_export_gives_the_model_and_its_tokenizer_back(family, hf, tmp_path):
    fsdp_mt(f"import {hf(family)} --out {tmp_path}/model")
    fsdp_mt(f"export {tmp_path}/model --format hf --out {tmp_path}/back")
    languages, results = dict(zip(("src_lang", "tgt_lang"), FAMILIES[family], strict=True)), []
    for folder in (hf(family), tmp_path / "back"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **languages)
        batch = tokenizer(SENTENCES, text_target=SENTENCES[::-1], padding=True, return_tensors="pt")
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        results.append((batch["input_ids"].tolist(), batch["labels"].tolist(), model(**batch)))
    assert results[0][:2] == results[1][:2]
    assert_near(results[1][2].logits, results[0][2].logits, "there and back")


def test_a_name_on_the_hub_is_looked_up_by_transformers(hf, tmp_path):
    repository, commit = tmp_path / "hub" / "models--someone--tiny", "0" * 40
    shutil.copytree(hf("nllb"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    printed = run("fsdp-mt import someone/tiny --out model", cwd=tmp_path, env=env).stdout
    assert "20 of 20 sentences" in printed
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(hf("nllb"))
    assert f"{original.num_parameters():,} parameters" in printed
    spm = (tmp_path / "model" / "spm.model").read_bytes()
    assert spm == (hf("nllb") / "sentencepiece.bpe.model").read_bytes()


def edit_weights(change):
    def edit(folder):
        weights = load_file(folder / "model.safetensors")
        change(weights)
        save_file({name: each.clone() for name, each in weights.items()}, folder / "new")
        (folder / "new").replace(folder / "model.safetensors")

    return edit


def overwrite(name, text):
    return lambda folder: (folder / name).write_text(text)


def remove_file(name):
    return lambda folder: (folder / name).unlink()


def byte_order_mark(folder):
    path = folder / "tokenizer_config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())


def no_tokenizer(folder):
    for path in [*folder.glob("tokenizer*"), *folder.glob("*.model")]:
        path.unlink()


def empty_tokenizer(folder):
    """What transformers loads from such a folder, and a training script then saves."""
    no_tokenizer(folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


def another_subword_model(folder):
    published.train_subwords(folder / "sentencepiece.bpe.model", "char")


@pytest.mark.parametrize(
    ("family", "edit", "message"),
    [
        ("nllb", edit_json("config.json", model_type="bart"), "type is bart"),
        ("nllb", edit_json("tokenizer_config.json", legacy_behaviour=True), "legacy_behaviour"),
        ("nllb", another_subword_model, "failed its check"),
        ("m2m", overwrite("vocab.json", "{"), "vocab.json is not valid JSON"),
        ("m2m", byte_order_mark, "tokenizer_config.json is not valid JSON: Unexpected UTF-8 BOM"),
        ("m2m", remove_file("vocab.json"), "has no vocab.json"),
        ("m2m", remove_file("sentencepiece.bpe.model"), "has no sentencepiece.bpe.model"),
        ("nllb", remove_file("tokenizer_config.json"), "has no tokenizer_config.json"),
        ("m2m", edit_json("vocab.json", a=7.0), "gives 'a' the id 7.0, which is not"),
        ("m2m", edit_json("config.json", dropout=float("nan")), "dropout is nan"),
        ("m2m", overwrite("model.safetensors", "version https://git-lfs"), "tensors is only a"),
        ("nllb", overwrite("sentencepiece.bpe.model", ""), "model. Fetch it again"),
        ("mbart50", no_tokenizer, "has no tokenizer"),
        ("mbart50", empty_tokenizer, "has no token for 95 of the model's 126 rows"),
        ("m2m", edit_weights(lambda w: w.pop("model.decoder.layer_norm.bias")), "lacks 1 weights"),
        ("mbart50", edit_weights(lambda w: w["final_logits_bias"].fill_(1)), "is not zero"),
    ],
)
def test_a_folder_that_would_compute_something_else_is_refused(family, edit, message, hf, tmp_path):
    edit(shutil.copytree(hf(family), tmp_path / "source"))
    assert message in refusal(f"import {tmp_path}/source --out {tmp_path}/model")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    "edit",
    [
        edit_json("tokenizer_config.json", model_max_length="1024"),
        edit_json("generation_config.json", pad_token_id="1"),
    ],
)
def test_settings_that_an_import_doesnt_use_cant_stop_it(edit, hf, tmp_path, capsys):
    edit(shutil.copytree(hf("m2m"), tmp_path / "source"))
    fsdp_mt(f"import {tmp_path}/source --out {tmp_path}/model")
    assert "20 of 20 sentences" in capsys.readouterr().out


NLLB_CODES = transformers.models.nllb.tokenization_nllb.FAIRSEQ_LANGUAGE_CODES


@pytest.mark.parametrize(
    ("name", "saved_by", "is_mask_first"),
    [
        ("special_tokens_map", "5.6.2", True),
        ("special_tokens_map", "4.21.0.dev0", False),
        ("tokenizer_config", "4.21.0.dev0", False),
        ("added_tokens", "5.6.2", False),
    ],
)
def test_nllb_without_tokenizer_json_takes_its_codes_from_another_file(
    name, saved_by, is_mask_first, hf, tmp_path
):
    source = shutil.copytree(hf("nllb"), tmp_path / "source")
    start = transformers.AutoTokenizer.from_pretrained(source).vocab_size
    wanted = ["<mask>", *NLLB_CODES] if is_mask_first else [*NLLB_CODES, "<mask>"]
    (source / "tokenizer.json").unlink()
    edit_json("config.json", transformers_version=saved_by)(source)
    settings = {"tokenizer_class": "NllbTokenizer", "additional_special_tokens": None}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    command = f"import {source} --out {tmp_path}/model"
    assert "has no tokenizer.json, and no other file" in refusal(command)

    content = {
        "special_tokens_map": {"additional_special_tokens": NLLB_CODES},
        "tokenizer_config": settings | {"additional_special_tokens": NLLB_CODES},
        "added_tokens": {token: number for number, token in enumerate(wanted, start)},
    }
    (source / f"{name}.json").write_text(json.dumps(content[name]))
    fsdp_mt(command)
    stored = read_checkpoint(tmp_path / "model" / "checkpoint_last.pt")["task_state"]
    assert [symbol.strip("_") for symbol in stored["source_symbols"][start:-2]] == wanted


def test_a_missing_source_and_a_full_folder_are_refused(hf, tmp_path):
    assert "There is no" in refusal(f"import {tmp_path}/nothing --out {tmp_path}/model")
    assert "exists already" in refusal(f"import {hf('m2m')} --out {hf('m2m')}")
    assert "Drop --langs" in refusal(f"import {hf('m2m')} --langs en,de --out {tmp_path}/model")
