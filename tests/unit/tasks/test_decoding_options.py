"""Each option of fairseq-generate and fairseq-interactive has an effect, a refusal or a warning."""

import itertools
import shutil

import pytest
import torch
from fairseq import tasks

from fairseq_plugins.inference.batch_decoder import BatchDecoder
from fairseq_plugins.inference.decoding import DecodingJob
from fairseq_plugins.inference.translator import Translator
from fairseq_plugins.tasks.task_options import search_of
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import OptionError
from tests.support.decoding import PREFIXED, REPLACING, generate, interactive, texts, untrained
from tests.support.imported import model_of
from tests.support.runs import PLUGIN, parse, parse_flags

LINE = "e1 e2 e3\n"


@pytest.fixture(scope="module")
def path(data, tmp_path_factory):
    return untrained(data, tmp_path_factory.mktemp("decoded"))


@pytest.fixture(scope="module")
def plain(data, path):
    return generate(data, path, "--nbest 2")


def warnings_in(caplog):
    own = (r for r in caplog.records if r.name.startswith("fairseq_plugins"))
    return [record.getMessage() for record in own if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    "options",
    [
        "--beam 2",
        "--max-len-a 1",
        "--max-len-b 5",
        "--unnormalized",
        "--lenpen 3",
        "--unkpen -9",
        "--temperature 3",
        "--sampling --beam 2",
        "--sampling --beam 2 --sampling-topp 0.5",
        "--diverse-beam-groups 5",
        "--diversity-rate 2",
        "--retain-dropout",
        "--retain-dropout --retain-dropout-modules '[\"TransformerDecoder\"]'",
    ],
)
def test_the_search_follows_an_option_without_a_warning(options, data, path, plain, caplog):
    found = generate(data, path, f"--nbest 2 {options}")
    assert [len(each) for each in found["H"].values()] == [2] * 9
    assert found["H"] != plain["H"]
    assert not warnings_in(caplog)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_only_what_would_repeat_is_blocked(size, data, path):
    def translate(blocked):
        options = f"--min-len 40 --max-len-b 40 --beam 1 --no-repeat-ngram-size {blocked}"
        return texts(interactive(data, path, f"{options} --keep-inference-langtok", LINE))[
            0
        ].split()

    def first_repeat(words):
        grams = [words[end - size : end] for end in range(size, len(words) + 1)]
        return next((n + size - 1 for n, gram in enumerate(grams) if gram in grams[:n]), None)

    free, found = translate(0), translate(size)
    assert first_repeat(found) is None
    place = first_repeat(free)
    assert (found[:place], found[place] == free[place]) == (free[:place], False)


def test_an_ensemble_averages_its_models(data, path, tmp_path):
    other = untrained(data, tmp_path, seed=2)
    scores = [
        torch.tensor(
            [float(x) for x in texts(generate(data, each, "--score-reference"), "P")[0].split()]
        )
        for each in (path, other, f"{path}:{other}")
    ]
    torch.testing.assert_close(
        scores[2], ((2 ** scores[0] + 2 ** scores[1]) / 2).log2(), atol=1e-3, rtol=0
    )


def test_a_prefix_counts_the_language_token_and_the_output_may_keep_it(data, path, plain):
    found = generate(data, path, "--prefix-size 3 --keep-inference-langtok")
    starts = [["__de__", *line.split()[:2]] for line in texts(plain, "T")]
    assert [line.split()[:3] for line in texts(found)] == starts


@pytest.mark.parametrize(
    "tokens", [PREFIXED, REPLACING, "--encoder-langtok tgt", "--decoder-langtok"]
)
def test_a_translation_matches_its_sources_length_without_language_tokens(tokens, data, tmp_path):
    sources = ["e1", "e1 e2 e3 e4", "e5 e6"]
    options = "--match-source-len --max-len-b 200 --batch-size 3 --buffer-size 3"
    found = interactive(data, untrained(data, tmp_path, tokens), options, "\n".join(sources))
    predicted = "--decoder-langtok" in tokens and tokens != REPLACING
    assert [len(line.split()) - 1 - predicted for line in texts(found, "P")] == [1, 4, 2]


def test_typed_sources_are_truncated_and_padded_as_asked(data, path):
    options = "--truncate-source --max-source-positions 4"
    assert texts(interactive(data, path, options, LINE), "S") == ["__en__ e1 e2"]
    command = f"{data} {PLUGIN} --task fsdp_translation --path {path} -s en -t de"
    task = tasks.setup_task(
        parse(f"{command} --left-pad-source False", "get_generation_parser").task
    )
    dataset = task.build_dataset_for_inference([torch.tensor([5, 2]), torch.tensor([2])], [2, 1])
    assert dataset.collater([dataset[0], dataset[1]])["net_input"]["src_tokens"][1, -1] == 1


def test_sacrebleu_scores(data, path, plain):
    assert "BLEU4 =" in plain[None][0][-1]
    assert "hyp_len =" in generate(data, path, "--sacrebleu")[None][0][-1]


def language_model(folder, words):
    (folder / "dict.txt").write_text("".join(f"{word} 1\n" for word in words))
    args = parse_flags(
        f"{folder} --task language_modeling --arch transformer_lm --decoder-layers 1 "
        + " ".join(f"--decoder-{part}-dim 8" for part in ("embed", "input", "output", "ffn-embed"))
    )
    weights = tasks.setup_task(args).build_model(args).state_dict()
    history = [{"criterion_name": "", "lr_scheduler_state": {}}]
    state = {"args": args, "model": weights, "optimizer_history": history, "extra_state": {}}
    torch.save(state, folder / "lm.pt")
    return f"--lm-path {folder}/lm.pt --lm-weight 1"


