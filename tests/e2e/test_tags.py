"""A model's tags, in translation, in exports and in finetuning."""

import re
from unittest import mock

import pytest
import torch

from fairseq_plugins.inference.batch_decoder import BatchDecoder
from fairseq_plugins.inference.decoding import DecodingJob
from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.translation.text_translator import TextTranslator
from tests.support import exports
from tests.support.checkpoints import read_checkpoint
from tests.support.corpora import streamed
from tests.support.imported import fsdp_mt, model_of, refusal, translate_greedily
from tests.support.runs import train

EN_DE = Pair("en", "de")
LINES = ["e3 e14 e15", "e1 e2", "e7 e0 e9 e11 e4"]


@pytest.fixture(scope="module")
def tagged(ranks, tmp_path_factory):
    """Makes a model with the tag main. Its random weights are so large that each token matters."""

    def make(data):
        folder = tmp_path_factory.mktemp("tagged")
        ranks(1).run(train, streamed(data, folder, "--tagged-corpora main --max-update 1"))
        state = read_checkpoint(folder / "checkpoint_last.pt")
        state["cfg"]["model"].max_target_positions = 24  # since it never ends a sentence
        generator = torch.Generator().manual_seed(0)
        for name, tensor in state["model"].items():
            if name.endswith("_proj.weight"):
                tensor.normal_(0, 0.7, generator=generator)
        # Each library has its own way to show stray bytes and language tokens.
        for row, symbol in enumerate(state["task_state"]["target_symbols"]):
            is_stray = symbol.startswith(("<0x", "__", "<unk", "<s>"))
            state["model"]["decoder.output_projection.weight"][row] *= 0.01 if is_stray else 1
        torch.save(state, folder / "model.pt")
        return folder / "model.pt"

    return make


@pytest.fixture(scope="module")
def model(tagged, prepared):
    return tagged(prepared)


def source_of(translator, text, tag=None, model=None):
    task = translator.task(EN_DE, tag)
    job = DecodingJob(task, [text], model or model_of(translator), {})
    decoder = BatchDecoder(task, [], torch.device("cpu"), None)
    parts = sorted((part for batch in job.batches() for part in batch), key=lambda part: part.key)
    rows = (decoder._inputs([part])["src_tokens"][0] for part in parts)
    return [[task.source_dictionary[n] for n in row] for row in rows]


def test_the_commands_use_a_tag_as_the_class_does(model, prepared, monkeypatch, capsys):
    translator = Translator(model)
    assert translator.tags == ["main"]
    ((language, *text),) = source_of(translator, LINES[0])
    assert source_of(translator, LINES[0], "main") == [[language, "<tag:main>", *text]]
    wanted = translator.translate(["", *LINES], EN_DE, 1, tag="main")
    assert wanted != translator.translate(["", *LINES], EN_DE, 1)

    (model.parent / "input").write_text("\n".join(["", *LINES]))
    with open(model.parent / "input") as lines:
        monkeypatch.setattr("sys.stdin", lines)
        fsdp_mt(f"translate {model} --from en --to de --beam 1 --tag main")
    assert capsys.readouterr().out.splitlines() == wanted

    with mock.patch.object(
        TextTranslator, "translate", side_effect=lambda x, *_, **__: x
    ) as called:
        fsdp_mt(f"evaluate {model} --data {prepared} --tag main")
    assert {call.kwargs["tag"] for call in called.call_args_list} == {"main"}


def test_an_unknown_tag_is_refused_with_the_models_own(model):
    assert "no tag 'bt'. It has main." in refusal(f"translate {model} --from en --to de --tag bt")


def test_a_long_line_leaves_room_for_its_tag(model):
    short = mock.Mock(
        **{"encoder.max_positions.return_value": 6, "max_decoder_positions.return_value": 24}
    )
    parts = source_of(Translator(model), "\U0001f99c" * 9, "main", short)
    assert max(map(len, parts)) == 6
    assert {part[1] for part in parts} == {"<tag:main>"}


def test_no_text_gives_or_shows_a_tag_even_without_a_subword_model(tagged, data):
    translator = Translator(tagged(data))
    assert source_of(translator, "<tag:main> e1") == [["__en__", "<unk>", "e1", "</s>"]]
    decoder = model_of(translator).decoder
    with torch.no_grad():  # now the tag is always the likeliest token
        decoder.layer_norm.weight.zero_()
        decoder.layer_norm.bias.fill_(1)
        decoder.output_projection.weight[-1] = 9
    with mock.patch.object(decoder, "forward", wraps=decoder.forward) as forward:
        assert translate_greedily(translator, ["e1"], EN_DE) == [""]
    assert forward.call_args.args[0][0, -1] == len(decoder.dictionary) - 1


@pytest.mark.parametrize("kind", ["hf", "hf --with-src-lang", "ctranslate2"])
def test_an_exports_readme_translates_with_a_tag_as_we_do(kind, model, tmp_path, capsys):
    fsdp_mt(f"export {model} --format {kind} --out {tmp_path}/out")
    assert "on 6 sentences" in capsys.readouterr().out
    assert 'translate(lines, tag="main")' in (tmp_path / "out/README.md").read_text()
    names = exports.with_python(tmp_path / "out")
    if "model" in names:
        names["model"].generation_config.max_length = 25
        number = names["tokenizer"].convert_tokens_to_ids("<tag:main>")
        assert number in names["model"].generation_config.suppress_tokens
    translator = Translator(model)
    found = [names["translate"](LINES, "en", "de", 1, tag) for tag in (None, "main")]
    assert found == [translate_greedily(translator, LINES, EN_DE, tag) for tag in (None, "main")]
    assert found[0] != found[1]


def test_stock_fairseq_takes_a_tag_before_the_pieces(model, stock, tmp_path):
    fsdp_mt(f"export {model} --format fairseq --out {tmp_path}/out")
    readme, translator = tmp_path / "out/README.md", Translator(model)
    assert "`<tag:main>`" in readme.read_text()
    without_bpe = re.sub(r"--(bpe|sentencepiece-model) \S+", "", readme.read_text())
    readme.write_text(without_bpe)
    split = translator.task(EN_DE).subwords.encode(LINES)
    lines = [" ".join(["<tag:main>", *pieces]) for pieces in split]
    found = stock(exports.with_fairseq, tmp_path / "out", EN_DE, lines)
    assert found == translate_greedily(translator, LINES, EN_DE, "main")


@pytest.mark.parametrize("kind", ["hf", "fairseq"])
def test_an_import_of_an_export_has_its_tags(kind, model, tmp_path):
    fsdp_mt(f"export {model} --format {kind} --out {tmp_path}/out")
    fsdp_mt(f"import {tmp_path}/out --out {tmp_path}/back")
    before, after = (Translator(each) for each in (model, tmp_path / "back"))
    assert after.task(EN_DE).tags == before.task(EN_DE).tags != {}


def test_finetuning_keeps_the_tags_with_either_loader(model, prepared, ranks, tmp_path):
    options = f"--finetune-from-model {model} --loader fairseq --max-update 1"
    ranks(1).run(train, streamed(prepared, tmp_path, options))
    assert Translator(tmp_path).task(EN_DE).tags == Translator(model).task(EN_DE).tags
