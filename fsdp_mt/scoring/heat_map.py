"""Draws one figure of every direction. matplotlib is optional, so it is imported on use."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import OptionError
from fsdp_mt.scoring.score_tables import TITLES, Figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HEAT_MAP_FORMATS = (".png", ".pdf", ".svg")

_BAND = 25  # languages in each band of a map whose directions all have one language
_MOST_NUMBERED = 40  # languages along a side, up to which a cell has room for its number
_LARGE_CELL, _SMALL_CELL = 0.45, 0.16  # inches; the small one is as high as a label


class _Grid(NamedTuple):
    rows: list[str]
    columns: list[str]
    values: list[list[float]]  # NaN where there is no direction


def require_matplotlib() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise OptionError(
            "--heat-map needs matplotlib. Install it with `pip install matplotlib`, or as "
            "fsdp-mt's extra [plot]."
        )


def write_heat_map(
    path: Path, rows: Mapping[Pair, Figures], key: str, models: Sequence[str]
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    heat_map(rows, key, models).savefig(path, dpi=150, bbox_inches="tight")


def heat_map(rows: Mapping[Pair, Figures], key: str, models: Sequence[str]) -> "Figure":
    """The figure `key` of one model, or its difference between two."""
    from matplotlib import colormaps, colors
    from matplotlib.figure import Figure

    values = {pair: _value(row, key) for pair, row in rows.items()}
    known = [value for value in values.values() if not math.isnan(value)]
    top = max(map(abs, known), default=0) or 1
    is_difference = len(models) > 1
    style = {
        "cmap": colormaps["RdBu" if is_difference else "viridis"].with_extremes(bad="0.85"),
        "norm": colors.Normalize(-top if is_difference else 0, top),
    }
    bands = _bands(values)
    grids = bands or [_matrix(values)]
    height, width = len(grids[0].rows), len(grids[0].columns)
    is_numbered = max(height, width) <= _MOST_NUMBERED
    cell = _LARGE_CELL if is_numbered else _SMALL_CELL
    # Each grid has a fixed size and place, and saving crops the figure to what is drawn.
    gap = 0.4 + 0.08 * max(len(label) for grid in grids for label in grid.columns)
    step = height * cell + gap
    size = width * cell, len(grids) * step
    figure = Figure(size)
    number_format = ("+" if is_difference else "") + (".2f" if key == "length_ratio" else ".1f")
    for number, grid in enumerate(grids, 1):
        place = 1 - number * step / size[1], len(grid.columns) / width, height * cell / size[1]
        axes = figure.add_axes((0, *place))
        image = _draw(axes, grid, style, number_format if is_numbered else None)
        if not bands:
            axes.set(xlabel="target", ylabel="source")
    unit = " (%)" if key == "wrong_language" else ""
    title = f"{TITLES[key]}{unit} of {' minus '.join(models)}"
    figure.suptitle(title, x=0, y=1 + 0.3 / size[1], ha="left", va="bottom", parse_math=False)
    bar = min(max(size[1] - gap, 1.5), 6) / size[1]
    left = 1 + (0.2 if is_numbered else gap) / size[0]
    figure.colorbar(image, figure.add_axes((left, 1 - gap / size[1] - bar, 0.15 / size[0], bar)))
    return figure


def _value(row: Figures, key: str) -> float:
    if row[key] is None:
        return math.nan
    value = row[key] - row["against"][key] if "against" in row else row[key]
    return 100 * value if key == "wrong_language" else value


def _matrix(values: Mapping[Pair, float]) -> _Grid:
    sources, targets = (sorted({pair[side] for pair in values}) for side in (0, 1))
    cells = [[values.get(Pair(row, column), math.nan) for column in targets] for row in sources]
    return _Grid(sources, targets, cells)


def _bands(values: Mapping[Pair, float]) -> list[_Grid]:
    """If one language is in every direction, a matrix would be one long strip, or nearly empty."""
    hub = next((code for code in next(iter(values)) if all(code in pair for pair in values)), None)
    if hub is None:
        return []
    sides: dict[str, dict[str, float]] = {}
    for (source, target), value in sorted(values.items(), key=lambda item: item[0].source != hub):
        word, other = ("from", target) if source == hub else ("into", source)
        sides.setdefault(f"{word} {hub}", {})[other] = value
    others = sorted({code for side in sides.values() for code in side})
    parts = (others[start : start + _BAND] for start in range(0, len(others), _BAND))
    return [
        _Grid(list(sides), part, [[side.get(c, math.nan) for c in part] for side in sides.values()])
        for part in parts
    ]


def _draw(axes: Any, grid: _Grid, style: dict[str, Any], number_format: str | None) -> Any:
    image = axes.imshow(grid.values, aspect="auto", interpolation="nearest", **style)
    axes.set_xticks(range(len(grid.columns)), grid.columns, rotation=90)
    axes.set_yticks(range(len(grid.rows)), grid.rows)
    axes.xaxis.set_label_position("top")
    is_large = number_format is None  # then the eye needs labels on every side
    axes.tick_params(
        length=0, labelsize=8, labeltop=True, labelbottom=is_large, labelright=is_large
    )
    for y, row in enumerate([] if is_large else grid.values):
        for x, value in enumerate(row):
            if not math.isnan(value):
                red, green, blue, _ = style["cmap"](style["norm"](value))
                color = "black" if 0.3 * red + 0.6 * green + 0.1 * blue > 0.5 else "white"
                text = f"{value:{number_format}}"
                axes.text(x, y, text, ha="center", va="center", size=8, color=color)
    return image
