"""From Z back to what was measured."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tissuevi.linalg import ShiftedSparse, matrix_root

from ._layers import dense_layer

# A decoder starts this far on the way to its least-squares fit, since training adds noise.
START_SHARE = 0.5
SPOTS_PER_COUNT_ERROR, ENTRIES_PER_COUNT_ERROR = 512, 512 * 2000
_SPOTS_PER_BLOCK = 128


def _regression(latent: Tensor, weights: Tensor, sums: Tensor) -> Tensor:
    """The ridge slopes on `latent` of `sums / weights`, for spots of the given `weights`."""
    gram = (latent * weights).T @ latent
    ridge = 1e-3 * gram.diagonal().mean() * torch.eye(len(gram)).to(gram)
    return torch.linalg.solve(gram + ridge, latent.T @ sums)


class Reconstruction(NamedTuple):
    """H before its last layer. The loss on all genes never needs H itself, which is dense."""

    hidden: Tensor
    output: nn.Linear

    @property
    def mean(self) -> Tensor:
        """H."""
        return self.output(self.hidden)


class GeneDecoder(nn.Module):
    """The paper's two dense layers, from Z to the scaled genes H."""

    def __init__(self, n_latent: int, n_hidden: int, n_genes: int) -> None:
        super().__init__()
        self.hidden = dense_layer(n_latent, n_hidden)
        self.output = nn.Linear(n_hidden, n_genes)

    def decode(self, latent: Tensor) -> Reconstruction:
        """The genes."""
        return Reconstruction(self.hidden(latent), self.output)

    def error(self, decoded: Reconstruction, genes: ShiftedSparse) -> Tensor:
        """Eq. 4, the mean squared error, expanded so that H is never formed."""
        hidden, weight, bias = decoded.hidden, self.output.weight, self.output.bias
        n_spots, n_genes = genes.shape
        cross = (hidden * (genes @ weight)).sum() + (genes.column_sums * bias).sum()
        square = ((hidden.T @ hidden) * (weight.T @ weight)).sum()
        square = square + (2 * weight @ hidden.sum(dim=0) + n_spots * bias) @ bias
        return (genes.sum_of_squares - 2 * cross + square) / (n_spots * n_genes)

    def clustering_space(self, latent: Tensor) -> Tensor:
        """H, which the paper clusters, as `n_hidden` columns with the same distances."""
        weight = self.output.weight.double()
        return self.hidden(latent) @ matrix_root(weight.T @ weight).to(latent)

    def metric(self) -> Tensor:
        """The identity, since the clustering space has H's distances already."""
        return torch.eye(self.output.in_features)


class ComponentDecoder(nn.Linear):
    """A linear map from Z back to the principal components."""

    @torch.no_grad()
    def start_from(self, latent: Tensor, components: Tensor) -> None:
        """Begin near the best linear fit."""
        slopes = _regression(latent, latent.new_ones(1), components)
        self.weight.copy_(START_SHARE * slopes.T)
        self.bias.zero_()

    def decode(self, latent: Tensor) -> Reconstruction:
        """The components."""
        return Reconstruction(latent, self)

    def error(self, decoded: Reconstruction, components: Tensor) -> Tensor:
        """Grows with a spot's distance rather than its square, so that outliers do not steer."""
        return 2 * ((decoded.mean - components).square().mean(dim=1) + 0.1).sqrt().mean()

    def clustering_space(self, latent: Tensor) -> Tensor:
        """Z itself."""
        return latent

    def metric(self) -> Tensor:
        """The Gram matrix under which distances in Z are those of the decoded components."""
        return self.weight.T @ self.weight


class Counts(NamedTuple):
    """Spots × genes, weighted to a mean total of one, and the spots' batches.

    `profiles` are batches × genes: each gene's share of a batch's weighted counts.
    """

    values: Tensor
    batches: Tensor
    profiles: Tensor

    @classmethod
    def weighted(cls, counts: Tensor, batches: Tensor) -> Counts:
        """Damp, in place, abundant genes and deep spots. They vary far more than Poisson's."""
        values = counts.mul_((counts.mean(dim=0) / counts.mean()).clamp(min=1e-4).rsqrt())
        totals = values.sum(dim=1, keepdim=True)
        values *= (totals / totals.mean() + 1e-3).rsqrt()
        values /= values.sum(dim=1).mean()
        sums = values.new_zeros(int(batches.max()) + 1, values.shape[1])
        # A few average spots keep a small batch's profile from holding zeros.
        sums = sums.index_add_(0, batches, values) + 3 * values.mean(dim=0)
        return cls(values, batches, sums / sums.sum(dim=1, keepdim=True))

    def of(self, spots: Tensor) -> Counts:
        """Those of some spots."""
        return Counts(self.values.index_select(0, spots), self.batches[spots], self.profiles)

    def to(self, device: torch.device) -> Counts:
        """The same on `device`."""
        return Counts(*(part.to(device) for part in self))

    def centred(self, latent: Tensor) -> Tensor:
        """The spots' `latent` relative to its mean in each batch, as the profiles have it."""
        sums = latent.new_zeros(len(self.profiles), latent.shape[1] + 1)
        sums = sums.index_add(0, self.batches, F.pad(latent, (0, 1), value=1.0))
        return latent - (sums[:, :-1] / sums[:, -1:].clamp(min=1)).index_select(0, self.batches)


