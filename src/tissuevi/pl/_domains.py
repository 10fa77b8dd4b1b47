"""Plots of tissue domains."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from tissuevi.data import Data, check_key, keys, read_confidence
from tissuevi.tl import domain_composition

from ._canvas import MAX_COLUMNS, Canvas, as_text, one_or_all, panels
from ._colors import LEGEND_ROWS, category_colors, draw_legend, paint


def domains(
    adata: Data,
    key: str = keys.DOMAIN,
    *,
    reference_key: str | None = None,
    image_key: str | bool = False,
    spatial_key: str | None = None,
    sample_key: str | None = None,
    ax: Axes | None = None,
) -> Axes | list[Axes]:
    """Map the domains on the tissue, with y pointing down as in the image.

    Parameters
    ----------
    adata
        Gains `uns[key + "_colors"]` if it lacks them, as with scanpy's plots.
    key
        The `obs` column of domains.
    reference_key
        Another `obs` column of labels, drawn beside them.
    image_key
        Draw over each section's image in `uns["spatial"]`: its name, or `True` for the sharpest.
    spatial_key, sample_key
        The coordinates, and the sections, each of which gets a panel in shared colours. By default
        those that `tl.spatial_domains` was given.
    ax
        Where to draw a single panel.

    Returns
    -------
    matplotlib.axes.Axes
        Or a list of them if there are several panels.
    """
    canvas = Canvas.of(adata, key, spatial_key, sample_key, image_key)
    columns = {"key": key} | ({} if reference_key is None else {"reference_key": reference_key})
    for argument, column in columns.items():
        check_key(argument, column, canvas.table.obs, "adata.obs")
    n_panels = len(canvas.sections.names) * len(columns)
    n_columns = 2 if reference_key and n_panels <= 6 else MAX_COLUMNS
    n_labels = max(canvas.table.obs[column].nunique() for column in columns.values())
    axes = panels(n_panels, ax, n_columns, canvas.panel_size(margin=1 + n_labels // LEGEND_ROWS))
    for offset, column in enumerate(columns.values()):
        labels, own = pd.Categorical(canvas.table.obs[column]), axes[offset :: len(columns)]
        colors = category_colors(adata, column, labels)
        canvas.draw(own, paint(labels, colors), column)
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
) -> Axes | list[Axes]:
    """Map the chance that a repeat agrees on each spot. The arguments are those of `domains`."""
    canvas = Canvas.of(adata, key, spatial_key, sample_key, image_key)
    maps = pd.DataFrame({"confidence": read_confidence(canvas.table, key)}, canvas.table.obs_names)
    style = {"cmap": "viridis", "clim": (0, 1)}
    return one_or_all(canvas.draw_maps(maps, "chance that a repeat agrees", lambda _: style, ax))


def composition(
    adata: Data, key: str = keys.DOMAIN, sample_key: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw `tl.domain_composition` as one stacked bar per section, in the domains' colours."""
    shares = domain_composition(adata, key, sample_key)
    labels = pd.Categorical(shares.columns, shares.columns)
    colors = category_colors(adata, key, labels)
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
