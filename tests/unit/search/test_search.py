"""Our search, against fairseq's generator and against the model's own probabilities."""

import collections
import gc
import math
import weakref
from unittest import mock

import pytest
import torch

from fairseq_plugins.inference.decoding import DecodingJob
from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import CheckpointError, DataError, OptionError
from fsdp_mt.nn.inference_kernels import InferenceKernels
from fsdp_mt.search.caches import LayerCache
from fsdp_mt.search.choosers import Sampler, likeliest
from tests.support.decoding import PREFIXED, REPLACING, generate, untrained
from tests.support.imported import model_of
from tests.support.translating import lively, sentences

LINES = sentences(14)
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def path(data, tmp_path_factory):
    return lively(data, tmp_path_factory.mktemp("lively"))


@pytest.fixture(scope="module")
def translator(path):
    return Translator(path)


@torch.no_grad()
def decode(translator, search):
    model = model_of(translator)
    job = DecodingJob(translator.task(Pair("en", "de")), LINES, model, search)
    found = job.decode(next(job.batches()), model, CPU)
    return [found[key] for key in sorted(found)]


@pytest.mark.parametrize(
    "options",
    [
        PREFIXED,
        f"{REPLACING} --left-pad-source False --encoder-learned-pos --decoder-learned-pos",
        "--encoder-langtok tgt --layernorm-embedding --no-encoder-normalize-before",
        f"{PREFIXED} --no-token-positional-embeddings --activation-fn gelu",
        f"{PREFIXED} --arch transformer --decoder-normalize-before",
    ],
)
def test_it_finds_what_fairseqs_generator_does(options, data, tmp_path):
    translator, lengths = Translator(lively(data, tmp_path, options)), set()
    for search in (
        {"beam": 1},
        {"beam": 4},
        {"beam": 3, "lenpen": 0.2, "no_repeat_ngram_size": 2},
        {"beam": 2, "unnormalized": True, "max_len_a": 0.5, "max_len_b": 2},
    ):
        ours, theirs = decode(translator, search), decode(translator, search | {"unkpen": 0})
        assert [(h.pieces, h.is_cut) for h in ours] == [(h.pieces, h.is_cut) for h in theirs]
        assert [h.log_prob for h in ours] == pytest.approx([h.log_prob for h in theirs], abs=1e-3)
        lengths |= {h.tokens for h in ours}
    assert len(lengths) > 3, "sentences must leave the batch at different steps"


def test_a_post_norm_decoder_steps_as_it_runs_whole(data, tmp_path):
    translator = Translator(untrained(data, tmp_path, f"{PREFIXED} --no-decoder-normalize-before"))
    assert not model_of(translator).decoder.layers[0].normalize_before
    found = [own[0] for own in translator.search(LINES, "en-de", max_length=6, no_repeat_ngram=1)]
    scores = translator.score(LINES, [each.text for each in found], "en-de")
    assert [each.score for each in found] == pytest.approx(scores, abs=1e-5)


def test_an_ensembles_nbest_is_that_of_fairseq_generate(path, data, corpus, tmp_path):
    paths = [path, lively(data, tmp_path, seed=2)]
    theirs = generate(data, ":".join(map(str, paths)), "--beam 3 --nbest 3")["H"]
    lines, ensemble = (corpus / "test.en").read_text().splitlines(), Translator(paths)
    ours = ensemble.search(lines, "en-de", 3, nbest=3, max_length=11)
    for number, found in enumerate(ours):
        assert [each.text for each in found] == [text for _, text in theirs[number]]
        in_nats = [float(score) * math.log(2) for score, _ in theirs[number]]
        assert [each.score for each in found] == pytest.approx(in_nats, abs=1e-4)
    best = [own[0] for own in ours]
    scores = ensemble.score(lines, [each.text for each in best], "en-de")
    assert scores == pytest.approx([each.score for each in best], abs=1e-5)
    with pytest.raises(CheckpointError, match="differ in their --lang-tok-replacing-bos-eos"):
        Translator([path, lively(data, tmp_path / "other", REPLACING)])


