"""Finetuning needs only the model's path, and adding a language moves no id."""

import json
import shutil

import pytest
import torch
from fairseq.data import Dictionary
from omegaconf import OmegaConf

from fairseq_plugins.checkpoints.stored_config import stored_options
from fairseq_plugins.launch.preflight import check_run
from fairseq_plugins.launch.recipe_runs import compose_recipe
from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import DataError, OptionError
from fsdp_mt_cli.main import main
from tests.support import published
from tests.support.checkpoints import read_checkpoint
from tests.support.commands import REPO, run
from tests.support.imported import model_of
from tests.support.runs import OURS, PLUGIN, SAVERS, SMALL, flags, parse, train, train_and_listen

RECIPE = REPO / "recipes" / "finetune.yaml"
TABLE = "encoder.embed_tokens.weight"
# None of these is a default, and only the first changes a shape.
UNUSUAL = "--decoder-learned-pos --activation-fn gelu --no-scale-embedding --lang-tok-style mbart"
CYRILLIC = str.maketrans("d0123456789", "\u0436" + "".join(map(chr, range(0x446, 0x450))))


def fsdp_mt(command):
    main(command.split())


def finetune(data, model, save_dir, *more):
    """A command without a flag of the architecture, the task or the languages."""
    return (
        f"{data} {PLUGIN} --finetune-from-model {model} --save-dir {save_dir} --cpu --dropout 0 "
        "--optimizer cpu_adam --criterion fused_label_smoothed_cross_entropy --lr 0.003 "
        "--max-tokens 200 --num-workers 0 --no-epoch-checkpoints --log-format none --max-update 3 "
        + " ".join(more)
    )


def last(folder):
    return read_checkpoint(folder / "checkpoint_last.pt")


