"""Plots of tissue domains."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from tissuevi import spatial
from tissuevi.data import Data, check_key, keys, members, positions_of, read_confidence
from tissuevi.tl import domain_composition

from ._canvas import MAX_COLUMNS, Canvas, MapOptions, as_text, one_or_all, panels
from ._colors import LEGEND_ROWS, Palette, chosen_colors, draw_legend, matched_colors, paint


def _is_measure(column: pd.Series) -> bool:
    """Whole numbers turn into floats beside NaN, and are still labels if they are few."""
    return column.dtype.kind == "f" and (column.nunique() > 100 or (column.dropna() % 1).any())


def _spread(values: np.ndarray) -> dict:
    return {"cmap": "viridis", "clim": np.nanquantile(values, [0.005, 0.995])}


def _draw_outlines(canvas: Canvas, axes: list[Axes], labels: pd.Categorical) -> None:
    for ax, spots in zip(axes, members(canvas.sections.codes), strict=True):
        shapes = spatial.outlines(canvas.coordinates[spots], labels.codes[spots]).values()
        rings = shapely.get_rings(shapely.get_parts(list(shapes)))
        lines = LineCollection(
            list(map(shapely.get_coordinates, rings)), colors="k", linewidths=0.5
        )
        ax.add_collection(lines, autolim=False)


def domains(
    adata: Data,
    key: str = keys.DOMAIN,
    *,
    reference_key: str | None = None,
    image_key: str | bool = False,
    highlight: str | Sequence[str] | None = None,
    outlines: bool = False,
    palette: Palette = None,
    spatial_key: str | None = None,
    sample_key: str | None = None,
    ax: Axes | None = None,
    **options: Unpack[MapOptions],
) -> Axes | list[Axes]:
    """Map the domains on the tissue, with y pointing down as in the image.

    Parameters
    ----------
    adata
        Gains `uns[key + "_colors"]` if it lacks them, as with scanpy's plots.
    key
        The `obs` column of domains. A column of measurements gets a colour bar.
    reference_key
        Another `obs` column of labels, drawn beside them in the colours of the matching domains.
    image_key
        Draw over each section's image in `uns["spatial"]`: its name, or `True` for the sharpest.
    highlight
        The domains to colour; the others are grey.
    outlines
        Draw the borders of the coloured domains.
    palette
        A list of colours, a colour for some of the domains by name, or a Matplotlib colour map.
        Later plots and reports keep it.
    spatial_key, sample_key
        The coordinates, and the sections, each of which gets a panel in shared colours. By default
        those with which the domains were found.
    ax
        Where to draw a single panel.
    **options
        `title`; `crop`, which is left, right, top and bottom in the coordinates' units; and
        `scale_bar`, the microns in one such unit, or `True`, which knows them for Visium.

    Returns
    -------
    matplotlib.axes.Axes
        Or a list of them if there are several panels.
    """
    canvas = Canvas.of(adata, key, spatial_key, sample_key, image_key, **options)
    obs = canvas.table.obs
    check_key("key", key, obs, "adata.obs")
    if _is_measure(obs[key]):
        return one_or_all(canvas.draw_maps(obs[[key]], "", _spread, ax))
    labels = pd.Categorical(obs[key])
    shown = [(key, labels, chosen_colors(adata, key, labels, palette))]
    if reference_key is not None:
        check_key("reference_key", reference_key, obs, "adata.obs")
        reference = pd.Categorical(obs[reference_key])
        shown.append((reference_key, reference, matched_colors(reference, *shown[0][1:])))
    if highlight is not None:
        names = list(map(str, highlight if pd.api.types.is_list_like(highlight) else [highlight]))
        kept = positions_of(names, labels.categories.astype(str), f"adata.obs[{key!r}]")
        shown[0] = (
            key,
            labels.set_categories(labels.categories[kept]),
            [shown[0][2][n] for n in kept],
        )

    n_panels = len(canvas.sections.names) * len(shown)
    n_columns = 2 if reference_key and n_panels <= 6 else MAX_COLUMNS
    n_labels = max(len(colors) for *_, colors in shown)
    axes = panels(n_panels, ax, n_columns, canvas.panel_size(margin=1 + n_labels // LEGEND_ROWS))
    for offset, (column, labels, colors) in enumerate(shown):
        own = axes[offset :: len(shown)]
        canvas.draw(own, paint(labels, colors), column)
        if outlines:
            _draw_outlines(canvas, own, labels)
        draw_legend(max(own, key=lambda ax: ax.get_position(original=True).x1), labels, colors)
    return one_or_all(axes)


def confidence(
    adata: Data,
    key: str = keys.DOMAIN,
    *,
    image_key: str | bool = False,
    spatial_key: str | None = None,
    sample_key: str | None = None,
    ax: Axes | None = None,
    **options: Unpack[MapOptions],
) -> Axes | list[Axes]:
    """Map the chance that a repeat agrees on each spot. The arguments are those of `domains`."""
    canvas = Canvas.of(adata, key, spatial_key, sample_key, image_key, **options)
    maps = pd.DataFrame({"confidence": read_confidence(canvas.table, key)}, canvas.table.obs_names)
    style = {"cmap": "viridis", "clim": (0, 1)}
    return one_or_all(canvas.draw_maps(maps, "chance that a repeat agrees", lambda _: style, ax))


def composition(
    adata: Data, key: str = keys.DOMAIN, sample_key: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw `tl.domain_composition` as one stacked bar per section, in the domains' colours."""
    shares = domain_composition(adata, key, sample_key)
    labels = pd.Categorical(shares.columns, shares.columns)
    colors = chosen_colors(adata, key, labels)
    height = 1 + max(0.3 * len(shares), 0.2 * min(len(colors), LEGEND_ROWS))
    (ax,) = panels(1, ax, size=(7, height))
    rows, starts = np.arange(len(shares)), shares.cumsum(axis=1) - shares
    for domain, color in zip(shares, colors, strict=True):
        ax.barh(rows, shares[domain], left=starts[domain], color=color)
    ax.set_yticks(rows, map(as_text, shares.index))
    ax.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel="share of spots")
    draw_legend(ax, labels, colors)
    return ax


def n_domains(adata: Data, key: str = keys.DOMAIN, *, ax: Axes | None = None) -> Axes:
    """Plot the stability of each number of domains, and mark the one chosen.

    Other peaks of the curve are counts worth trying. It is stored by `tl.spatial_domains` when
    that gets no count; a model's own is `model.stability_`.
    """
    if key + keys.STABILITY_SUFFIX not in adata.uns:
        raise KeyError(
            f"adata.uns has no {key + keys.STABILITY_SUFFIX!r}. Call tl.spatial_domains without "
            "n_domains first."
        )
    curve = adata.uns[key + keys.STABILITY_SUFFIX]
    counts, stability = np.asarray(curve["n_domains"]), np.asarray(curve["stability"])
    chosen = np.asarray(curve["chosen"], dtype=bool)
    (ax,) = panels(1, ax)
    ax.plot(counts, stability, marker="o")
    ax.plot(counts[chosen], stability[chosen], "o", markersize=14, fillstyle="none", label="chosen")
    ax.set(xlabel="number of domains", ylabel="agreement between mixtures (ARI)", xticks=counts)
    ax.legend(frameon=False)
    return ax
