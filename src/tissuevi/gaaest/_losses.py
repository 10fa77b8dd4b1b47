"""The three contrastive losses, with the paper's equation numbers."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ROWS_PER_BLOCK = 256


def _pair_blocks(a: Tensor, b: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """exp(a bᵀ) with a zero diagonal, a few rows at a time in one reused buffer."""
    buffer = a.new_empty(min(_ROWS_PER_BLOCK, len(a)), len(b))
    for start in range(0, len(a), _ROWS_PER_BLOCK):
        rows = slice(start, start + _ROWS_PER_BLOCK)
        block = torch.mm(a[rows], b.T, out=buffer[: len(a[rows])]).exp_()
        block.diagonal(start).zero_()
        yield rows, block


class _LogPairSums(torch.autograd.Function):
    """Σᵢ log Σⱼ exp(aᵢ·bⱼ) + Σⱼ log Σᵢ exp(aᵢ·bⱼ), over pairs with i ≠ j, in linear memory.

    The products are bounded, so one exponential serves both directions. Computing the blocks
    again for the gradient is quicker than keeping them.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        row_sums, column_sums = a.new_empty(len(a)), b.new_zeros(len(b))
        for rows, block in _pair_blocks(a, b):
            row_sums[rows] = block.sum(dim=1)
            column_sums += block.sum(dim=0)
        ctx.save_for_backward(a, b, row_sums, column_sums)
        return row_sums.log().sum() + column_sums.log().sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b, row_sums, column_sums = ctx.saved_tensors
        a_grad, b_grad = torch.empty_like(a), torch.zeros_like(b)
        per_row, per_column = grad / row_sums[:, None], grad / column_sums
        scratch = a.new_empty(min(_ROWS_PER_BLOCK, len(a)), len(b))
        for rows, block in _pair_blocks(a, b):
            block *= torch.add(per_row[rows], per_column, out=scratch[: len(block)])
            torch.mm(block, b, out=a_grad[rows])
            b_grad.addmm_(block.T, a[rows])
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
