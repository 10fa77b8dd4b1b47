"""Gaussian mixtures in which a spot leans towards its neighbours' clusters, many at once."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from tissuevi.linalg import SparseMatrix, principal_axes, seed_partitions

N_STEPS = 10
RIDGE = 1e-3
# How far each start pulls its shared covariance towards a sphere. A full covariance finds faint
# borders, but explains a gradient away as spread; a sphere cuts gradients.
SHRINKAGES = (0, 0.15, 0.5, 1)
# The pull of the neighbours is one number, which this many spots fix well enough.
N_WITNESSES = 500
MAX_PULL = 10.0
# Both priors are estimated from memberships that they have shaped, so they overstate themselves.
# At full weight that feeds the largest cluster.
PULL_WEIGHT = 0.5
SIZE_WEIGHT = 0.8
GUIDE_WEIGHT = 0.2


def improved_pull(pull: Tensor, own: Tensor, around: Tensor, log_shares: Tensor) -> Tensor:
    """One Newton step on the Potts model's pseudo-likelihood, for each mixture.

    `own` and `around` are the memberships of spots and the means of their neighbours', both
    spots × clusters × mixtures.
    """
    prior = (around * pull + log_shares).softmax(dim=1)
    expected = (prior * around).sum(dim=1)
    slope = ((own * around).sum(dim=1) - expected).mean(dim=0)
    curvature = ((prior * around.square()).sum(dim=1) - expected.square()).mean(dim=0)
    return (pull + (slope / (curvature + 1e-4)).clamp(-1, 1)).clamp(0, MAX_PULL)


def spatial_mixtures(
    points: Tensor,
    n_dimensions: int,
    n_clusters: int,
    neighbors: SparseMatrix,
    rng: Generator,
    n_starts: int,
    guide: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Memberships, spots × clusters × starts, by mean-field EM.

    Each mixture learns how hard neighbours pull. A fixed pull lets the largest cluster swallow
    the others wherever the structures are small. A `guide` has memberships to start from, and each
    spot's weight in a mean that the clusters stay tied to; both are spots × clusters.
    """
    mean, axes, spread = principal_axes(points, n_dimensions)
    unit = spread.square().mean().sqrt()
    scores, total = (points - mean) @ (axes / unit), ((1 + RIDGE) * (spread / unit) ** 2).diag()
    design, sphere = F.pad(scores, (0, 1), value=1.0), torch.eye(len(spread)).to(points)
    shrinkage = torch.tensor(SHRINKAGES).repeat(n_starts)[:n_starts, None, None].to(points)
    witnesses = slice(None, None, max(len(points) // N_WITNESSES, 1))

    if guide is None:
        starts = seed_partitions(scores, n_clusters, n_starts, rng)
        memberships = F.one_hot(starts.T, n_clusters).to(points).mT.contiguous()
    else:
        memberships = guide[0][:, :, None].repeat(1, 1, n_starts)
    pull = points.new_ones(n_starts)
    for _ in range(N_STEPS):
        sums = (design.T @ memberships.flatten(1)).view(-1, n_clusters, n_starts).permute(2, 0, 1)
        sizes = sums[:, -1:].clamp(min=1e-6)
        means, shares = sums[:, :-1] / sizes, sizes / len(points)
        within = total - (means * shares) @ means.mT
        means = means if guide is None else means.lerp(scores.T @ guide[1], GUIDE_WEIGHT)
        variance = within.diagonal(dim1=1, dim2=2).mean(dim=1)[:, None, None]
        # `solve` would wait for a GPU.
        slopes = torch.linalg.solve_ex(within.lerp(variance * sphere, shrinkage), means).result
        log_shares = SIZE_WEIGHT * shares.log()
        intercepts = log_shares - (slopes * means).sum(dim=1, keepdim=True) / 2

        around = (neighbors @ memberships.flatten(1)).view_as(memberships)
        pull = improved_pull(pull, memberships[witnesses], around[witnesses], log_shares[:, 0].T)
        weights = torch.cat([slopes, intercepts], dim=1).permute(1, 2, 0).flatten(1)
        logits = around.mul_(PULL_WEIGHT * pull).flatten(1).addmm_(design, weights)
        # The floor keeps out denormal numbers, which slow the next products severalfold.
        memberships = logits.view_as(memberships).softmax(dim=1).clamp_(min=1e-12)
    return memberships
