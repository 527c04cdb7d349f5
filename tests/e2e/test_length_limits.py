"""Translations that are far longer than their sources."""

from unittest import mock

import pytest
import torch

from fairseq_plugins.inference.decoding import DecodingJob
from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.translation import line_parts
from tests.support.data_folders import prepare, write
from tests.support.imported import model_of
from tests.support.logs import logged
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, train

# Each character is a token, and the first search allows 96. None comes twice, to ease learning.
LONG = "".join(map(chr, range(0x4E00, 0x4E00 + 104)))
SETTINGS = (
    "--lang-pairs en-de --langs en,de --encoder-layers 1 --decoder-layers 1 --dropout 0 "
    "--encoder-embed-dim 32 --decoder-embed-dim 32 --max-tokens 400"
)


@pytest.fixture(scope="module")
def model(ranks, tmp_path_factory):
    """It knows two translations by heart."""
    folder = tmp_path_factory.mktemp("lengths")
    write(folder, train_en=["long", "short"], train_de=[LONG, "12"])
    only_characters = f"--vocab-size={260 + len(set(f'{LONG}12 long short'))}"
    prepare(folder, f"--valid={folder}/train", "--keep=length_ratio", only_characters)
    length = "--lr 0.01 --max-update 100 --disable-validation --save-interval 999"
    ranks(1).run(train, flags(folder / "out", folder / "model", PLUGIN, OURS, SETTINGS, length))
    return folder / "model"


def test_a_translation_goes_on_past_the_first_limit(model, caplog):
    assert Translator(model).translate(["short", "long", ""], "en-de", 1) == ["12", LONG, ""]
    assert "length limit" not in caplog.text


def test_the_models_own_limit_gets_a_warning(model, caplog):
    translator = Translator(model)
    model_of(translator).decoder.max_positions = lambda: 101
    short, long = translator.translate(["short", "long"], "en-de", 1)
    assert (short, long) == ("12", LONG[: len(long)])
    assert 96 < len(long) < 101
    assert "cut off 1 of 2 translations into de. The first is that of 'long'" in caplog.text


def test_a_loop_gets_a_warning_and_no_more_room(model, caplog):
    translator = Translator(model)
    two = translator.task(Pair("en", "de")).target_dictionary.index("2")
    forward = model_of(translator).decoder.forward

    def favor_two(*args, **kwargs):
        logits, extra = forward(*args, **kwargs)
        logits[..., two] += 50
        return logits, extra

    model_of(translator).decoder.forward = favor_two
    assert translator.translate(["long"], "en-de", 1) == ["2" * 95]
    assert "cut off 1 of 1 translations" in caplog.text


@pytest.mark.parametrize("search", [{"max_len_b": 20}, {"max_len_a": 1, "max_len_b": 9}])
@torch.no_grad()
def test_a_limit_that_the_user_sets_is_kept(search, model):
    translator = Translator(model)
    task, search = translator.task(Pair("en", "de")), {"beam": 1, **search}
    job = DecodingJob(task, ["short", "long"], model_of(translator), search)
    found = job.decode(next(job.batches()), model_of(translator), torch.device("cpu"))
    assert [found[line, 0].is_cut for line in range(2)] == [False, True]
    assert len(found[1, 0].pieces) < 20


def validate(command):
    """The chrF, and how many warnings decoding gave. Each layer is gathered when it is called."""
    with mock.patch.object(line_parts.logger, "warning") as warning:
        return logged(command, 0)["valid"][0]["chrf"], warning.call_count


def test_sharded_validation_goes_past_the_first_limit_or_warns_once(model, ranks, tmp_path):
    def scores(name, search):
        start = f"--finetune-from-model {model}/checkpoint_last.pt --max-update 1 --lr 1e-30"
        scored = f"--eval-bleu --eval-bleu-args '{search}' --no-save"
        options = (PLUGIN, OURS, SAVERS, SETTINGS, start, scored)
        return ranks(2).run(validate, flags(model.parent / "out", tmp_path / name, *options))

    assert scores("growing", '{"beam": 1}') == [(100, 0), (100, 0)]
    # Once for the validation before the update, and once for that after it.
    assert [count for _, count in scores("fixed", '{"beam": 1, "max_len_b": 9}')] == [2, 0]