def test_a_language_model_needs_the_targets_dictionary(data, path, plain, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    words = [f"{initial}{word}" for initial in "edf" for word in range(20)]
    options = language_model(folder, [*words, "__de__", "__en__", "__fr__"])
    assert generate(folder, path, f"{options} --nbest 2")["H"] != plain["H"]
    with pytest.raises(OptionError, match="must also end in the language tokens"):
        generate(folder, path, language_model(folder, words))


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (generate, "--nbest 9", "--nbest can't give more than --beam"),
        (generate, "--lm-weight 1", "--lm-weight has no effect without --lm-path"),
        (generate, "--diverse-beam-strength 2", "without --diverse-beam-groups"),
        (generate, "--retain-dropout-modules '[\"A\"]'", "without --retain-dropout"),
        (generate, "--unnormalized --lenpen 2", "--lenpen has no effect with --unnormalized"),
        (generate, "--match-source-len", "--max-len-b has no effect with --match-source-len"),
        (generate, "--score-reference", "--max-len-b has no effect with --score-reference"),
        (generate, "--sampling --beam 1 --sampling-topk 2 --sampling-topp 0.5", "-topk has no"),
        (generate, "--sampling --beam 1 --sampling-topk 0", "no effect at 0"),
        (generate, "--print-step", "--print-step has no effect"),
        (generate, "--retain-iter-history", "--retain-iter-history has no effect"),
        (generate, "--iter-decode-max-iter 2", "--iter-decode-max-iter has no effect"),
        (generate, "--bf16", "doesn't read --bf16"),
        (generate, "--distributed-world-size 2", "only the share of rank 0 of 2"),
        (
            generate,
            "--eval-bleu --curriculum 2",
            "no effect on decoding: --eval-bleu, --curriculum",
        ),
        (interactive, "--replace-unk --unkpen -99", "so <unk> stays"),
        (interactive, "--prefix-size 2", "doesn't read --prefix-size"),
        (interactive, "--quiet", "doesn't read --quiet"),
        (interactive, "--results-path nowhere", "doesn't read --results-path"),
    ],
)
def test_an_option_without_effect_gets_one_warning(command, options, message, data, path, caplog):
    assert texts(command(data, path, options, LINE))
    assert [message in warning for warning in warnings_in(caplog)] == [True]


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (generate, "--eos-token d1", "can't change where"),
        (generate, "--diverse-beam-groups 2", "no multiple of --diverse-beam-groups 2"),
        (generate, "--min-len 13", "above --max-len-b 12"),
        (generate, "--score-reference --print-alignment soft", "only hard alignments"),
        (generate, "--prefix-size 2 --left-pad-target True", "would take the padding"),
        (interactive, "--lm-path lm.pt", "doesn't load a language model"),
        (interactive, "--print-alignment soft", "only hard alignments"),
        (interactive, "--num-shards 2", "translates every line"),
        (interactive, "--score-reference", "no translations to score"),
    ],
)
def test_what_would_be_another_search_is_refused(command, options, message, data, path):
    with pytest.raises(OptionError, match=message):
        command(data, path, options, LINE)


def test_each_key_of_eval_bleu_args_reaches_the_search(path, monkeypatch):
    """Each of these adds one key to an earlier one, or to none."""
    sampling, groups = {"sampling": True}, {"diverse_beam_groups": 5}
    searches = [
        *({}, {"beam": 1}, {"lenpen": 3}, {"unkpen": -9}, {"unnormalized": True}, {"min_len": 4}),
        *({"max_len_a": 1}, {"max_len_b": 4}, {"match_source_len": True}, {"temperature": 3}),
        *({"no_repeat_ngram_size": 1}, {"diversity_rate": 2}),
        *(sampling, sampling | {"sampling_topk": 2}, sampling | {"sampling_topp": 0.5}),
        *(groups, groups | {"diverse_beam_strength": 9}),
    ]
    translator, settings = Translator(path), []
    task = translator.task(Pair("en", "de"))

    def record(generator, *args):
        of = (generator, generator.search, generator.repeat_ngram_blocker or generator)
        plain = [(k, v) for each in of for k, v in vars(each).items() if isinstance(v, int | float)]
        settings.append(plain)
        raise InterruptedError

    def record_ours(decoder, options, batch, longest):
        settings.append((options, longest))
        raise InterruptedError

    jobs = [DecodingJob(task, ["e1"], model_of(translator), search_of(each)) for each in searches]
    inference_step = task.inference_step
    task.inference_step = lambda generator, models, sample: (
        record(generator) if models else inference_step(generator, models, sample)
    )
    monkeypatch.setattr(BatchDecoder, "search", record_ours)
    for job in jobs:
        with pytest.raises(InterruptedError):
            job.decode(next(job.batches()), model_of(translator), torch.device("cpu"))
    assert all(one != other for one, other in itertools.combinations(settings, 2))
    with pytest.raises(OptionError) as refusal:
        search_of({"none": 1})
    keys = str(refusal.value).split("It takes ")[1].rstrip(".").split(", ")
    assert set(keys) == {key for search in searches for key in search}
