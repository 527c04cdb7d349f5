"""`fsdp-mt import` of fairseq's files, against stock fairseq."""

import functools
import shutil

import pytest
import torch
from fairseq import checkpoint_utils, tasks

from fairseq_plugins.checkpoints.reading import find_checkpoint
from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import OptionError
from fsdp_mt.interop.framing import SPECIALS
from tests.support import exports, published
from tests.support.checkpoints import read_checkpoint
from tests.support.imported import assert_near, decode, fsdp_mt, logits, refusal, translate_greedily
from tests.support.published import SENTENCES
from tests.support.runs import PLUGIN, SMALL, parse_flags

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


@pytest.mark.parametrize("name", ["dictionary.txt", "spm.128k.model"])
def test_a_pointer_of_git_lfs_beside_the_checkpoint_is_named(name, fairseq_folder, tmp_path):
    source = moved(fairseq_folder("nllb"), tmp_path)
    (source / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    assert f"{name} is only a pointer" in refusal(f"import {source} --out {tmp_path}/model")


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
    wanted = translate_greedily(ours, lines[:3], Pair(*pair))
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
