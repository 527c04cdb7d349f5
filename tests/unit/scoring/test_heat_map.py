"""The heat map has each direction's figure in its place, and labels that can be read."""

import itertools

import pytest

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.scoring.heat_map import heat_map

CODES = [f"l{number:02}_Latn" for number in range(60)]


def cells(figure):
    """The value at each pair of labels."""
    return {
        (row.get_text(), column.get_text()): value
        for axes in figure.axes[:-1]
        for row, values in zip(axes.get_yticklabels(), axes.images[0].get_array(), strict=True)
        for column, value in zip(axes.get_xticklabels(), values.tolist(), strict=True)
        if value is not None
    }


def test_a_comparison_shows_differences_and_leaves_unknown_figures_blank():
    def row(own, other):
        return {"wrong_language": own, "against": {"wrong_language": other}}

    rows = {Pair("a", "b"): row(0.5, 0.25), Pair("b", "c"): row(None, None)}
    rows[Pair("c", "a")] = row(0, 0.5)
    figure = heat_map(rows, "wrong_language", [r"$\new$", "old"])
    assert cells(figure) == {("a", "b"): 25, ("c", "a"): -50}
    assert [text.get_text() for text in figure.axes[0].texts] == ["+25.0", "-50.0"]
    figure.draw_without_rendering()  # which fails if the path is taken for a formula


def test_directions_through_one_language_are_drawn_in_bands():
    rows = {Pair(code, "en"): {"chrf": -n} for n, code in enumerate(CODES)}
    rows |= {Pair("en", code): {"chrf": n} for n, code in enumerate(CODES)}
    figure = heat_map(rows, "chrf", ["model"])
    assert cells(figure) == {
        (side, code): sign * n
        for side, sign in (("from en", 1), ("into en", -1))
        for n, code in enumerate(CODES)
    }
    assert max(figure.get_size_inches()) < 12


@pytest.mark.parametrize(
    "pairs",
    [
        list(itertools.permutations(CODES[:12], 2)),
        list(itertools.pairwise(CODES)),
        [("en", code) for code in CODES],
    ],
    ids=["matrix", "large matrix", "bands"],
)
def test_no_two_texts_overlap(pairs):
    figure = heat_map({Pair(*pair): {"chrf": 100.0} for pair in pairs}, "chrf", ["model"])
    figure.draw_without_rendering()
    texts = list(figure.texts)
    for axes in figure.axes[:-1]:
        texts += [*axes.texts, *axes.get_xticklabels(), *axes.get_yticklabels()]
    boxes = [text.get_window_extent() for text in texts]
    assert len(boxes) > 100
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