def test_beams_share_the_sources_keys_and_no_step_allocates_a_cache(translator):
    storages, rows = collections.defaultdict(set), []
    attend = LayerCache.attend_to_source

    def watch(cache, attention, x):
        result = attend(cache, attention, x)
        storages[id(cache)] |= {each.data_ptr() for each in cache.own + cache.of_source}
        rows.append((len(cache.of_source[0]), *x.shape[:2]))
        return result

    with mock.patch.object(LayerCache, "attend_to_source", watch):
        translator.translate(LINES, "en-de", 4)
    assert [len(each) for each in storages.values()] == [4, 4]
    assert all(sources == batch for sources, batch, _ in rows)
    assert [beams for _, _, beams in rows[:6:2]] == [1, 1, 4], "one beam until the first choice"
    assert rows[-1][1] < len(LINES)


def test_the_caches_are_freed_without_the_garbage_collector(translator):
    gc.collect()
    gc.disable()
    try:
        translator.translate(LINES, "en-de")
        assert not [each for each in gc.get_objects() if type(each) is LayerCache]
    finally:
        gc.enable()


def test_the_weights_are_freed_with_their_translator(path):
    translator = Translator(path)
    translator.translate(LINES[:1], "en-de")
    weight = weakref.ref(next(model_of(translator).parameters()))
    gc.collect()
    del translator
    assert weight() is None


def test_a_hooked_decoder_is_called_through_its_modules(path):
    translator, hook = Translator(path), mock.Mock(return_value=None)
    expected = translator.translate(LINES, "en-de")
    model_of(translator).decoder.layers[0].fc1.register_forward_hook(hook)
    assert translator.translate(LINES, "en-de") == expected
    assert hook.called


@pytest.mark.parametrize("size", [5, 64, 200, 1000])
def test_two_stages_find_the_best_tokens(size):
    torch.manual_seed(size)
    log_probs, totals = torch.randn(3, 4, size), torch.randn(3, 4)
    best = (log_probs + totals[..., None]).flatten(1).topk(8)
    found = likeliest(log_probs, totals, 8)
    assert torch.equal(found.totals, best.values)
    assert torch.equal(found.parents * size + found.tokens, best.indices)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (2, 0, 1), (1, 3, 1), (2, 0, 0.9), (2, 9, 0.7)]
)
def test_samples_follow_the_distribution(temperature, top_k, top_p):
    torch.manual_seed(0)
    log_probs, count = (2 * torch.randn(150)).log_softmax(0), 40_000
    wanted, order = (log_probs / temperature).softmax(0).sort(descending=True)
    wanted[top_k or 150 :] = 0
    wanted[(wanted.cumsum(0) - wanted) / wanted.sum() >= top_p] = 0
    wanted /= wanted.sum()

    sampler, rows = Sampler(40, range(count // 80), temperature, top_k, top_p), count // 80
    given = (log_probs.expand(rows, 1, -1).clone(), torch.zeros(rows, 1))
    draws = [sampler.choose(*given, torch.zeros(rows, 1, n), torch.arange(rows)) for n in (1, 2)]
    assert torch.equal(draws[0].totals, log_probs[draws[0].tokens])
    assert not torch.equal(draws[0].tokens, draws[1].tokens)
    seen = torch.cat([each.tokens for each in draws]).flatten().bincount(minlength=150)[order]
    assert ((seen - count * wanted).abs() <= 4.5 * (count * wanted).sqrt() + 2 * (wanted > 0)).all()


def test_a_sample_depends_on_the_seed_and_the_lines_number_alone(translator):
    def sample(lines, **options):
        found = translator.search(lines, "en-de", sampling=True, **options)
        return [[each.text for each in own] for own in found]

    alone = sample(LINES)
    assert [own[:1] for own in sample(LINES, nbest=3)] == alone
    assert sample(["", "e1 " * 40, LINES[2]])[2] == alone[2]
    assert sample(LINES, seed=1) == alone != sample(LINES, seed=2)
    assert len({own[0] for own in sample([LINES[0]] * 9)}) > 5
    assert [own[0] for own in sample(LINES, top_k=1)] == translator.translate(LINES, "en-de", 1)


@pytest.mark.parametrize("search", [{"beam": 1}, {"beam": 4}, {"sampling": True, "temperature": 2}])
def test_prefixes_and_limits_hold_and_scores_are_the_models(search, translator):
    prefixes = ["d1 d1 d1", "", "d7"] * 4
    lines, limits = LINES[:12], {"min_length": 2, "max_length": 7, "max_length_ratio": 1.5}
    found = translator.search(
        lines, "en-de", prefixes=prefixes, no_repeat_ngram=2, **limits, **search
    )
    for line, prefix, (best,) in zip(lines, prefixes, found, strict=True):
        words, start = best.text.split(), prefix.split()
        most = min(7, max(math.ceil(1.5 * len(line.split())), 2, len(start)))
        assert words[: len(start)] == start
        assert len(words) <= most
        if "__de__" not in best.text and len(words) == most:
            assert best.cut
    if "beam" in search:
        assert min(len(best.text.split()) for (best,) in found) >= 2
        scores = translator.score(lines, [best.text for (best,) in found], "en-de")
        assert [best.score for (best,) in found] == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("beam", [1, 5])
def test_terms_appear_in_every_hypothesis(beam, translator):
    terms = [["d3 d4 d5", "d3 d9"], [], ["d1 d1 d2"], ["f7", "d7", "e7"], ["d0 d8"]]
    lines, prefixes = LINES[:5], ["", "", "d1", "", "d0 d8 d2"]
    found = translator.search(lines, "en-de", beam, terms=terms, prefixes=prefixes, nbest=beam)
    for own, wanted, prefix in zip(found, terms, prefixes, strict=True):
        assert all(f" {term} " in f" {each.text} " for term in wanted for each in own)
        assert all(each.text.startswith(prefix) for each in own)
        assert len({each.text for each in own}) == len(own)
    plain = translator.translate(lines, "en-de", beam, prefixes=prefixes)
    assert [found[n][0].text for n in (1, 4)] == [plain[1], plain[4]]
    assert "d3 d4 d5" not in plain[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 3}, "--top-k needs --sampling"),
        ({"sampling": True, "beam": 4}, "--beam has no effect with --sampling"),
        ({"sampling": True, "top_p": math.nan}, "--top-p must be above 0"),
        ({"beam": 2, "nbest": 3}, "needs a beam at least as large"),
        ({"min_length": 5, "max_length": 4}, "is above --max-length 4"),
        ({"prefixes": []}, "prefixes has 0 entries, for 1 lines"),
        ({"prefixes": ["d1 " * 29]}, "Line 1 of the list needs 29 tokens .* only 28"),
        ({"terms": [["d1 x9"]]}, "a term with 'x9', which the model lacks"),
        ({"terms": [["d1"]], "sampling": True}, "Line 1 of the list has terms"),
        ({"terms": [["d1 d1"]], "no_repeat_ngram": 1}, "no translation, because of its terms"),
    ],
)
def test_a_search_that_cant_work_is_refused(options, message, translator):
    with pytest.raises((OptionError, DataError), match=message):
        translator.search(["e1"], "en-de", **options)


