"""Domains on which many spatial mixtures agree.

A single mixture depends on its start and often spends clusters on outliers. An ensemble over
starts, smoothing scales and numbers of components does neither.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from tissuevi._sparse import SparseMatrix

from ._kmeans import kmeans
from ._potts import spatial_mixtures

DIMENSIONS = (8, 12, 18)
# A multiple of 16 keeps the softmax vectorised.
N_STARTS = 32
MIN_GROUPS = 60
SKETCH_WIDTH = 256
# A cluster is a crumb below both this size and this share of the mean size.
CRUMB_SPOTS, CRUMB_SHARE = 10, 0.05


def _average_linkage(similarity: np.ndarray, sizes: np.ndarray, n_clusters: int) -> np.ndarray:
    """Merge groups of spots by mean similarity. SciPy's linkage cannot weigh them by size."""
    owner = np.arange(len(sizes))
    np.fill_diagonal(similarity, -np.inf)
    for _ in range(len(sizes) - n_clusters):
        pair = list(np.unravel_index(similarity.argmax(), similarity.shape))
        kept, gone = pair
        similarity[kept] = similarity[:, kept] = np.average(similarity[pair], 0, sizes[pair])
        similarity[gone] = similarity[:, gone] = -np.inf
        sizes[kept] += sizes[gone]
        owner[owner == gone] = kept
    return np.unique(owner, return_inverse=True)[1]


def ensemble_votes(
    views: Sequence[Tensor], n_clusters: int, neighbors: SparseMatrix, rng: Generator
) -> Tensor:
    """The memberships of mixtures on all `views` of the embedding, side by side."""
    mixtures = [
        spatial_mixtures(view, n_dimensions, n_clusters, neighbors, rng, N_STARTS).flatten(1)
        for view in views
        for n_dimensions in DIMENSIONS
    ]
    return torch.cat(mixtures, dim=1)


class Consensus:
    """Merges the spots that the mixtures tend to put together, into at most `n_clusters` domains.

    Smoothing makes bands along borders and halos around odd cells, on which mixtures spend
    clusters. To `diffuse` the votes as well makes what is thinner than the smoothing merge first.
    """

    def __init__(
        self, votes: Tensor, n_clusters: int, diffuse: Callable[[Tensor], Tensor], rng: Generator
    ) -> None:
        self._votes, self._diffuse = votes, diffuse
        # A random projection keeps the distances between the votes, and is far quicker to group.
        sketch = diffuse(votes @ torch.randn(votes.shape[1], SKETCH_WIDTH, generator=rng).to(votes))
        # Linkage on groups of like-voted spots stands in for linkage on all pairs of spots.
        self._groups = kmeans(sketch, min(max(MIN_GROUPS, 3 * n_clusters), len(votes)), 4, rng)
        centres = self._mean_votes(self._groups)
        self._similarity = (centres @ centres.T).cpu().double().numpy()

    def _mean_votes(self, labels: Tensor) -> Tensor:
        weights = self._diffuse(F.one_hot(labels).to(self._votes))
        return weights.T @ self._votes / weights.sum(dim=0)[:, None]

    def cut(self, n_clusters: int) -> Tensor:
        """Each spot's domain."""
        sizes = self._groups.bincount().cpu().numpy()
        crumb = min(CRUMB_SPOTS, CRUMB_SHARE * sizes.sum() / n_clusters)
        # Outliers merge last, and would take the places of domains. So they do not count.
        for n_branches in range(min(n_clusters, len(sizes)), len(sizes) + 1):
            merged = _average_linkage(self._similarity.copy(), sizes.copy(), n_branches)
            totals = np.bincount(merged, sizes)
            if np.sum(totals >= crumb) >= n_clusters:
                break
        labels = torch.tensor(merged).to(self._groups)[self._groups]
        centres = self._mean_votes(labels)[np.argsort(-totals, kind="stable")[:n_clusters]]
        # Spots leave their group for the domain that they most often share a cluster with. That
        # undoes most of the luck in the grouping.
        moved = self._diffuse(self._votes @ centres.T).argmax(dim=1)
        if len(moved.unique()) == len(centres):
            return moved
        merged = _average_linkage(self._similarity.copy(), sizes, n_clusters)
        return torch.tensor(merged).to(self._groups)[self._groups]
