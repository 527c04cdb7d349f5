"""Decoding with fairseq's own translation tasks."""

import pytest

from tests.support.runs import PLUGIN, STOCK, flags, train
from tests.support.stock_commands import generate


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


@pytest.mark.parametrize(
    "task",
    [
        "translation_multi_simple_epoch --lang-pairs en-de,en-fr",  # its options are a Namespace
        "translation",  # and these a node of the config
    ],
)
def test_the_shards_of_generate_have_each_line_once(task, model, data, ranks, tmp_path):
    for path in data.glob("test.en-de.*"):
        (tmp_path / path.name).symlink_to(path)
    tokens = "__en__ 1\n__fr__ 1\n__de__ 1\n" * (task == "translation")
    for language in ("en", "de"):
        (tmp_path / f"dict.{language}.txt").write_text((data / "dict.txt").read_text() + tokens)

    def shard(more):
        command = f"{tmp_path} --task {task} --path {model} -s en -t de {more}"
        return ranks(1).run(generate, command)[0]

    first = shard("--num-shards 2 --batch-size 2")
    second = shard("--num-shards 2 --shard-id 1 --batch-size 9")
    assert (sorted(first), sorted(second)) == ([0, 2, 4, 6, 8], [1, 3, 5, 7])
    assert first | second == shard("")
