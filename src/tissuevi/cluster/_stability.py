"""Choose the number of domains by how well independent mixtures agree."""

from collections.abc import Iterable

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from tissuevi._sparse import SparseMatrix

from ._consensus import DIMENSIONS, spatial_mixtures

N_STARTS = 16
PRICE_PER_DOMAIN = 0.03


def mean_agreement(labels: Tensor, n_clusters: int) -> float:
    """The mean adjusted Rand index over all pairs of columns of `labels`."""
    n_spots, n_runs = labels.shape
    indicators = F.one_hot(labels, n_clusters).flatten(1).float()
    tables = (indicators.T @ indicators).double().view(n_runs, n_clusters, n_runs, n_clusters)
    together = (tables * (tables - 1)).sum(dim=(1, 3))
    own = together.diagonal()
    chance = own[:, None] * own / (n_spots * (n_spots - 1))
    index = (together - chance) / ((own[:, None] + own) / 2 - chance).clamp(min=1e-9)
    return float(index[~torch.eye(n_runs, dtype=torch.bool, device=index.device)].mean())


def stability_curve(
    views: list[Tensor], counts: Iterable[int], neighbors: SparseMatrix, rng: Generator
) -> pd.Series:
    """For each count, the agreement among mixtures that differ in start, view and dimension."""
    curve = {}
    for count in counts:
        runs = [
            spatial_mixtures(view, n_dimensions, count, neighbors, rng, N_STARTS).max(dim=1).indices
            for view, n_dimensions in zip(views, DIMENSIONS, strict=True)
        ]
        curve[count] = mean_agreement(torch.cat(runs, dim=1), count)
    return pd.Series(curve, name="stability").rename_axis("n_domains")


def choose_count(stability: pd.Series) -> int:
    """The count at which the curve levels off: past it, a further domain does not pay its price."""
    return int((stability - PRICE_PER_DOMAIN * stability.index).idxmax())
