"""`fsdp-mt import` of what `fsdp-mt export` has written."""

import functools

import pytest
import torch

from fairseq_plugins.checkpoints.reading import find_checkpoint
from fairseq_plugins.translator import Translator
from tests.support.checkpoints import read_checkpoint
from tests.support.imported import assert_near, decode, fsdp_mt, logits
from tests.support.runs import OURS, PLUGIN, flags, train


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
