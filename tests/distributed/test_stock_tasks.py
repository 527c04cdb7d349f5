"""The stock tasks that fail without the plugin, each for one update."""

import math
import shutil
from unittest import mock

import pytest

from tests.support.runs import PLUGIN, SMALL, STOCK, flags, parse, preprocess, train
from tests.support.stock_commands import ONE_UPDATE, TRANSFORMER, generate

BART = "--task translation_from_pretrained_bart --langs en,de -s en -t de"
LM = "--task multilingual_language_modeling --langs en,de --tokens-per-sample 16"


@pytest.fixture(scope="module")
def folder(corpus, data, stock, tmp_path_factory):
    """The parallel data, with monolingual data under each name that a task looks for."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("tasks") / "data")
    text = (corpus / "valid.en").read_text().splitlines()
    (folder / "documents").write_text("".join(f"{line}\n{line}\n{line}\n\n" for line in text))
    common = f"--srcdict {data}/dict.txt --destdir {folder}"
    splits = [f"--{split}pref {folder}/documents" for split in ("train", "valid", "test")]
    stock(preprocess, f"--only-source {' '.join(splits)} {common}/en")
    shutil.copytree(folder / "en", folder / "de")
    for suffix in ("bin", "idx"):
        shutil.copy(folder / f"de/train.{suffix}", folder / f"train.de-None.de.{suffix}")
    cached = f"--trainpref {corpus}/valid --validpref {corpus}/valid --dataset-impl cached"
    stock(preprocess, f"-s en -t de --joined-dictionary {cached} {common}/cached")
    return folder


@pytest.mark.parametrize(
    "command",
    [
        f"/en --task denoising --arch bart_base {SMALL} --mask 0.3 --replace-length 1",
        f" --task semisupervised_translation --arch multilingual_transformer {SMALL} "
        "--lang-pairs en-de --lambda-denoising-config 1",
        "/en --task legacy_masked_lm --criterion legacy_masked_lm_loss --arch bert_base "
        "--encoder-layers 1 --encoder-embed-dim 12 --tokens-per-sample 32",
        f"/cached {TRANSFORMER} -s en -t de",
    ],
    ids=["denoising", "semisupervised", "legacy_masked_lm", "cached"],
)
def test_it_trains(command, folder, ranks, tmp_path):
    ((update,),) = ranks(1).run(train, f"{folder}{command} {ONE_UPDATE} --save-dir {tmp_path}")
    assert 0 < update["loss"] < math.inf


def test_bart_trains_the_same_with_bleu_and_heeds_the_search(folder, ranks, tmp_path):
    command = f"{folder} {BART} --arch mbart_base {SMALL} {ONE_UPDATE} --batch-size 8"
    command += f" --save-dir {tmp_path}"
    bleu = """--eval-bleu --eval-bleu-args '{"beam": 2, "max_len_b": 3}'"""
    expected = ranks(1).run(train, f"{command} --no-save --disable-validation")
    assert ranks(1).run(train, f"{command} {bleu}") == expected

    command = f"{folder} {BART} --path {tmp_path}/checkpoint_last.pt --temperature 100"
    (best,), (sampled,) = (ranks(1).run(generate, command + more) for more in ("", " --sampling"))
    assert sorted(best) == sorted(sampled) == list(range(9))
    assert best != sampled


def perplexity(command):
    from fairseq_cli import eval_lm

    return eval_lm.main(parse(command, "get_eval_lm_parser"))["perplexity"]


def test_a_multilingual_language_model_trains_and_is_evaluated(folder, ranks, tmp_path):
    model = "--arch transformer_lm --decoder-layers 1 --decoder-embed-dim 8"
    ranks(1).run(train, f"{folder} {LM} {model} {ONE_UPDATE} --save-dir {tmp_path}")
    command = f"{folder} {PLUGIN} {LM} --path {tmp_path}/checkpoint_last.pt --cpu --num-workers 0"
    assert 1 < ranks(1).run(perplexity, command)[0] < math.inf


def updates_and_validated_sentences(command):
    from fairseq.tasks import FairseqTask

    with mock.patch.object(
        FairseqTask, "valid_step", autospec=True, side_effect=FairseqTask.valid_step
    ) as step:
        return train(command), sum(call.args[1]["nsentences"] for call in step.call_args_list)


@pytest.mark.parametrize(
    ("is_multilingual", "more"), [(False, ""), (True, ""), (False, "--heartbeat-timeout 100")]
)
def test_validating_on_the_training_set_leaves_training_alone(
    is_multilingual, more, data, ranks, tmp_path
):
    if is_multilingual:
        command, size = flags(data, tmp_path, PLUGIN, STOCK), 230 + 75
    else:
        command, size = f"{data} {TRANSFORMER} {ONE_UPDATE} -s en -t fr --batch-size 40", 75
    command += f" --max-tokens 1500 --max-update 5 --no-save --save-dir {tmp_path}"
    (expected,) = ranks(1).run(train, f"{command} --disable-validation")
    often = f"{command} --valid-subset train --validate-interval-updates 1 {more}"
    assert ranks(1).run(updates_and_validated_sentences, often) == [(expected, 5 * size)]
