"""Colours of categories, kept where scanpy keeps them."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba_array
from matplotlib.lines import Line2D
from scanpy.plotting import palettes

from tissuevi.data import Data, keys

from ._canvas import as_text

MISSING_COLOR = "lightgray"
LEGEND_ROWS = 18


def category_colors(adata: Data, key: str, labels: pd.Categorical) -> list[str]:
    """The colours in `uns[key + "_colors"]`, which are chosen and stored if there are too few."""
    n_colors = len(labels.categories)
    if len(adata.uns.get(key + keys.COLORS_SUFFIX, ())) >= n_colors:
        return list(adata.uns[key + keys.COLORS_SUFFIX][:n_colors])
    palette = palettes.default_20 if n_colors <= 20 else palettes.default_102
    colors = [to_hex(palette[number % len(palette)]) for number in range(n_colors)]
    if not adata.is_view:
        adata.uns[key + keys.COLORS_SUFFIX] = colors
    return colors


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