@pytest.fixture(scope="module")
def model(prepared, ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    options = "--max-target-positions 64 --store-ema --max-update 30"
    ranks(1).run(train, flags(prepared, folder, PLUGIN, OURS, UNUSUAL, options))
    return folder


@pytest.fixture(scope="module")
def bulgarian(corpus, tmp_path_factory):
    """Text in a new script, of a language whose code sorts before all of the model's."""
    folder = tmp_path_factory.mktemp("bulgarian")
    for split, prefix in (("train", "train.en-de"), ("valid", "valid"), ("test", "test")):
        shutil.copy(corpus / f"{prefix}.en", folder / f"{split}.en")
        text = (corpus / f"{prefix}.de").read_text().translate(CYRILLIC)
        (folder / f"{split}.bg").write_text(text, encoding="utf-8")
    splits = " ".join(f"--{split} {folder}/{split}" for split in ("train", "valid", "test"))
    return f"prepare --pairs en-bg {splits}"


@pytest.fixture(scope="module")
def extended(model, bulgarian, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended") / "data"
    fsdp_mt(f"{bulgarian} --model {model} --out {folder}")
    return folder


def test_the_path_gives_the_run_of_all_the_flags(model, prepared, ranks, tmp_path):
    retyped = (
        f"{OURS} {UNUSUAL} {SMALL} --share-all-embeddings --max-target-positions 64 "
        "--langs en,fr,de --encoder-langtok src --decoder-langtok --no-save"
    )
    start = f"--restore-file {model}/checkpoint_best.pt --reset-optimizer --reset-dataloader"
    command = finetune(prepared, model, tmp_path)
    stock_way = command.replace(f"--finetune-from-model {model}", f"{start} {retyped}")
    assert ranks(1).run(train, command) == ranks(1).run(train, stock_way)


def test_a_new_language_keeps_every_id_and_vector(model, extended, corpus, ranks, tmp_path):
    ranks(2).run(train, finetune(extended, model, tmp_path, SAVERS, "--lr 0 --store-ema"))
    before, after = read_checkpoint(model / "checkpoint_best.pt"), last(tmp_path)
    old, new = (state["task_state"]["target_symbols"] for state in (before, after))
    assert new == [*old, *sorted(map(chr, CYRILLIC.values())), "[bg]"]
    for name, tensor in before["model"].items():
        if name.endswith((".weight", ".bias")):
            assert torch.equal(after["model"][name][: len(tensor)], tensor), name
    table, tokens = after["model"][TABLE], [old.index(f"[{code}]") for code in ("en", "fr", "de")]
    torch.testing.assert_close(table[-1], table[tokens].mean(dim=0))
    assert after["extra_state"]["ema"][TABLE].shape == table.shape

    lines = (corpus / "test.en").read_text().splitlines()[:3]
    first, second = Translator(model), Translator(tmp_path)
    assert second.languages == ["en", "fr", "de", "bg"]
    assert list(map(str, second.pairs)) == ["en-bg", "en-de", "en-fr"]
    outputs = [first.translate(lines, pair, beam=1) for pair in ("en-de", "en-fr")]
    assert [second.translate(lines, pair, beam=1) for pair in ("en-de", "en-fr")] == outputs
    assert outputs[0] != outputs[1]


def test_a_learnt_piece_starts_at_the_mean_of_the_rows_that_spelt_it(
    model, bulgarian, extended, prepared, ranks, tmp_path, capsys
):
    data = tmp_path / "data"
    fsdp_mt(f"{bulgarian} --model {model} --new-pieces 31 --out {data}")
    assert "0 of 22 validation and test sentences in en are" in capsys.readouterr().out
    learnt, by_character = (json.loads((x / "report.json").read_text()) for x in (data, extended))
    counts = [each["splits"]["train"]["en-bg"]["tokens"] for each in (learnt, by_character)]
    assert counts[0]["bg"] < counts[1]["bg"] / 2
    assert counts[0]["en"] == counts[1]["en"]

    ranks(1).run(train, finetune(data, model, tmp_path / "run", "--lr 0 --max-update 1"))
    before, after = read_checkpoint(model / "checkpoint_best.pt"), last(tmp_path / "run")
    old, new = (state["task_state"]["target_symbols"] for state in (before, after))
    pieces, table = learnt["added"]["pieces"], after["model"][TABLE]
    assert new == [*old, *pieces, "[bg]"]
    assert 11 < len(pieces) <= 31
    assert torch.equal(table[: len(old)], before["model"][TABLE])
    for piece in pieces:
        spelling = ["\u2581"] * piece.startswith("\u2581")
        spelling += [f"<0x{byte:02X}>" for byte in piece.lstrip("\u2581").encode()]
        rows = table[[old.index(symbol) for symbol in spelling]]
        torch.testing.assert_close(table[new.index(piece)], rows.mean(dim=0))


def test_new_pieces_that_cant_be_learnt_are_refused(model, bulgarian, corpus, tmp_path):
    known = f"prepare --pairs en-de --train {corpus}/train.en-de"
    for command, message in (
        (f"{bulgarian} --new-pieces 9", "adds to the subwords of a --model"),
        (f"{bulgarian} --model {model} --new-pieces 9", "no room for the 11 new characters"),
        (f"{known} --model {model} --new-pieces 9", "it has all of --pairs"),
    ):
        with pytest.raises(SystemExit, match=message):
            fsdp_mt(f"{command} --out {tmp_path}/data")
        assert not list(tmp_path.iterdir())


def test_new_characters_get_pieces_and_old_text_keeps_its_own(extended, prepared, corpus):
    old, new = (Subwords.load(folder / "spm.model") for folder in (prepared, extended))
    lines, text = (corpus / "valid.de").read_text().splitlines(), "d12 d3".translate(CYRILLIC)
    assert new.encode_as_numbers(lines) == old.encode_as_numbers(lines)
    assert "<0xD0>" in old.encode([text])[0]
    assert new.encode([text]) == [list("\u2581" + text.replace(" ", "\u2581"))]
    assert new.decode(*new.encode([text])) == text
    report = json.loads((extended / "report.json").read_text())
    assert report["added"]["languages"] == ["bg"]
    assert report["unknown_characters"]["bg"]["count"] == 0


def test_it_resumes_after_the_model_is_gone(model, extended, ranks, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    command = finetune(extended, copy, tmp_path / "run", SAVERS, "--dropout 0.2 --max-update 4")
    unbroken = ranks(2).run(train, f"{command} --no-save")[0]
    assert ranks(2).run(train, f"{command} --max-update 2")[0] == unbroken[:2]
    shutil.rmtree(copy)
    assert ranks(2).run(train, command)[0] == unbroken[2:]
    options = stored_options(last(tmp_path / "run"), "model")
    assert (options["dropout"], options["checkpoint_activations"]) == (0.2, True)


@pytest.mark.parametrize("name", ["", "checkpoint_best.pt", "checkpoint_last.pt"])
def test_a_run_is_refused_the_models_own_folder(name, model, prepared):
    source = model / name
    overrides = [f"checkpoint.finetune_from_model={source}", f"checkpoint.save_dir={model}"]
    with pytest.raises(OptionError, match="the run would save over it"):
        compose_recipe(RECIPE, [f"task.data={prepared}", *overrides])
    with pytest.raises(SystemExit, match="the run would save over it"):
        parse(finetune(prepared, source, model))


def test_a_run_with_all_its_flags_starts_from_a_checkpoint_in_its_own_folder(
    model, prepared, ranks, tmp_path
):
    source = shutil.copy(model / "checkpoint_best.pt", tmp_path)
    more = f"--finetune-from-model {source} --max-target-positions 64 --max-update 1 --lr 0"
    ranks(1).run(train, flags(prepared, tmp_path, PLUGIN, OURS, UNUSUAL, more))
    expected = read_checkpoint(model / "checkpoint_best.pt")["model"][TABLE]
    assert torch.equal(last(tmp_path)["model"][TABLE], expected)


def test_a_run_that_names_its_architecture_places_the_tokens_itself(
    model, prepared, tmp_path, caplog
):
    cfg = parse(
        finetune(prepared, model, tmp_path, "--arch fsdp_transformer --task fsdp_translation")
    )
    check_run(cfg)
    assert (cfg.task.encoder_langtok, cfg.task.decoder_langtok) == (None, False)
    assert cfg.task.lang_tok_style == "mbart"
    assert "--encoder-langtok is None, but the model has src" in caplog.text


def test_an_override_drops_one_of_the_models_tokens(model, prepared, caplog):
    overrides = [f"task.data={prepared}", f"checkpoint.finetune_from_model={model}"]
    cfg = compose_recipe(RECIPE, [*overrides, "common.cpu=true", "task.encoder_langtok=null"])
    check_run(cfg)
    assert (cfg.task.encoder_langtok, cfg.task.decoder_langtok) == (None, True)
    assert caplog.text.count("but the model has") == 1


def test_a_model_of_another_name_may_lie_in_the_save_directory(model, prepared, tmp_path):
    copy = shutil.copy(model / "checkpoint_best.pt", tmp_path / "pretrained.pt")
    check_run(parse(finetune(prepared, copy, tmp_path)))


def test_another_run_in_the_save_directory_is_pointed_out(model, prepared, ranks, tmp_path, caplog):
    ranks(1).run(train, finetune(prepared, model, tmp_path / "run"))
    check_run(parse(finetune(prepared, model, tmp_path / "run")))
    assert "is resumed" not in caplog.text
    check_run(parse(finetune(prepared, tmp_path / "other", tmp_path / "run")))
    assert f"is resumed, though it wasn't finetuned from {tmp_path}/other" in caplog.text


def test_older_data_leaves_the_model_its_new_language(model, extended, prepared, ranks, tmp_path):
    ranks(1).run(train, finetune(extended, model, tmp_path / "first"))
    ranks(1).run(train, finetune(prepared, tmp_path / "first", tmp_path / "second"))
    first, second = (last(tmp_path / name)["task_state"] for name in ("first", "second"))
    for key in ("source_symbols", "target_symbols", "subword_model"):
        assert first[key] == second[key]


def test_a_language_in_data_with_only_the_subwords_comes_last(
    model, bulgarian, prepared, ranks, tmp_path
):
    fsdp_mt(f"{bulgarian} --spm {prepared}/spm.model --out {tmp_path}/data")
    ranks(1).run(train, finetune(tmp_path / "data", model, tmp_path, "--max-tokens 400"))
    old, new = (last(folder)["task_state"]["source_symbols"] for folder in (model, tmp_path))
    assert new == [*old, "[bg]"]


def test_data_with_another_vocabulary_is_refused(model, bulgarian, tmp_path):
    fsdp_mt(f"{bulgarian} --vocab-size 400 --out {tmp_path}/data")
    with pytest.raises(DataError, match=r"is not the vocabulary of .* id \d+ is .*prepare --model"):
        check_run(parse(finetune(tmp_path / "data", model, tmp_path)))


def test_fairseqs_own_trainer_is_refused_new_rows(model, extended, tmp_path):
    with pytest.raises(OptionError, match="--amp can't add languages"):
        check_run(parse(finetune(extended, model, tmp_path, "--amp")))


def test_stock_fairseqs_languages_dont_move_in_silence(data, ranks, tmp_path):
    stock_task = "--task translation_multi_simple_epoch --max-update 1"
    ranks(1).run(train, flags(data, tmp_path / "old", PLUGIN, OURS, stock_task))
    moved = f"--finetune-from-model {tmp_path}/old --langs de,en,fr --no-save"
    command = flags(data, tmp_path, PLUGIN, OURS, stock_task, moved)
    warnings = ranks(1).run(train_and_listen, command)[0][1]
    assert "is '__en__' there and '__de__' here" in warnings


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--encoder-attention-heads 4", "--encoder-attention-heads is 4, but .* has 2"),
        ("--activation-fn relu", "--activation-fn is relu, but .* has gelu"),
        ("--max-target-positions 32", "is 32, but .* has 64"),
        ("--encoder-langtok tgt", "--encoder-langtok is tgt, but .* has src"),
        (f"--finetune-from-model {REPO}/nowhere.pt", "There is no checkpoint"),
    ],
)
def test_flags_that_contradict_the_model_are_refused(option, message, model, prepared, tmp_path):
    with pytest.raises(SystemExit, match=message):
        parse(finetune(prepared, model, tmp_path, option))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.encoder_layers=3", "--encoder-layers is 3, but .* has 2"),
        ("task.lang_tok_replacing_bos_eos=true", "--lang-tok-replacing-bos-eos is True"),
        ("model.dropuot=0.2", "Did you mean dropout"),
    ],
)
def test_overrides_that_contradict_the_model_are_refused(override, message, model, prepared):
    with pytest.raises(OptionError, match=message):
        compose_recipe(
            RECIPE, [f"task.data={prepared}", f"checkpoint.finetune_from_model={model}", override]
        )


