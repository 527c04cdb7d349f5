"""`fsdp-mt import`, against transformers and stock fairseq."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from fairseq import checkpoint_utils, tasks
from safetensors.torch import load_file, save_file

from fairseq_plugins.checkpoints.reading import find_checkpoint, read_checkpoint
from fairseq_plugins.config.checks import check_run
from fairseq_plugins.inference.decoding import DecodingJob
from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import OptionError
from fsdp_mt.interop.trained_model import SPECIALS
from fsdp_mt_cli.main import main
from tests import exports, published
from tests.commands import run
from tests.published import FAMILIES, SENTENCES
from tests.runs import OURS, PLUGIN, SMALL, flags, parse, parse_flags, train

LONGEST = 12


def fsdp_mt(command):
    main(command.split())


def refusal(command):
    with pytest.raises(SystemExit) as caught:
        fsdp_mt(command)
    return str(caught.value)


@torch.no_grad()
def decode(translator, pair, text):
    """The source's ids and the greedy output, as `translate` makes them."""
    search = {"beam": 1, "max_len_b": LONGEST}
    job = DecodingJob(translator.task(Pair(*pair)), [text], translator._model, search)
    source = job._dataset.collater([job._dataset[0]])["net_input"]["src_tokens"]
    (found,) = job.decode(next(job.batches()), translator._model, torch.device("cpu")).values()
    return source, found


@torch.no_grad()
def logits(translator, source, target):
    return translator._model(source, None, target)[0]


def assert_near(actual, expected, what):
    print(f"{what}: {(actual - expected).abs().max():.1e}")
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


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


@pytest.mark.parametrize("kind", ["hf", "fairseq"])
@pytest.mark.parametrize(
    ("corpus_fixture", "options"),
    [
        ("prepared", ""),
        ("data", "--encoder-langtok tgt --lang-tok-style mbart --lang-tok-replacing-bos-eos"),
    ],
)
def test_export_then_import_gives_the_model_back(
    kind, corpus_fixture, options, request, trained, tmp_path
):
    model = trained(request.getfixturevalue(corpus_fixture), options)
    fsdp_mt(f"export {model} --format {kind} --out {tmp_path}/exported")
    fsdp_mt(f"import {tmp_path}/exported --out {tmp_path}/back")
    before, after = (read_checkpoint(find_checkpoint(each)) for each in (model, tmp_path / "back"))
    assert after["task_state"] == before["task_state"]
    first, second = Translator(model), Translator(tmp_path / "back")
    source, found = decode(first, ("en", "fr"), "e3 e14 e15")
    assert decode(second, ("en", "fr"), "e3 e14 e15")[1] == found
    target = torch.tensor([[2, *found]])
    assert_near(logits(second, source, target), logits(first, source, target), "there and back")


@pytest.fixture(scope="module")
def trained(ranks, tmp_path_factory):
    @functools.cache
    def make(data, options):
        folder = tmp_path_factory.mktemp("trained")
        ranks(1).run(train, flags(data, folder, PLUGIN, OURS, options))
        return folder

    return make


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


def edit_json(name, **changes):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return edit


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
        ("nllb", edit_json("config.json", model_type="marian"), "type is marian"),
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


PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
MULTILINGUAL = (
    f"--task translation_multi_simple_epoch --encoder-langtok src --decoder-langtok {PRE_NORM}"
)
# The flags of each run, and a direction to try.
STOCK = {
    "m2m": (
        f"{MULTILINGUAL} --arch transformer_wmt_en_de_big --share-all-embeddings "
        "--lang-pairs en-de,fr-en --fixed-dictionary {folder}/model_dict.128k.txt",
        ("en", "de"),
    ),
    "nllb": (
        f"{MULTILINGUAL} --arch transformer --share-all-embeddings --langs fra_Latn,eng_Latn "
        "--lang-pairs eng_Latn-fra_Latn --fixed-dictionary {folder}/dictionary.txt",
        ("eng_Latn", "fra_Latn"),
    ),
    "mbart50": (
        f"{MULTILINGUAL} --arch mbart_large --lang-tok-style mbart --lang-pairs en_XX-de_DE "
        "--lang-dict {folder}/ML50_langs.txt --max-source-positions 40 --max-target-positions 50",
        ("en_XX", "de_DE"),
    ),
    "mbart25": (
        f"--task translation_from_pretrained_bart --arch mbart_large {PRE_NORM} -s en_XX -t de_DE "
        "--langs fr_XX,en_XX,de_DE",
        ("en_XX", "de_DE"),
    ),
    "bilingual": ("--task translation --arch transformer_iwslt_de_en -s en -t de", ("en", "de")),
}
M2M_TAIL = [
    "__de__",
    "__en__",
    "__fr__",
    "madeupwordforbt",
    *(f"madeupword000{n}" for n in range(7)),
]


def write_dictionary(path, symbols):
    path.write_text("".join(f"{symbol} 1\n" for symbol in symbols), encoding="utf-8")


@pytest.fixture(scope="module")
def fairseq_folder(stock, tmp_path_factory):
    @functools.cache
    def make(name):
        folder, (options, pair) = tmp_path_factory.mktemp(name), STOCK[name]
        symbols = published.counted(published.train_subwords(folder / "spm.128k.model", "bpe"))
        files = {
            "m2m": {"data_dict.128k.txt": symbols, "model_dict.128k.txt": symbols + M2M_TAIL},
            "nllb": {"dictionary.txt": symbols},
            "bilingual": {"dict.en.txt": symbols, "dict.de.txt": symbols[::-1][:-3]},
        }.get(name, {f"dict.{code}.txt": symbols for code in pair})
        for file, lines in files.items():
            write_dictionary(folder / file, lines)
        (folder / "ML50_langs.txt").write_text("fr_XX\nen_XX\nde_DE\n")
        command = f"{folder} {SMALL} {options.format(folder=folder)}"
        stock(published.save_with_fairseq, command, folder / "model.pt")
        return folder

    return make


def moved(folder, tmp_path, edit=lambda state: None):
    """A copy as it is after a download: the paths that it stores lead nowhere."""
    copy = shutil.copytree(folder, tmp_path / "download")
    state = torch.load(copy / "model.pt", weights_only=False)
    for key, value in vars(state["args"]).items():
        if isinstance(value, str):
            setattr(state["args"], key, value.replace(str(folder), "/nowhere"))
    edit(state)
    torch.save(state, copy / "model.pt")
    return copy


@functools.cache
def with_stock_fairseq(stock, folder, pair):
    subwords = Subwords.load(next(folder.glob("*.model")))
    lines = [" ".join(pieces) for pieces in subwords.encode(SENTENCES)]
    return stock(published.decode_with_fairseq, folder / "model.pt", pair, lines)


def assert_as_in_stock_fairseq(model, folder, pair, stock):
    ours, results = Translator(model), with_stock_fairseq(stock, folder, pair)
    dictionary = ours.task(Pair(*pair)).target_dictionary
    hidden = {dictionary.eos(), *map(dictionary.indices.get, (f"__{pair[1]}__", f"[{pair[1]}]"))}
    for text, (source, found, expected) in zip(SENTENCES, results, strict=True):
        own_source, own_found = decode(ours, pair, text)
        assert torch.equal(own_source, source)
        assert own_found == [token for token in found.tolist() if token not in hidden]
        actual = logits(ours, source, found[None])[..., : expected.size(-1)]
        assert_near(actual, expected, "imported")
    assert len({tuple(found.tolist()) for _, found, _ in results}) > 1
    return dictionary.symbols


