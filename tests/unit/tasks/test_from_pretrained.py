"""fairseq's Python interface gives what its commands do."""

import math

import pytest
import torch
from fairseq.models.transformer import TransformerModel

from fsdp_mt.errors import DataError, OptionError
from tests.support.decoding import PREFIXED, REPLACING, generate, texts, untrained


def load(path, data=".", **options):
    options = {"source_lang": "en", "target_lang": "de"} | options
    return TransformerModel.from_pretrained(str(path.parent), path.name, str(data), **options)


def lines(corpus, language):
    return (corpus / f"test.{language}").read_text().splitlines()


@pytest.fixture(scope="module", params=[PREFIXED, REPLACING, "--encoder-langtok tgt"])
def path(request, data, tmp_path_factory):
    return untrained(data, tmp_path_factory.mktemp("hub"), request.param)


@pytest.fixture(scope="module")
def prefixed(data, tmp_path_factory):
    return untrained(data, tmp_path_factory.mktemp("hub"))


def test_it_translates_and_scores_as_fairseq_generate_does_without_the_data(path, data, corpus):
    model, sources = load(path), lines(corpus, "en")
    assert model.translate(sources, max_len_b=12) == texts(generate(data, path, ""))
    top = model.sample(sources, sampling=True, sampling_topk=1, max_len_b=12)
    assert top == model.translate(sources, beam=1, max_len_b=12)
    expected = [
        float(h[0][0]) for _, h in sorted(generate(data, path, "--score-reference")["H"].items())
    ]
    found = model.score(sources, targets=lines(corpus, "de"))
    assert [each["score"].item() / math.log(2) for each in found] == pytest.approx(expected, 1e-5)


def test_a_prefix_and_allowed_tokens_follow_the_language_token(prefixed, data):
    model = load(prefixed, data)
    token, word, eos = map(model.tgt_dict.index, ("__de__", "d7", "</s>"))
    source = [model.encode("e1 e2")]
    step = {"prefix_tokens": torch.tensor([[word]])}
    (found,) = model.generate(source, max_len_b=4, inference_step_args=step)
    assert found[0]["tokens"][:2].tolist() == [token, word]

    def allowed(sentence, tokens):
        return [word] if len(tokens) < 4 else [eos]

    (found,) = model.generate(source, beam=1, prefix_allowed_tokens_fn=allowed)
    assert found[0]["tokens"].tolist() == [token, word, word, eos]


def test_raw_text_needs_the_subword_model(prepared, tmp_path, caplog):
    path = untrained(prepared, tmp_path)
    model = load(path, bpe="sentencepiece", sentencepiece_model=str(prepared / "spm.model"))
    tokens = model.score("e1 e2", targets="d2 d1")["tokens"]
    assert model.decode(tokens) == "d2 d1"
    assert "not the model's subwords" not in caplog.text
    load(path).translate("e1 e2", max_len_b=2)
    assert 'bpe="sentencepiece"' in caplog.text


def test_what_it_cannot_do_is_refused(prefixed, data, prepared):
    with pytest.raises(OptionError, match="source_lang and target_lang"):
        load(prefixed, data, source_lang=None, target_lang=None).translate("e1")
    with pytest.raises(DataError, match="a source_lang and a target_lang"):
        load(prefixed, source_lang=None, target_lang=None)
    with pytest.raises(OptionError, match="has no language 'zh'"):
        load(prefixed, target_lang="zh")
    with pytest.raises(DataError, match="not the model's dictionary"):
        load(prefixed, prepared)
    with pytest.raises(OptionError, match=r"score\(sources, targets=...\)"):
        load(prefixed).score("e1")
    with pytest.raises(OptionError, match="2 sources and 1 targets"):
        load(prefixed).score(["e1", "e2"], targets=["d1"])


def test_options_of_a_call_have_their_effect_or_a_warning(prefixed, caplog):
    model = load(prefixed)
    (found,) = model.generate([model.encode("e1")], max_len_b=2, print_alignment="hard")
    assert found[0]["alignment"]
    model.translate("e1", max_len_b=2, lenpn=2, retain_dropout=True, prefix_size=2)
    assert "retain_dropout has no effect" in caplog.text
    assert "prefix_size has no effect" in caplog.text
    assert "no option lenpn. Did you mean lenpen?" in caplog.text