def test_a_config_of_plain_hydra_gets_the_model_at_launch(model, prepared):
    overrides = [f"task.data={prepared}", f"checkpoint.finetune_from_model={model}"]
    cfg = compose_recipe(RECIPE, [*overrides, "common.cpu=true"])
    cfg.model = {"dropout": 0.3, "share_all_embeddings": None}
    cfg.task = {"_name": "fsdp_translation", "data": str(prepared)}
    OmegaConf.set_struct(cfg, True)
    check_run(cfg)
    assert (cfg.model.dropout, cfg.model.activation_fn) == (0.3, "gelu")
    assert cfg.model.share_all_embeddings
    assert (cfg.task.lang_tok_style, cfg.task.decoder_langtok) == ("mbart", True)


def test_the_recipe_asks_for_a_model(prepared):
    with pytest.raises(OptionError, match=r"Add checkpoint\.finetune_from_model=MODEL"):
        compose_recipe(RECIPE, [f"task.data={prepared}"])


@pytest.fixture(scope="module")
def nllb(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nllb")
    fsdp_mt(f"import {published.save_for_transformers('nllb', folder / 'hf')} --out {folder}/model")
    return folder / "model"


def test_another_name_of_a_known_language_is_refused(nllb, bulgarian, tmp_path):
    with pytest.raises(SystemExit, match="The model calls en eng_Latn"):
        fsdp_mt(f"{bulgarian} --model {nllb} --out {tmp_path}/data")


def test_a_folder_of_transformers_is_sent_to_import(nllb, bulgarian, tmp_path):
    for command in (f"{bulgarian} --model", "export --format ctranslate2"):
        with pytest.raises(SystemExit, match="Run `fsdp-mt import`"):
            fsdp_mt(f"{command} {nllb.parent}/hf --out {tmp_path}/out")


def test_an_import_is_planned_finetuned_and_evaluated(nllb, bulgarian, tmp_path, capsys):
    data, save_dir = tmp_path / "data", tmp_path / "run"
    fsdp_mt(f"{bulgarian.replace('en-bg', 'eng_Latn-bg_MK')} --spm {nllb} --out {data}")
    assert "New to the model: bg_MK, with 11 new pieces" in capsys.readouterr().out
    overrides = (
        f"finetune task.data={data} checkpoint.finetune_from_model={nllb} common.cpu=true "
        f"checkpoint.save_dir={save_dir} optimization.max_update=2 dataset.num_workers=0 "
        "distributed_training.distributed_world_size=1 model.dropout=0.3"
    )
    run(f"fsdp-mt train {overrides}")
    before, after = last(nllb), last(save_dir)
    old, new = (state["task_state"]["source_symbols"] for state in (before, after))
    assert new == [*Dictionary.load(f"{data}/dict.bg_MK.txt").symbols, "__bg_MK__"]
    assert new[: len(old)] == old
    assert after["task_state"]["hf_tokenizer"] == "NllbTokenizer"
    assert after["cfg"]["model"]["dropout"] == 0.3
    assert not torch.equal(after["model"][TABLE][: len(old)], before["model"][TABLE])

    fsdp_mt(f"plan {overrides} --json")
    planned = json.loads(capsys.readouterr().out)["parameters"]
    actual = sum(each.numel() for each in model_of(Translator(save_dir)).parameters())
    assert planned == pytest.approx(actual, rel=0.01)
    fsdp_mt(f"evaluate {save_dir} --data {data} --split test --beam 1 --json")
    assert json.loads(capsys.readouterr().out)["eng_Latn-bg_MK"]["zero_shot"] is False
