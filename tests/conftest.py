import functools
import os
import platform
import random
from pathlib import Path

import pytest
import torch

# It must come before the first import, for a failed assertion there to show its values.
pytest.register_assert_rewrite("tests.support")

from tests.support.ranks import Ranks  # noqa: E402
from tests.support.runs import preprocess, without_plugin  # noqa: E402

UNIT = Path(__file__).parent / "unit"

# As in the ranks. With more threads, pytest's workers spin for the cores that the others hold.
torch.set_num_threads(1)

# As an int8 export's README advises. CTranslate2 reads it once, and has MKL only on x86-64.
if platform.machine() == "x86_64":
    os.environ["CT2_USE_MKL"] = "1"


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses among the items
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(UNIT) and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.quick)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(tryfirst=True)  # before the fixtures
def pytest_runtest_setup():
    """Loading a model of CTranslate2 changes torch's threads too, and so the rounding."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(function)` runs it on two gloo ranks."""
    pools = []

    @functools.cache
    def get(size, backend="gloo"):
        pools.append(Ranks(size, backend))
        return pools[-1]

    yield get
    for pool in pools:
        pool.close()


@pytest.fixture(scope="session")
def stock():
    """A process that never loads the plugin. It may unpickle, as fairseq could before torch 2.6."""
    process = Ranks(1, env={"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1", "CUDA_VISIBLE_DEVICES": ""})
    yield lambda *args: process.run(without_plugin, *args)[0]
    process.close()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Parallel text in made-up languages: de reverses the words, and fr keeps their order."""
    folder, rng = tmp_path_factory.mktemp("corpus"), random.Random(0)
    sizes = {"train.en-de": 230, "train.en-fr": 75, "valid": 13, "test": 9}
    for prefix, size in sizes.items():
        rows = [rng.choices(range(20), k=rng.randint(2, 9)) for _ in range(size)]
        sides = {
            "en": [[f"e{word}" for word in row] for row in rows],
            "de": [[f"d{word}" for word in reversed(row)] for row in rows],
            "fr": [[f"f{word}" for word in row] for row in rows],
        }
        for language, lines in sides.items():
            if "-" not in prefix or language in prefix:
                text = "".join(" ".join(line) + "\n" for line in lines)
                (folder / f"{prefix}.{language}").write_text(text)
    return folder


@pytest.fixture(scope="session")
def data(corpus, stock, tmp_path_factory):
    """The corpus as stock `fairseq-preprocess` binarizes it, with dict.txt and langs.txt."""
    folder = tmp_path_factory.mktemp("data")
    words = [f"{initial}{word} 1\n" for initial in "edf" for word in range(20)]
    (folder / "dict.txt").write_text("".join(words))
    (folder / "langs.txt").write_text("en\nfr\nde\n")
    for target in ("de", "fr"):
        stock(
            preprocess,
            f"-s en -t {target} --trainpref {corpus}/train.en-{target} --validpref {corpus}/valid "
            f"--testpref {corpus}/test --srcdict {folder}/dict.txt --joined-dictionary "
            f"--destdir {folder}",
        )
    return folder


@pytest.fixture(scope="session")
def prepared(corpus, tmp_path_factory):
    """The corpus as `fsdp-mt prepare` writes it."""
    from fsdp_mt_cli.main import main

    folder = tmp_path_factory.mktemp("prepared") / "data"
    splits = [f"--{split}={corpus / split}" for split in ("train", "valid", "test")]
    main(["prepare", "--pairs=en-de,en-fr", *splits, "--vocab-size=400", f"--out={folder}"])
    return folder


@pytest.fixture
def here(prepared, tmp_path, monkeypatch):
    """An empty working directory, but for the prepared corpus as `data`."""
    (tmp_path / "data").symlink_to(prepared)
    monkeypatch.chdir(tmp_path)
    return tmp_path
