"""The flags, directions and language tokens of `fsdp_translation`."""

import argparse

import pytest
import torch

from fsdp_mt.errors import OptionError
from tests.support.runs import PLUGIN
from tests.support.tasks import batches


def option_strings(task_name):
    import fairseq_plugins  # noqa: F401, I001
    from fairseq.tasks import get_task

    parser = argparse.ArgumentParser()
    get_task(task_name).add_args(parser)
    return {name: a.default for a in parser._actions for name in a.option_strings or [a.dest]}


def test_it_takes_every_flag_of_the_stock_task_with_its_default():
    own = {"--eval-bleu": False, "--eval-bleu-args": None}
    own |= {"--extra-symbols": None, "--keep-source-eos": False}
    own |= {"--loader": "fairseq", "--corpus-weights": None, "--tagged-corpora": None}
    own |= {"--stages": None, "--subword-sampling": 0.0}
    stock = option_strings("translation_multi_simple_epoch")
    assert option_strings("fsdp_translation") == stock | own


def test_directions_that_share_a_corpus_keep_their_own_language_tokens(data):
    command = f"{data} --task fsdp_translation {PLUGIN} --lang-pairs en-de,de-en --decoder-langtok"
    shared = batches(f"{command} --enable-reservsed-directions-shared-datasets")
    torch.testing.assert_close(shared, batches(command))


def test_a_kept_eos_stands_before_the_sources_token(data):
    command = (
        f"{data} --task fsdp_translation {PLUGIN} --lang-pairs en-de,de-en --encoder-langtok src "
        "--decoder-langtok --lang-tok-replacing-bos-eos "
        "--enable-reservsed-directions-shared-datasets"
    )

    def rows(command):
        return sorted(
            [[token for token in row.tolist() if token != 1] for row in sides]
            for batch in batches(command)
            for inputs in [batch["net_input"]]
            for sides in zip(inputs["src_tokens"], inputs["prev_output_tokens"], strict=True)
        )

    expected = sorted([[*source[:-1], 2, source[-1]], target] for source, target in rows(command))
    assert rows(f"{command} --keep-source-eos") == expected


def test_without_lang_pairs_it_takes_all_that_the_data_has(data):
    command = f"{data} --task fsdp_translation {PLUGIN} --decoder-langtok"
    torch.testing.assert_close(batches(command), batches(f"{command} --lang-pairs en-de,en-fr"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sampling-method warm", "--sampling-method can't be 'warm'"),
        ("--sampling-weights print(1)", "takes a Python dictionary"),
        ("""--eval-bleu-args '{"baem": 2}'""", "no 'baem'. Did you mean beam"),
        ("""--eval-bleu-args '{"beam": 0}'""", "beam must be at least 1"),
        ("""--eval-bleu-args '{"beam": true}'""", "beam takes int"),
        ("""--eval-bleu-args '{"diverse_beam_groups": 2}'""", "beam is 5, which is no multiple"),
        ("""--eval-bleu-args '{"min_len": 9, "max_len_b": 5}'""", "above max_len_b 5"),
        ("--virtual-epoch-size 0", "--virtual-epoch-size must be above 0"),
        ("""--sampling-weights '{"main:en-de": 1}'""", "no weight for main:en-fr"),
        ("--eval-bleu-args beam=2", "takes a Python dictionary"),
        ("--keep-source-eos", "needs --lang-tok-replacing-bos-eos"),
        ("--lang-pairs en_de", "not a language pair"),
        ("--langs en,de", "en-fr contains languages that are not in the language dictionary"),
    ],
)
def test_bad_options_are_refused(options, message, data):
    with pytest.raises(OptionError, match=message):
        batches(f"{data} --task fsdp_translation {PLUGIN} {options}")
