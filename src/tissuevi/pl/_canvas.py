"""Draw one value per spot on the tissue."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, sqrt
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection
from matplotlib.figure import Figure
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from scipy import ndimage

from tissuevi.base import TissueModel
from tissuevi.data import (
    Data,
    Groups,
    members,
    read_array_indices,
    read_image,
    read_run_layout,
    spot_table,
)
from tissuevi.spatial import spot_spacing

PANEL_INCHES = 4.0
MAX_COLUMNS, MAX_ROWS = 4, 6
# More spots than this in a panel are too small to be seen as discs, and are drawn as pixels.
MAX_DISCS = 20_000
MAX_RASTER_SIDE = 1000
ALPHA_OVER_IMAGE = 0.55


class PaperFigure(Figure):
    """Saves with text that stays editable, and with sharp spots in a PDF or an SVG file."""

    def savefig(self, fname: Any, **kwargs: Any) -> None:
        if Path(str(kwargs.get("format", fname))).name.endswith(("pdf", "svg")):
            kwargs.setdefault("dpi", 300)
        with plt.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
            super().savefig(fname, **kwargs)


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
    inches = size[0] * n_columns, size[1] * n_rows
    figure = plt.figure(figsize=inches, layout="constrained", FigureClass=PaperFigure)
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

    def __init__(self, points: np.ndarray, spacing: float) -> None:
        self.points, self.diameter = points, 1.05 * spacing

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


class MapOptions(TypedDict, total=False):
    """What all maps take. See `domains`."""

    crop: Sequence[float] | None
    scale_bar: bool | float
    title: str | None


def _add_scale_bar(ax: Axes, microns_per_unit: float | None) -> None:
    """Of a round length, up to a quarter of the map's width."""
    room = abs(np.diff(ax.get_xlim())[0]) / 4 * (microns_per_unit or 1)
    length = max(n * 10 ** np.floor(np.log10(room / n)) for n in (1, 2, 5))
    label = f"{length:g} units" if microns_per_unit is None else f"{length:g} µm"
    label = f"{length / 1000:g} mm" if microns_per_unit and length >= 1000 else label
    size = length / (microns_per_unit or 1)
    bar = AnchoredSizeBar(
        ax.transData,
        size,
        label,
        "upper right",
        size_vertical=size / 30,
        frameon=False,
        sep=3,
        borderpad=0,
        bbox_to_anchor=(1, 0),
        bbox_transform=ax.transAxes,
    )
    ax.add_artist(bar)


@dataclass
class Canvas:
    """The sections of a tissue, and optionally the histology under them."""

    table: AnnData
    coordinates: np.ndarray
    sections: Groups
    image_key: str | bool = False
    crop: Sequence[float] | None = None
    scale_bar: bool | float = False
    title: str | None = None

    @classmethod
    def of(
        cls,
        data: Data,
        key: str,
        spatial_key: str | None,
        sample_key: str | None,
        image_key: str | bool = False,
        **options: Unpack[MapOptions],
    ) -> Self:
        """Keys left out are those with which the result `key` was made."""
        table = spot_table(data)
        coordinates, sections = read_run_layout(table, key, spatial_key, sample_key)
        return cls(table, coordinates[:, :2], sections, image_key, **options)

    @classmethod
    def of_model(cls, model: TissueModel, data: Data | None, **options: Unpack[MapOptions]) -> Self:
        """As `model` reads `data`."""
        tissue = model._tissue(data)
        return cls(
            spot_table(model._data(data)), tissue.coordinates[:, :2], tissue.sections, **options
        )

    def panel_size(self, margin: float = 1.0) -> tuple[float, float]:
        """In inches, shaped like the first section, with a `margin` for its key."""
        width, height = np.ptp(self._corners(self._shapes[0][1]), axis=0)
        return PANEL_INCHES + margin, PANEL_INCHES * float(np.clip(height / width, 0.35, 1.3)) + 0.3

    @cached_property
    def _shapes(self) -> list[tuple[np.ndarray, _Spots]]:
        shapes = []
        for spots in members(self.sections.codes):
            points = self.coordinates[spots]
            spacing, is_shown = spot_spacing(points), np.ones(len(spots), dtype=bool)
            if self.crop is not None:
                low, high = np.sort(np.reshape(self.crop, (2, 2))).T
                is_shown = ((points >= low - spacing) & (points <= high + spacing)).all(axis=1)
            shapes.append((spots[is_shown], _Spots(points[is_shown], spacing)))
        if not any(len(spots) for spots, _ in shapes):
            raise ValueError(
                f"No spot lies in crop={self.crop}, which is left, right, top, bottom."
            )
        return shapes

    def _corners(self, shape: _Spots) -> np.ndarray:
        if self.crop is not None:
            return np.reshape(self.crop, (2, 2)).T
        return np.quantile(shape.points, [0, 1], axis=0) + np.array([[-1], [1]]) * shape.diameter

    def _microns_per_unit(self, spots: np.ndarray, shape: _Spots) -> float | None:
        """As given, or known: Visium's spots lie 100 µm apart, and HD's bins name their size."""
        if self.scale_bar is not True:
            return self.scale_bar
        obs, step = self.table.obs.iloc[spots], shape.diameter / 1.05
        if size := re.match(r"s_(\d+)um_", str(next(iter(obs.index), ""))):
            return int(size[1]) / step
        indices = read_array_indices(obs)
        is_visium = indices is not None and len(obs) > 6 and np.ptp(indices.sum(axis=1) % 2) == 0
        return 100 / step if is_visium else None

    def draw(
        self, axes: list[Axes], values: np.ndarray, title: str, **style: Any
    ) -> ScalarMappable:
        """One section on each of `axes`. `values` are numbers, or spots × RGBA."""
        parts = zip(
            axes, self.sections.names, members(self.sections.codes), self._shapes, strict=True
        )
        for ax, name, own, (spots, shape) in parts:
            if self.image_key:
                key = None if self.image_key is True else self.image_key
                image, scale = read_image(self.table, own, name, key)
                height, width = np.array(image.shape[:2]) / scale
                ax.imshow(image, extent=(0, width, height, 0), origin="upper", cmap="gray")
                style = {"alpha": ALPHA_OVER_IMAGE, **style}
            drawn = shape.draw(ax, values[spots], **style)
            heading = title if self.title is None else self.title
            frame(ax, self._corners(shape), 0, ": ".join(filter(None, [_shortened(name), heading])))
            if self.scale_bar:
                _add_scale_bar(ax, self._microns_per_unit(spots, shape))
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