@pytest.mark.parametrize("name", STOCK)
def test_a_model_of_fairseq_keeps_its_ids_logits_and_output(name, fairseq_folder, stock, tmp_path):
    folder = fairseq_folder(name)
    fsdp_mt(f"import {moved(folder, tmp_path)}/model.pt --out {tmp_path}/model")
    assert_as_in_stock_fairseq(tmp_path / "model", folder, STOCK[name][1], stock)


@pytest.mark.parametrize("name", ["m2m", "bilingual"])
def test_import_then_export_gives_fairseq_its_model_back(name, fairseq_folder, stock, tmp_path):
    folder, pair = fairseq_folder(name), STOCK[name][1]
    fsdp_mt(f"import {folder} --out {tmp_path}/model")
    fsdp_mt(f"export {tmp_path}/model --format fairseq --out {tmp_path}/back")
    before, after = (with_stock_fairseq(stock, each, pair) for each in (folder, tmp_path / "back"))
    for first, second in zip(before, after, strict=True):
        torch.testing.assert_close(second[:2], first[:2])
        assert_near(second[2][..., : first[2].size(-1)], first[2], "there and back")


@pytest.mark.parametrize("name", ["m2m", "mbart25"])
def test_a_dictionary_that_lacks_pieces_keeps_its_splits_in_transformers(
    name, fairseq_folder, tmp_path
):
    """Counted from text, it has "▁garden", but none of the pieces that BPE joins into that."""
    source, pair = moved(fairseq_folder(name), tmp_path), STOCK[name][1]
    lines, subwords = published.sentences(30), Subwords.load(source / "spm.128k.model")
    unused = set(subwords.pieces()).difference(*subwords.encode(lines))
    for path in source.glob("*dict*.txt"):
        old = [line.split()[0] for line in path.read_text(encoding="utf-8").splitlines()]
        write_dictionary(path, [f"madeupword{n}" if s in unused else s for n, s in enumerate(old)])
    fsdp_mt(f"import {source} --out {tmp_path}/model")
    command = f"export {tmp_path}/model --format hf --out {tmp_path}/hf"
    if name == "mbart25":
        assert "lacks some of its subword model's pieces" in refusal(command)
        return

    fsdp_mt(command)
    ours, theirs = Translator(tmp_path / "model"), exports.with_python(tmp_path / "hf")
    for line in (*lines, *SENTENCES):
        assert [theirs["tokenizer"]("__en__", line).input_ids] == decode(ours, pair, line)[
            0
        ].tolist()
    theirs["model"].generation_config.max_length = 98
    wanted = ours.translate(lines[:3], Pair(*pair), beam=1)
    assert theirs["translate"](lines[:3], *pair, beam=1) == wanted
    fsdp_mt(f"import {tmp_path}/hf --out {tmp_path}/back")
    before, after = (read_checkpoint(find_checkpoint(tmp_path / x)) for x in ("model", "back"))
    assert after["task_state"] == before["task_state"]


