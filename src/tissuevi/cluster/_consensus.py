"""Domains on which many spatial mixtures agree.

A single mixture depends on its start and often spends clusters on outliers. An ensemble over
starts, smoothing scales and numbers of components does neither.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from tissuevi._sparse import SparseMatrix

from ._kmeans import group_means, kmeans, principal_axes, seed_partitions
from ._mixture import maximize

DIMENSIONS = (8, 12, 18)
# A multiple of 16 keeps the softmax vectorised.
N_STARTS = 32
N_STEPS = 20
RIDGE = 1e-3
# The weights of a spot's own evidence, of its neighbours' memberships (a mean-field Potts
# prior) and of the clusters' sizes.
EVIDENCE_WEIGHT = 0.5
NEIGHBOR_WEIGHT = 3.0
SIZE_WEIGHT = 0.5
MIN_GROUPS = 60
SKETCH_WIDTH = 256


def spatial_mixtures(
    points: Tensor,
    n_dimensions: int,
    n_clusters: int,
    neighbors: SparseMatrix,
    rng: Generator,
    n_starts: int = N_STARTS,
) -> Tensor:
    """Memberships, spots × clusters × starts, of mixtures that favour the neighbours' cluster."""
    mean, axes, spread = principal_axes(points, n_dimensions)
    scores = (points - mean) @ axes
    starts = seed_partitions(scores, n_clusters, n_starts, rng)
    memberships = F.one_hot(starts.T, n_clusters).to(points).mT.contiguous()
    whitened = scores / spread
    design = F.pad(whitened, (0, 1), value=1.0)
    for _ in range(N_STEPS):
        fit = maximize(whitened, memberships, RIDGE)
        intercepts = EVIDENCE_WEIGHT * fit.intercepts + SIZE_WEIGHT * fit.shares.log()
        weights = torch.cat([EVIDENCE_WEIGHT * fit.slopes, intercepts[:, None]], dim=1)
        logits = neighbors @ memberships.flatten(1)
        logits.addmm_(design, weights.permute(1, 2, 0).flatten(1), beta=NEIGHBOR_WEIGHT)
        # The floor keeps out denormal numbers, which slow the next products severalfold.
        memberships = logits.view_as(memberships).softmax(dim=1).clamp_(min=1e-12)
    return memberships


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


def consensus_labels(
    views: Sequence[Tensor], n_clusters: int, neighbors: SparseMatrix, rng: Generator
) -> Tensor:
    """Merge the spots that mixtures on all `views` of the embedding tend to put together."""
    votes = torch.cat(
        [
            spatial_mixtures(view, n_dimensions, n_clusters, neighbors, rng).flatten(1)
            for view in views
            for n_dimensions in DIMENSIONS
        ],
        dim=1,
    )
    # Linkage on groups of like-voted spots stands in for linkage on all pairs of spots.
    # A random projection keeps the distances between the votes, and is far quicker to group.
    sketch = votes @ torch.randn(votes.shape[1], SKETCH_WIDTH, generator=rng).to(votes)
    groups = kmeans(sketch, min(max(MIN_GROUPS, 3 * n_clusters), len(votes)), 4, rng)
    centres, sizes = group_means(votes, groups)
    similarity = (centres @ centres.T).cpu().double().numpy()
    merged = _average_linkage(similarity, sizes.cpu().numpy(), n_clusters)
    labels = torch.tensor(merged).to(groups)[groups]
    # Spots leave their group for the domain that they most often share a cluster with. That
    # undoes most of the luck in the grouping.
    moved = (votes @ group_means(votes, labels)[0].T).argmax(dim=1)
    return moved if len(moved.unique()) == len(labels.unique()) else labels