class _Deviance(torch.autograd.Function):
    """The multinomial deviance of some `spots`, whose log fold changes are `latent @ weight`.

    Its gradient is the expected less the observed counts. Taking it at once, a few spots at a
    time, keeps all spots × genes out of memory.
    """

    @staticmethod
    def forward(ctx: Any, latent: Tensor, weight: Tensor, counts: Counts, spots: Tensor) -> Tensor:
        half, by_latent, by_weight = weight.new_zeros(()), 0 * latent, 0 * weight
        for start in range(0, len(spots), _SPOTS_PER_BLOCK):
            rows = slice(start, start + _SPOTS_PER_BLOCK)
            values, batches, profiles = counts.of(spots[rows])
            changes, totals = latent[rows] @ weight, values.sum(dim=1)
            half -= changes.flatten() @ values.flatten()
            rates = changes.exp_().mul_(profiles.index_select(0, batches))
            levels = rates.sum(dim=1)
            half += totals @ levels.log()
            excess = rates.mul_((totals / levels)[:, None]).sub_(values)
            by_latent[rows] = excess @ weight.T
            by_weight.addmm_(latent[rows].T, excess)
        ctx.save_for_backward(by_latent, by_weight)
        return 2 * half

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(2 * grad * each for each in ctx.saved_tensors), None, None


class CountDecoder(nn.Module):
    """From Z to each gene's log fold change over its level in the spot's batch.

    The likelihood is multinomial, so a spot's depth and a batch's gene-wise factors are given, and
    Z gains nothing by describing them.
    """

    shares: Tensor
    amplitude: Tensor

    def __init__(self, n_latent: int, n_genes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(n_latent, n_genes))
        self.bias = nn.Parameter(torch.zeros(n_genes))
        self.register_buffer("shares", torch.full((n_genes,), 1 / n_genes))
        # The typical log fold change. In this unit one learning rate and weight suit all data.
        self.register_buffer("amplitude", torch.ones(()))

    @torch.no_grad()
    def start_from(self, latent: Tensor, counts: Counts) -> None:
        """Begin near the linearised fit."""
        latent, totals = counts.centred(latent), counts.values.sum(dim=1, keepdim=True)
        self.shares = (counts.values.sum(dim=0) / totals.sum()).clamp(min=1e-9)
        excess = counts.profiles.index_select(0, counts.batches).mul_(-totals).add_(counts.values)
        slopes = _regression(latent, totals, excess) / self.shares
        variances = ((latent.T @ latent / len(latent) @ slopes) * slopes).sum(dim=0)
        self.amplitude = (variances @ self.shares).sqrt().clamp(min=1e-3)
        self.weight.copy_(START_SHARE * (slopes / self.amplitude).clamp(-1, 1))

    def error(self, latent: Tensor, counts: Counts) -> Tensor:
        """The deviance of some spots drawn at random, less that of the profiles alone."""
        n_drawn = min(SPOTS_PER_COUNT_ERROR, ENTRIES_PER_COUNT_ERROR // len(self.bias))
        drawn = torch.randperm(len(latent), device=latent.device)[:n_drawn]
        latent = F.pad(counts.centred(latent).index_select(0, drawn), (0, 1), value=1.0)
        weight = torch.cat([self.weight, self.bias[None]])
        with torch.autocast(latent.device.type, enabled=False):
            deviance = _Deviance.apply(latent.to(weight) * self.amplitude, weight, counts, drawn)
        return deviance / (max(len(latent), 1) * self.amplitude**2)

    def metric(self) -> Tensor:
        """The Gram matrix under which distances in Z are those of the decoded fold changes."""
        centred = self.weight - (self.weight @ self.shares)[:, None]
        return (centred * self.shares**0.75) @ centred.T
