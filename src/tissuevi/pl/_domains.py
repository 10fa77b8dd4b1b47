"""Plots of tissue domains."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from tissuevi import _constants as keys
from tissuevi._checks import check_key
from tissuevi._inputs import read_coordinates, read_samples

from ._canvas import MAX_COLUMNS, category_colors, draw_legend, draw_spots, paint, panels


def domains(
    adata: AnnData,
    key: str = keys.DOMAIN,
    *,
    reference_key: str | None = None,
    spatial_key: str = keys.SPATIAL,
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
    spatial_key
        The coordinates in `obsm`.
    sample_key
        The `obs` column that names the sections; each gets a panel, in shared colours.
    ax
        Where to draw a single panel.

    Returns
    -------
    The axes, or a list of them if there are several panels.
    """
    check_key("key", key, adata.obs, "adata.obs")
    if reference_key is not None:
        check_key("reference_key", reference_key, adata.obs, "adata.obs")
    columns = [key] if reference_key is None else [key, reference_key]
    coordinates, samples = read_coordinates(adata, spatial_key), read_samples(adata, sample_key)
    n_sections = samples.max() + 1
    axes = panels(n_sections * len(columns), ax, 2 if reference_key else MAX_COLUMNS)

    for offset, column in enumerate(columns):
        labels = pd.Categorical(adata.obs[column])
        colors = category_colors(adata, column, labels)
        for section, panel in enumerate(axes[offset :: len(columns)]):
            spots = np.flatnonzero(samples == section)
            name = "" if sample_key is None else f"{adata.obs[sample_key].iloc[spots[0]]}: "
            fill = paint(labels[spots], colors)
            draw_spots(panel, coordinates[spots], name + column, facecolors=fill)
        draw_legend(panel, labels, colors)
    return axes[0] if len(axes) == 1 else axes


def n_domains(adata: AnnData, key: str = keys.DOMAIN, *, ax: Axes | None = None) -> Axes:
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
