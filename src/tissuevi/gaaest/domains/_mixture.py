"""Gaussian mixtures whose components share one covariance: mclust's model EEE.

All functions take whitened points. The shared covariance is then the identity minus the
scatter of the means, which spares a pass over the points.
"""

import math

import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import cut_tree, ward
from torch import Generator, Tensor

from tissuevi.linalg import group_means

# As in mclust: the relative change of the log-likelihood that ends EM, and the spots in its tree.
TOLERANCE = 1e-5
MAX_TREE_SPOTS = 2000
_MAX_STEPS = 2000


def discriminant(points: Tensor, memberships: Tensor) -> tuple[Tensor, Tensor, float]:
    """The M step: the slopes and intercepts of the log posterior, and the log-likelihood."""
    sizes = memberships.sum(dim=0).clamp(min=1e-6)
    means, shares = points.T @ memberships / sizes, sizes / len(points)
    covariance = (1 + 1e-10) * torch.eye(len(means)).to(points) - (means * shares) @ means.T
    slopes = torch.linalg.solve(covariance, means)
    intercepts = shares.log() - (slopes * means).sum(dim=0) / 2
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