def test_a_model_that_computes_nan_is_named(path):
    translator = Translator(path)
    model_of(translator).decoder.layer_norm.bias.data.fill_(math.nan)
    for search in ({}, {"sampling": True}):
        with pytest.raises(DataError, match="because of NaN"):
            translator.translate(["e1"], "en-de", **search)
    assert [each.pieces for each in decode(translator, {})] == [()] * len(LINES)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sixteen_bits_give_nearly_the_same_scores(precision, path, translator):
    half = Translator(path, precision=precision, device="cpu")
    assert {each.itemsize for each in model_of(half).parameters()} == {2}
    found = [own[0] for own in half.search(LINES, "en-de", 2)]
    scores = translator.score(LINES, [each.text for each in found], "en-de")
    assert [each.score for each in found] == pytest.approx(scores, abs=0.15)


@pytest.mark.parametrize("rows", [1, 7])
def test_a_kept_copy_of_a_weight_gives_the_bits_of_a_new_one(rows):
    x, layer = torch.randn(rows, 1, 256), torch.nn.Linear(256, 300).requires_grad_(False)
    with InferenceKernels():
        plain = layer(x)
    keeping, sharded = InferenceKernels(True, keeps=True), InferenceKernels(True)
    found = [each.linear(x, layer.weight, layer.bias) for each in (keeping, keeping, sharded)]
    assert all(torch.equal(found[0], other) for other in found)
    torch.testing.assert_close(found[0], layer(x))
    torch.testing.assert_close(plain, layer(x))
