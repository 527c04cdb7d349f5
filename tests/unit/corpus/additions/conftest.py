import shutil

import pytest

from tests.support.commands import REPO


@pytest.fixture
def out(tmp_path):
    """A released folder: en-de and de-en, validated on "a cat sat" and "the dog"."""
    return shutil.copytree(REPO / "tests/fixtures/data_format_1", tmp_path / "out")
