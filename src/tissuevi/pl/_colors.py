"""Paint categories, and draw their key."""

from collections.abc import Mapping, Sequence

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba_array
from matplotlib.lines import Line2D
from scipy.optimize import linear_sum_assignment

from tissuevi.data import Data, category_colors, distinct_colors, keys, positions_of

from ._canvas import as_text

MISSING_COLOR = "lightgray"
LEGEND_ROWS = 18

Palette = str | Sequence[str] | Mapping[str, str] | None


def chosen_colors(
    data: Data, key: str, labels: pd.Categorical, palette: Palette = None
) -> list[str]:
    """The colours in `uns[key + "_colors"]`. A `palette` replaces them, for later plots too."""
    names = labels.categories.astype(str)
    colors = list(category_colors(data, key, len(names)))
    if palette is None:
        return colors
    if isinstance(palette, str):
        shades = mpl.colormaps[palette]
        colors = list(
            shades(
                range(len(names)) if len(names) <= shades.N <= 20 else np.linspace(0, 1, len(names))
            )
        )
    elif isinstance(palette, Mapping):
        for position, color in zip(
            positions_of(list(map(str, palette)), names, "the labels"),
            palette.values(),
            strict=True,
        ):
            colors[position] = color
    elif len(colors := list(palette)[: len(names)]) < len(names):
        raise ValueError(
            f"The palette has {len(colors)} colours, and there are {len(names)} labels."
        )
    colors = list(map(to_hex, colors))
    if not data.is_view:
        data.uns[key + keys.COLORS_SUFFIX] = colors
    return colors


def matched_colors(
    reference: pd.Categorical, labels: pd.Categorical, colors: list[str]
) -> list[str]:
    """For each label of the `reference`, the colour of the domain that it matches, or a new one."""
    shared = np.zeros((len(reference.categories) + 1, len(colors) + 1))
    np.add.at(shared, (reference.codes, labels.codes), 1)
    pairs = zip(*linear_sum_assignment(shared[:-1, :-1], maximize=True), strict=True)
    matches = {row: colors[column] for row, column in pairs if shared[row, column]}
    spare = iter(distinct_colors(len(shared), colors))
    return [matches.get(row) or next(spare) for row in range(len(shared) - 1)]


def paint(labels: pd.Categorical, colors: list[str]) -> np.ndarray:
    """The colour of each item; grey without a label."""
    return to_rgba_array([*colors, MISSING_COLOR])[labels.codes]


def draw_legend(ax: Axes, labels: pd.Categorical, colors: list[str]) -> None:
    """The key to the colours, right of the axes."""
    ax.legend(
        [Line2D([], [], marker="o", linestyle="", color=color) for color in colors],
        [as_text(name) for name in labels.categories],
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        ncols=max(1, -(-len(colors) // LEGEND_ROWS)),
        frameon=False,
        fontsize="small",
        handletextpad=0,
        columnspacing=0.3,
    )
