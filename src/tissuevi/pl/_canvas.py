"""Draw one value per spot on the tissue."""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.colors import to_hex, to_rgba_array
from scanpy.plotting import palettes
from scipy.spatial import KDTree

from tissuevi import _constants as keys

PANEL_INCHES = 4.0
MAX_COLUMNS = 4
MISSING_COLOR = "lightgray"
_LEGEND_ROWS = 18


def as_text(name: object) -> str:
    """`name`, with nothing in it that Matplotlib would read as mathematics."""
    return str(name).replace("$", r"\$")


def panels(n_panels: int, ax: Axes | None = None, n_columns: int = MAX_COLUMNS) -> list[Axes]:
    """A new figure with `n_panels` axes, or the caller's own `ax`."""
    if ax is not None:
        if n_panels > 1:
            raise ValueError(f"This plot has {n_panels} panels, so it cannot go into one ax.")
        return [ax]
    n_columns = min(n_panels, n_columns)
    n_rows = -(-n_panels // n_columns)
    size = (1.25 * PANEL_INCHES * n_columns, PANEL_INCHES * n_rows)
    figure = plt.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(n_rows, n_columns, number + 1) for number in range(n_panels)]


def draw_spots(ax: Axes, coordinates: np.ndarray, title: str, **style: Any) -> EllipseCollection:
    """Discs that just cover the tissue at any figure size, with y pointing down as in images."""
    points = coordinates[:, :2]
    probes = points[:: max(1, len(points) // 2000)]
    # The third neighbour, since the nearest of scattered cells is much closer than their spacing.
    spacing = KDTree(points).query(probes, [min(4, len(points))])[0]
    diameter = 1.05 * float(np.median(spacing)) or 1.0
    spots = EllipseCollection(
        diameter,
        diameter,
        0,
        units="xy",
        offsets=points,
        offset_transform=ax.transData,
        linewidths=0,
        antialiased=len(points) < 50_000,
        rasterized=True,
        **style,
    )
    ax.add_collection(spots, autolim=False)
    (left, top), (right, bottom) = points.min(axis=0) - diameter, points.max(axis=0) + diameter
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal", title=as_text(title))
    ax.set_axis_off()
    return spots


def draw_maps(
    maps: pd.DataFrame,
    coordinates: np.ndarray,
    samples: np.ndarray,
    unit: str,
    style_for: Callable[[np.ndarray], dict[str, Any]],
    ax: Axes | None = None,
) -> list[Axes]:
    """A panel with a colour bar for each column of `maps` and each section."""
    n_sections = samples.max() + 1
    axes = panels(maps.shape[1] * n_sections, ax, n_sections if n_sections > 1 else MAX_COLUMNS)
    for number, panel in enumerate(axes):
        column, section = divmod(number, n_sections)
        values, spots = maps.iloc[:, column].to_numpy(), samples == section
        style = {"array": values[spots], **style_for(values)}
        drawn = draw_spots(panel, coordinates[spots], maps.columns[column], **style)
        panel.figure.colorbar(drawn, ax=panel, shrink=0.6, label=unit)
    return axes


def category_colors(adata: AnnData, key: str, labels: pd.Categorical) -> list[str]:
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
        [plt.Line2D([], [], marker="o", linestyle="", color=color) for color in colors],
        [as_text(name) for name in labels.categories],
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        ncols=max(1, -(-len(colors) // _LEGEND_ROWS)),
        frameon=False,
        fontsize="small",
        handletextpad=0,
        columnspacing=0.3,
    )
