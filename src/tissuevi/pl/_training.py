"""Plots of what a model has learned, and how."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm
from matplotlib.ticker import MaxNLocator

from tissuevi.base import TissueModel
from tissuevi.data import Data, check_count
from tissuevi.gaaest import GAAEST

from ._canvas import Canvas, frame, panels


def training(model: TissueModel) -> list[Axes]:
    """Plot each loss of either model by epoch, with that of any held-out spots or genes."""
    model._require_trained()
    curves: dict[str, dict[str, np.ndarray]] = {}
    for name, table in model.history.items():
        name = "train_loss_validation" if name == "validation_loss" else name
        part = "validation" if name.endswith("_validation") else "train"
        curves.setdefault(name.removesuffix(f"_{part}"), {})[part] = table.to_numpy()[:, 0]
    if "elbo" in curves:
        del curves["train_loss"]  # The same curve.
    axes = panels(len(curves), n_columns=len(curves), size=(2.8, 2.6))
    for ax, (name, parts) in zip(axes, curves.items(), strict=True):
        for part, values in parts.items():
            ax.plot(np.arange(1, len(values) + 1), values, marker=".", markersize=3, label=part)
        ax.set(title=name, xlabel="epoch")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if len(parts) > 1:
            ax.legend(frameon=False)
    return axes


def attention(
    model: GAAEST,
    spot: int | None = None,
    n_spots: int = 400,
    adata: Data | None = None,
    *,
    layer: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw the attention around one spot. The half of an edge next to a spot is what it hears.

    Parameters
    ----------
    model
        A trained GAAEST.
    spot
        The row of the spot at the centre. By default the middle of the first section.
    n_spots
        How many of the nearest spots to draw.
    adata, layer
        See `GAAEST.get_attention`.
    ax
        Where to draw.
    """
    canvas = Canvas.of_model(model, adata)
    points, sections = canvas.coordinates, canvas.sections.codes
    check_count("n_spots", n_spots, minimum=2)
    check_count("spot", spot or 0, minimum=0, maximum=len(points) - 1)
    shares = model.get_attention(adata, layer=layer)
    # Where spots are pooled, one spot of each pool speaks for it.
    speakers = np.flatnonzero((shares.diagonal() > 0) & (sections == sections[spot or 0]))
    centre = np.median(points[speakers], axis=0) if spot is None else points[spot]
    shown = speakers[np.linalg.norm(points[speakers] - centre, axis=1).argsort()[:n_spots]]

    edges = shares[shown].tocoo()
    is_link = edges.col != shown[edges.row]
    rows, columns, values = (part[is_link] for part in (edges.row, edges.col, edges.data))
    folds = np.log2(values * np.bincount(rows)[rows] / np.bincount(rows, values)[rows] + 1e-9)
    starts = points[shown[rows]]
    lines = LineCollection(
        np.stack([starts, (starts + points[columns]) / 2], axis=1),  # type: ignore[arg-type]
        array=folds,
        cmap="coolwarm",
        norm=CenteredNorm(halfrange=np.quantile(np.abs(folds), 0.98) or 1.0),
    )
    (ax,) = panels(1, ax)
    ax.add_collection(lines)
    x, y = points[shown].T
    ax.scatter(x, y, s=min(4, 1600 / len(shown)), color="black", linewidths=0, zorder=3)
    frame(ax, points[shown], 0.03 * np.ptp(points[shown], axis=0).max(), "attention")
    ax.figure.colorbar(lines, ax=ax, shrink=0.6, label="log2 fold over the average neighbour")
    return ax
