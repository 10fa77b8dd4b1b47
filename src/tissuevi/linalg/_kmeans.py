"""k-means on tensors, from many starts at once and with a private random generator."""

import torch
from torch import Generator, Tensor


def seed_partitions(
    points: Tensor, n_clusters: int, n_starts: int, rng: Generator, n_trials: int = 1
) -> Tensor:
    """Starts × spots: for each start, the nearest of `n_clusters` k-means++ seeds.

    Each seed is the best of `n_trials` draws, which finds small and distant groups more often.
    """
    norms, starts = points.square().sum(dim=1), torch.arange(n_starts, device=points.device)
    nearest = points.new_full((n_starts, len(points)), torch.inf)
    labels = torch.zeros_like(nearest, dtype=torch.long)
    odds = torch.ones_like(nearest)
    for cluster in range(n_clusters):
        cumulative, n_draws = odds.cumsum(dim=1), n_trials if cluster else 1
        draws = torch.rand(n_starts, n_draws, generator=rng).to(points) * cumulative[:, -1:]
        seeds = torch.searchsorted(cumulative, draws).flatten().clamp(max=len(points) - 1)
        distances = torch.addmm(norms + norms[seeds, None], points[seeds], points.T, alpha=-2)
        left = torch.minimum(distances.clamp_(min=0).view(n_starts, n_draws, -1), nearest[:, None])
        odds = left[starts, left.sum(dim=2).argmin(dim=1)]
        labels.masked_fill_(odds < nearest, cluster)
        nearest = odds
    return labels


def group_means(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and size of each label that occurs, in the labels' order."""
    _, dense, sizes = labels.unique(return_inverse=True, return_counts=True)
    sums = points.new_zeros(len(sizes), points.shape[1]).index_add_(0, dense, points)
    return sums / sizes[:, None], sizes


def kmeans(
    points: Tensor, n_clusters: int, n_steps: int, rng: Generator, n_trials: int = 1
) -> Tensor:
    """Labels from 0 without gaps; fewer than `n_clusters` if some cluster empties."""
    labels = seed_partitions(points, n_clusters, 1, rng, n_trials)[0]
    for _ in range(n_steps):
        centres, _ = group_means(points, labels)
        labels = torch.addmm(-centres.square().sum(dim=1) / 2, points, centres.T).argmax(dim=1)
    return labels.unique(return_inverse=True)[1]