def test_rows_that_the_dictionary_lacks_become_padding(fairseq_folder, stock, tmp_path, caplog):
    folder = fairseq_folder("m2m")
    source = moved(folder, tmp_path)
    edited = source / "data_dict.128k.txt"  # as an editor on Windows leaves it
    edited.write_bytes(b"\xef\xbb\xbf" + edited.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    fsdp_mt(f"import {source} --dict {source}/data_dict.128k.txt --out {tmp_path}/model")
    symbols = assert_as_in_stock_fairseq(tmp_path / "model", folder, ("en", "de"), stock)
    assert symbols[-11:] == [*M2M_TAIL[:3], *(f"madeupword000{n}" for n in range(8))]
    assert caplog.text.count("leave 8 of the model's rows over") == 1


def test_a_heading_in_the_languages_doesnt_take_the_masks_row_in_silence(
    fairseq_folder, tmp_path, caplog
):
    source = moved(fairseq_folder("mbart50"), tmp_path)
    fsdp_mt(f"import {source} --out {tmp_path}/right")
    assert "no row for <mask>" not in caplog.text
    (source / "ML50_langs.txt").write_text("language\nfr_XX\nen_XX\nde_DE\n")
    fsdp_mt(f"import {source} --out {tmp_path}/shifted")
    assert caplog.text.count("no row for <mask>") == 1


@pytest.mark.parametrize("piece", ["________", "__init__"])
def test_a_piece_between_underscores_is_no_language(piece, fairseq_folder, tmp_path, caplog):
    source = moved(fairseq_folder("nllb"), tmp_path)
    _, *rest = (source / "dictionary.txt").read_text(encoding="utf-8").splitlines(keepends=True)
    (source / "dictionary.txt").write_text("".join([f"{piece} 1\n", *rest]), encoding="utf-8")
    fsdp_mt(f"import {source} --langs eng_Latn,fra_Latn --out {tmp_path}/model")
    assert Translator(tmp_path / "model").languages == ["eng_Latn", "fra_Latn"]
    assert "--langs is not the checkpoint's own list" in caplog.text


@pytest.mark.parametrize("options", ["", "--langs en,de", "--langs en-de"])
def test_a_direction_that_the_run_didnt_record_is_found(options, fairseq_folder, stock, tmp_path):
    """Without -s and -t, fairseq takes it from the names of the data's files."""
    folder, data = fairseq_folder("bilingual"), tmp_path / "data"
    forgotten = {"source_lang": None, "target_lang": None, "data": str(data)}
    source = moved(folder, tmp_path, lambda state: vars(state["args"]).update(forgotten))
    if not options:
        assert "Give --langs as SOURCE,TARGET" in refusal(f"import {source} --out {tmp_path}/model")
        data.mkdir()
        (data / "train.en-de.de.idx").touch()
    fsdp_mt(f"import {source} {options} --out {tmp_path}/model")
    assert Translator(tmp_path / "model").pairs == [Pair("en", "de")]
    assert_as_in_stock_fairseq(tmp_path / "model", folder, ("en", "de"), stock)


def test_special_symbols_that_a_dictionary_repeats_keep_their_ids(fairseq_folder, tmp_path):
    """As in one that was made of all of a sentencepiece model's pieces."""
    source = moved(fairseq_folder("nllb"), tmp_path)
    lines = (source / "dictionary.txt").read_text(encoding="utf-8").splitlines(keepends=True)
    lines[:3] = (f"{symbol} 1 #fairseq:overwrite\n" for symbol in ("<unk>", "<s>", "</s>"))
    (source / "dictionary.txt").write_text("".join(lines), encoding="utf-8")
    fsdp_mt(f"import {source} --out {tmp_path}/model")
    fsdp_mt(f"export {tmp_path}/model --format fairseq --out {tmp_path}/back")
    symbols = read_checkpoint(tmp_path / "back" / "model.pt")["task_state"]["source_symbols"]
    assert symbols[:7] == [*SPECIALS, *(f"madeupword000{n}" for n in range(3))]


def test_an_old_file_of_an_unknown_size_is_read(fairseq_folder, stock, tmp_path):
    def age(state):
        weights, args = state["model"], vars(state["args"])
        args["arch"] = "transformer_24_24"
        del args["layernorm_embedding"], weights["decoder.output_projection.weight"]
        for name in [name for name in weights if name.endswith("q_proj.weight")]:
            stem = name.removesuffix("q_proj.weight")
            for kind in ("weight", "bias"):
                parts = [weights.pop(f"{stem}{part}_proj.{kind}") for part in "qkv"]
                weights[f"{stem}in_proj_{kind}"] = torch.cat(parts)

    folder = fairseq_folder("mbart25")
    fsdp_mt(f"import {moved(folder, tmp_path, age)} --out {tmp_path}/model")
    assert_as_in_stock_fairseq(tmp_path / "model", folder, STOCK["mbart25"][1], stock)


def test_fairseqs_own_loader_takes_an_import(fairseq_folder, stock, tmp_path):
    folder, path = fairseq_folder("mbart25"), tmp_path / "checkpoint_last.pt"
    fsdp_mt(f"import {folder} --out {tmp_path}")
    (model,), _ = checkpoint_utils.load_model_ensemble(
        [str(path)], task=Translator(path).task(Pair("en_XX", "de_DE"))
    )
    source, found, expected = with_stock_fairseq(stock, folder, STOCK["mbart25"][1])[0]
    assert_near(model.eval()(source, None, found[None])[0], expected, "imported")


def test_the_stock_task_refuses_a_model_that_it_would_misfeed(fairseq_folder, tmp_path):
    fsdp_mt(f"import {fairseq_folder('mbart25')} --out {tmp_path}")
    command = f"{tmp_path} {PLUGIN} --path {tmp_path}/checkpoint_last.pt -s en_XX -t de_DE"
    args = parse_flags(f"{command} --task translation_multi_simple_epoch", "get_generation_parser")
    with pytest.raises(OptionError, match="Use fsdp_translation"):
        tasks.setup_task(args)


@pytest.mark.parametrize(
    ("name", "remove", "options", "message"),
    [
        ("nllb", "dictionary.txt", "", "Name it with --dict"),
        ("nllb", "", "--langs a,b,c", "its task adds 3"),
        ("nllb", "", "--dict {source}/ML50_langs.txt", "not a fairseq dictionary"),
        ("nllb", "", "--spm {prepared}/spm.model", "not this model's subword model"),
        ("nllb", "", "--langs nowhere.txt", "neither a list of different languages"),
        ("nllb", "", "--langs zh,zh-TW", "has both zh and zh-TW"),
        ("nllb", "", "--langs en,de,en", "it has en twice"),
        ("nllb", "", "--langs en;de", "'en;de' is not a code"),
        ("mbart50", "ML50_langs.txt", "", "Give --langs"),
        ("bilingual", "", "--dict {source}/dict.en.txt", "rows, but"),
        ("bilingual", "dict.en.txt", "", "has dict.de.txt, but no dict.en.txt"),
    ],
)
def test_files_that_dont_fit_are_refused(
    name, remove, options, message, fairseq_folder, prepared, tmp_path
):
    source = moved(fairseq_folder(name), tmp_path)
    if remove:
        (source / remove).unlink()
    options = options.format(source=source, prepared=prepared)
    assert message in refusal(f"import {source} {options} --out {tmp_path}/model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: vars(state["args"]).update(arch="lstm"), "holds a lstm"),
        (lambda state: vars(state["args"]).update(task="denoising"), "the task denoising"),
        (lambda state: vars(state["args"]).update(cross_self_attention=True), "cross-self"),
        (lambda state: vars(state["args"]).update(adaptive_softmax_cutoff="50"), "adaptive-soft"),
        (lambda state: state["model"].update(experts=torch.ones(1)), "experts is not in the model"),
    ],
)
def test_other_models_are_refused(edit, message, fairseq_folder, tmp_path):
    source = moved(fairseq_folder("bilingual"), tmp_path, edit)
    assert message in refusal(f"import {source} --out {tmp_path}/model")


def test_an_untied_multilingual_model_needs_both_dictionaries(fairseq_folder, tmp_path):
    def untie(state):
        state["args"].share_all_embeddings = False

    source = moved(fairseq_folder("mbart50"), tmp_path, untie)
    (source / "dict.en_XX.txt").unlink()
    assert "but no dict.en_XX.txt" in refusal(f"import {source} --out {tmp_path}/model")


def test_a_missing_source_and_a_full_folder_are_refused(hf, tmp_path):
    assert "There is no" in refusal(f"import {tmp_path}/nothing --out {tmp_path}/model")
    assert "exists already" in refusal(f"import {hf('m2m')} --out {hf('m2m')}")
    assert "Drop --dict" in refusal(f"import {hf('m2m')} --langs en,de --out {tmp_path}/model")
