"""The sentences that subwords are learnt from."""

import random

from fsdp_mt.corpus.preparation.subword_sample import quotas
from tests.support.data_folders import prepare, report, write


def test_the_temperature_gives_a_small_language_more_pieces(tmp_path):
    assert quotas({"en": 1600, "de": 100}, 1, 10**6) == {"en": 1600, "de": 100}
    assert quotas({"en": 1600, "de": 100}, 4, 300) == {"en": 200, "de": 100}
    rng = random.Random(0)

    def text(letters, count):
        words = ["".join(rng.choices(letters, k=5)) for _ in range(150)]
        return [" ".join(rng.choices(words, k=6)) for _ in range(count)]

    write(tmp_path, train_en=text("abcdefgh", 1000), train_de=text("ijklmnop", 1000))
    write(tmp_path, small_en=text("abcdefgh", 60), small_ru=text("бгджзилф", 60))
    tokens = []
    for temperature in (1, 5):
        options = ["--pairs=en-de,en-ru", "--vocab-size=500", f"--temperature={temperature}"]
        prepare(tmp_path, f"--train={tmp_path}/small", "--overwrite", *options)
        tokens.append(report(tmp_path)["splits"]["train"]["en-ru"]["tokens"]["ru"])
    assert tokens[1] < 0.8 * tokens[0]
