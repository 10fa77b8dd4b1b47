"""Draw one value per spot on the tissue."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import ceil, sqrt
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection
from scipy import ndimage
from scipy.spatial import KDTree

from tissuevi.base import TissueModel
from tissuevi.data import Data, Groups, members, read_image, read_layout, run_setting, spot_table

PANEL_INCHES = 4.0
MAX_COLUMNS, MAX_ROWS = 4, 6
# More spots than this in a panel are too small to be seen as discs, and are drawn as pixels.
MAX_DISCS = 20_000
MAX_RASTER_SIDE = 1000
ALPHA_OVER_IMAGE = 0.55


def as_text(name: object) -> str:
    """`name`, with nothing in it that Matplotlib would read as mathematics."""
    return str(name).replace("$", r"\$")


def _shortened(name: str) -> str:
    return name if len(name) <= 32 else f"{name[:15]}…{name[-16:]}"


def panels(
    n_panels: int,
    ax: Axes | None = None,
    n_columns: int = MAX_COLUMNS,
    size: tuple[float, float] = (5, 4),
) -> list[Axes]:
    """A new figure with `n_panels` axes of `size` inches each, or the caller's own `ax`."""
    if ax is not None:
        if n_panels > 1:
            raise ValueError(f"This plot has {n_panels} panels, so it cannot go into one ax.")
        return [ax]
    n_columns = min(n_panels, n_columns)
    if n_panels > MAX_COLUMNS * MAX_ROWS:
        # A study of a hundred sections becomes a square sheet of smaller panels, in pairs.
        n_columns = 2 * ceil(sqrt(n_panels) / 2)
        size = size[0] * MAX_ROWS / n_columns, size[1] * MAX_ROWS / n_columns
    n_rows = -(-n_panels // n_columns)
    figure = plt.figure(figsize=(size[0] * n_columns, size[1] * n_rows), layout="constrained")
    return [figure.add_subplot(n_rows, n_columns, number + 1) for number in range(n_panels)]


def one_or_all(axes: list[Axes]) -> Axes | list[Axes]:
    """What a plot returns."""
    return axes[0] if len(axes) == 1 else axes


def frame(ax: Axes, points: np.ndarray, margin: float, title: str) -> None:
    """Show the points undistorted, with y pointing down as in images."""
    (left, top), (right, bottom) = points.min(axis=0) - margin, points.max(axis=0) + margin
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal", title=as_text(title))
    ax.set_axis_off()


class _Spots:
    """One section's spots, as discs that just cover the tissue or, if too many, as pixels."""

    def __init__(self, points: np.ndarray) -> None:
        tree = KDTree(points, balanced_tree=False, compact_nodes=False)
        # The third neighbour: the nearest of scattered cells is much closer than their spacing.
        spacing = tree.query(points[:: max(1, len(points) // 2000)], [min(4, len(points))])[0]
        self.points, self.diameter = points, 1.05 * float(np.median(spacing)) or 1.0

    @cached_property
    def _spot_at_pixel(self) -> np.ndarray:
        """-1 where there is none."""
        points = self.points
        side = max(self.diameter / 4, np.ptp(points, axis=0).max() / MAX_RASTER_SIDE)
        columns, rows = np.rint((points - points.min(axis=0)) / side).astype(int).T
        spot_at = np.full((rows.max() + 1, columns.max() + 1), -1)
        spot_at[rows, columns] = np.arange(len(points))
        distance, nearest = ndimage.distance_transform_edt(spot_at < 0, return_indices=True)
        return np.where(distance <= 0.7 * self.diameter / side + 0.5, spot_at[*nearest], -1)

    def draw(self, ax: Axes, values: np.ndarray, **style: Any) -> ScalarMappable:
        if len(values) > MAX_DISCS:
            bare = np.full_like(values[:1], np.nan if values.ndim == 1 else 0)
            image = np.concatenate([values, bare]).astype(np.float32)[self._spot_at_pixel]
            (left, top), (right, bottom) = self.points.min(axis=0), self.points.max(axis=0)
            return ax.imshow(image, extent=(left, right, bottom, top), origin="upper", **style)
        discs = EllipseCollection(
            self.diameter,
            self.diameter,
            0,
            units="xy",
            offsets=self.points,
            offset_transform=ax.transData,
            linewidths=0,
            rasterized=True,
            **{"array" if values.ndim == 1 else "facecolors": values, **style},
        )
        ax.add_collection(discs, autolim=False)
        return discs


@dataclass
class Canvas:
    """The sections of a tissue, and optionally the histology under them."""

    table: AnnData
    coordinates: np.ndarray
    sections: Groups
    image_key: str | bool = False

    @classmethod
    def of(
        cls,
        data: Data,
        key: str,
        spatial_key: str | None,
        sample_key: str | None,
        image_key: str | bool = False,
    ) -> Self:
        """Keys left out are those with which the result `key` was made."""
        table = spot_table(data)
        spatial_key = spatial_key or run_setting(table, key, "spatial_key")
        sample_key = sample_key or run_setting(table, key, "sample_key")
        coordinates, sections = read_layout(table, spatial_key, sample_key)
        return cls(table, coordinates[:, :2], sections, image_key)

    @classmethod
    def of_model(cls, model: TissueModel, data: Data | None) -> Self:
        """As `model` reads `data`."""
        tissue = model._tissue(data)
        return cls(spot_table(model._data(data)), tissue.coordinates[:, :2], tissue.sections)

    def panel_size(self, margin: float = 1.0) -> tuple[float, float]:
        """In inches, shaped like the first section, with a `margin` for its key."""
        width, height = np.ptp(self._shapes[0][1].points, axis=0) + self._shapes[0][1].diameter
        return PANEL_INCHES + margin, PANEL_INCHES * float(np.clip(height / width, 0.35, 1.3)) + 0.3

    @cached_property
    def _shapes(self) -> list[tuple[np.ndarray, _Spots]]:
        return [(spots, _Spots(self.coordinates[spots])) for spots in members(self.sections.codes)]

    def draw(
        self, axes: list[Axes], values: np.ndarray, title: str, **style: Any
    ) -> ScalarMappable:
        """One section on each of `axes`. `values` are numbers, or spots × RGBA."""
        for ax, name, (spots, shape) in zip(axes, self.sections.names, self._shapes, strict=True):
            if self.image_key:
                key = None if self.image_key is True else self.image_key
                image, scale = read_image(self.table, spots, name, key)
                height, width = np.array(image.shape[:2]) / scale
                ax.imshow(image, extent=(0, width, height, 0), origin="upper", cmap="gray")
                style = {"alpha": ALPHA_OVER_IMAGE, **style}
            drawn = shape.draw(ax, values[spots], **style)
            frame(
                ax, shape.points, shape.diameter, f"{_shortened(name)}: {title}" if name else title
            )
        return drawn

    def draw_maps(
        self,
        maps: pd.DataFrame,
        unit: str,
        style_for: Callable[[np.ndarray], dict[str, Any]],
        ax: Axes | None = None,
    ) -> list[Axes]:
        """A panel for each column of `maps` and each section, on one colour scale per column."""
        n_sections = len(self.sections.names)
        n_columns = n_sections if 1 < n_sections <= MAX_COLUMNS else MAX_COLUMNS
        axes = panels(maps.shape[1] * n_sections, ax, n_columns, self.panel_size())
        for number, (title, column) in enumerate(maps.items()):
            own, values = axes[number * n_sections :][:n_sections], column.to_numpy(float)
            drawn = self.draw(own, values, str(title), **style_for(values))
            own[-1].figure.colorbar(drawn, ax=own[-1], shrink=0.6, label=unit)
        return axes
