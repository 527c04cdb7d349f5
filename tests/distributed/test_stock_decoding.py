"""Decoding with fairseq's own translation tasks."""

import pytest

from tests.support.runs import PLUGIN, STOCK, flags, train


@pytest.fixture(scope="module")
def model(data, ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    ranks(1).run(train, flags(data, folder, PLUGIN, STOCK, "--max-update 1 --disable-validation"))
    return folder / "checkpoint_last.pt"


def translate_freely_and_with_one_word(model, data):
    from fairseq.models.transformer import TransformerModel

    hub = TransformerModel.from_pretrained(
        str(model.parent), model.name, str(data), source_lang="en", target_lang="de"
    )

    def allowed(number, tokens):
        words = ("d7", "</s>") if len(tokens) > 1 else ("__de__",)
        return [hub.tgt_dict.index(word) for word in words]

    return [
        hub.translate("e1 e2", beam=1, min_len=4, max_len_b=4, **more).replace("__de__", "").split()
        for more in ({}, {"prefix_allowed_tokens_fn": allowed})
    ]


def test_the_hub_interface_translates_and_heeds_allowed_prefixes(model, data, ranks):
    ((free, constrained),) = ranks(1).run(translate_freely_and_with_one_word, model, data)
    assert free != constrained == ["d7"] * 3
