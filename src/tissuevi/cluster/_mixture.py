"""Gaussian mixtures whose components share one covariance: mclust's model EEE.

All functions take whitened points. The shared covariance is then the identity minus the
scatter of the means, which spares a pass over the points.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import cut_tree, ward
from torch import Generator, Tensor

from ._kmeans import group_means

# As in mclust: the relative change of the log-likelihood that ends EM, and the spots in its tree.
TOLERANCE = 1e-5
MAX_TREE_SPOTS = 2000
_MAX_STEPS = 2000


class Mixtures(NamedTuple):
    """Several mixtures at once. A point's log density is linear, up to a term that all share."""

    slopes: Tensor  # mixtures × dimensions × clusters
    intercepts: Tensor  # mixtures × clusters
    shares: Tensor  # mixtures × clusters
    covariance: Tensor  # mixtures × dimensions × dimensions


def maximize(points: Tensor, memberships: Tensor, ridge: float) -> Mixtures:
    """The M step, for `memberships` of shape spots × clusters × mixtures."""
    n_spots, n_clusters, n_mixtures = memberships.shape
    sizes = memberships.sum(dim=0).T.clamp(min=1e-6)
    sums = (points.T @ memberships.reshape(n_spots, -1)).view(-1, n_clusters, n_mixtures)
    means, shares = sums.permute(2, 0, 1) / sizes[:, None], sizes / n_spots
    total = (1 + ridge) * torch.eye(points.shape[1], dtype=points.dtype, device=points.device)
    covariance = total - (means * shares[:, None]) @ means.mT
    slopes = torch.linalg.solve_ex(covariance, means).result  # `solve` waits for a GPU.
    return Mixtures(slopes, -(slopes * means).sum(dim=1) / 2, shares, covariance)


def discriminant(points: Tensor, memberships: Tensor) -> tuple[Tensor, Tensor, float]:
    """The slopes and intercepts of one mixture's log posterior, and its log-likelihood."""
    fit = maximize(points, memberships[:, :, None], ridge=1e-10)
    slopes, intercepts = fit.slopes[0], fit.intercepts[0] + fit.shares[0].log()
    covariance = fit.covariance[0]
    shared = points.shape[1] * math.log(2 * math.pi) + covariance.logdet()
    shared += covariance.inverse().trace()
    linear = torch.addmm(intercepts, points, slopes).logsumexp(dim=1)
    return slopes, intercepts, float(linear.sum() - len(points) * shared / 2)


def fit_mixture(points: Tensor, memberships: Tensor, spread: Tensor) -> tuple[Tensor, float]:
    """Run EM from `memberships`. Returns the final ones and the log-likelihood.

    `spread` is what the points were divided by: the stopping rule is relative, so it needs the
    log-likelihood in the original units.
    """
    previous = -math.inf
    for _ in range(_MAX_STEPS):
        slopes, intercepts, log_likelihood = discriminant(points, memberships)
        log_likelihood -= len(points) * float(spread.log().sum())
        memberships = torch.addmm(intercepts, points, slopes).softmax(dim=1)
        if abs(log_likelihood - previous) <= TOLERANCE * (1 + abs(log_likelihood)):
            break
        previous = log_likelihood
    return memberships, log_likelihood


def ward_start(points: Tensor, n_clusters: int, rng: Generator) -> Tensor:
    """One-hot memberships from Ward's tree on a sample; other spots join the nearest cluster."""
    sample = points[torch.randperm(len(points), generator=rng)[:MAX_TREE_SPOTS]]
    tree_labels = torch.tensor(cut_tree(ward(sample.cpu().numpy()), n_clusters)[:, 0]).to(
        points.device
    )
    centres, _ = group_means(sample, tree_labels)
    return F.one_hot(torch.cdist(points, centres).argmin(dim=1), n_clusters).to(points)
