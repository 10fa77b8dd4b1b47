"""The three contrastive losses, with the paper's equation numbers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ROWS_PER_BLOCK = 256


class _LogPairSums(torch.autograd.Function):
    """Σᵢ log Σⱼ exp(aᵢ·bⱼ) + Σⱼ log Σᵢ exp(aᵢ·bⱼ), over pairs with i ≠ j.

    The products are bounded, so one exponential serves both directions and the gradient.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        blocks = [(rows @ b.T).exp_() for rows in a.split(_ROWS_PER_BLOCK)]
        for number, block in enumerate(blocks):
            block.diagonal(number * _ROWS_PER_BLOCK).zero_()
        row_sums = torch.cat([block.sum(dim=1) for block in blocks])
        column_sums = torch.stack([block.sum(dim=0) for block in blocks]).sum(dim=0)
        ctx.save_for_backward(a, b, row_sums, column_sums, *blocks)
        return row_sums.log().sum() + column_sums.log().sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b, row_sums, column_sums, *blocks = ctx.saved_tensors
        a_grad, b_grad = torch.empty_like(a), torch.zeros_like(b)
        per_row, per_column = grad / row_sums[:, None], grad / column_sums
        for number, block in enumerate(blocks):
            rows = slice(number * _ROWS_PER_BLOCK, (number + 1) * _ROWS_PER_BLOCK)
            weights = (per_row[rows] + per_column).mul_(block)
            torch.mm(weights, b, out=a_grad[rows])
            b_grad.addmm_(weights.T, a[rows])
        return a_grad, b_grad


def local_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Eq. 5–7: a spot's two projected views are closer than the views of different spots."""
    a, b = F.normalize(first, dim=1) / temperature, F.normalize(second, dim=1)
    return (_LogPairSums.apply(a, b) / 2 - (a * b).sum()) / len(a)


def _binary_loss(positive_logits: Tensor, negative_logits: Tensor) -> Tensor:
    return F.softplus(-positive_logits).mean() + F.softplus(negative_logits).mean()


def global_loss(real: Tensor, permuted: Tensor, discriminator: Tensor) -> Tensor:
    """Eq. 8–12: a spot belongs with the summary of its own graph, not of the other one."""
    summaries = discriminator @ torch.stack([real.mean(dim=0), permuted.mean(dim=0)], dim=1)
    own, other = torch.cat([real @ summaries, permuted @ summaries.flip(1)]).unbind(dim=1)
    return _binary_loss(own, other)


def soft_assignment(latent: Tensor, centroids: Tensor, sharpness: float) -> Tensor:
    """Eq. 13: each spot's share in each cluster, by cosine similarity."""
    similarity = F.normalize(centroids, dim=1) @ F.normalize(latent, dim=1).T
    # Clusters run down the rows here, since a softmax over a short last axis is slow.
    return (sharpness * similarity).softmax(dim=0).T


def soft_centroids(latent: Tensor, assignment: Tensor) -> Tensor:
    """Eq. 13: the mean of each soft cluster."""
    return assignment.T @ latent / assignment.sum(dim=0).clamp(min=1e-20)[:, None]


def context_loss(real: Tensor, permuted: Tensor, context: Tensor, discriminator: Tensor) -> Tensor:
    """Eq. 14–15: a spot belongs with its cluster's summary, and its permuted twin does not."""
    projected = context.sigmoid() @ discriminator
    return _binary_loss((projected * real).sum(dim=1), (projected * permuted).sum(dim=1))
