"""The latent that keeps its place: what a gene has somewhere, and shares with no other gene.

It is a map of log fold changes at each of several scales. Encoder and decoder are fully
convolutional, so what they learn at one place holds at every other.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from ._distributions import GaussianPrior
from ._layers import ChannelMix, Convolution, PixelMap
from .grid import Lattice

MIN_PIXELS = 16


class _Scale(nn.Module):
    """One halving of the lattice, with its part of the encoder."""

    def __init__(self, fine: Lattice, width: int) -> None:
        super().__init__()
        lattice, sums = fine.halved()
        self.lattice, adjacency = lattice, lattice.adjacency()
        self.pool, self.spread = PixelMap(sums), PixelMap(fine.blur() @ sums.T)
        self.blur = PixelMap(lattice.blur())
        self.pairs = PixelMap(adjacency / max(adjacency.nnz, 1) ** 0.5)
        self.first = Convolution(lattice.windows(lattice.positions), lattice.n_taps, 1, width)
        self.beside = ChannelMix(4, width)
        self.per_gene = nn.Linear(3, width)
        self.last = ChannelMix(width, 4)
        self.log_spread = nn.Parameter(torch.tensor(-3.0))
        with torch.no_grad():
            self.last.weight *= 0.1
            self.last.bias.zero_()

    def forward(self, observed: Tensor, expected: Tensor, coarser: Tensor) -> Normal:
        """The posterior at this scale. The convolutions set how far each residual is believed."""
        residuals = observed - expected
        wider, widely_expected = self.blur(residuals), self.blur(expected)
        with torch.no_grad():
            surprise = _damped(residuals / (4 * expected + 2).sqrt())
            nearby = _damped(wider / (widely_expected + 0.2).sqrt())
            # A z-score: do neighbouring pixels of this gene share their residuals?
            evidence = (3 * (surprise * self.pairs(surprise)).sum(dim=0)).asinh()
            spread = (4 * surprise.square().mean(dim=0) + 0.1).log()
            summary = torch.stack([evidence, spread, expected.mean(dim=0).log1p() / 2], dim=1)
            energy = (1 + self.blur(nearby.square())).log()
            beside = torch.stack([nearby.abs(), (1 + expected).log() / 2, coarser, energy])
        hidden = (
            self.first(surprise[None]) + self.beside(beside) + self.per_gene(summary).T[:, None]
        )
        sharpness, gain, doubt, widening = self.last(hidden.relu_())
        prior = (4 - 1.5 * evidence.clamp(min=0) + 4 * doubt).clamp(-3, 12).exp()
        own = torch.sigmoid(4 * sharpness - 1)
        change = (wider + own * (residuals - wider)) / (
            widely_expected + own * (expected - widely_expected) + prior
        )
        mean = (1 + change).clamp(min=0.1).log() * (1 + gain)
        scale = (expected + prior).rsqrt() * (2 * widening).clamp(-4, 4).exp()
        return Normal(mean, scale, validate_args=False)


def _damped(values: Tensor) -> Tensor:
    return values / (1 + values.abs() / 4)


class LocalPath(nn.Module):
    """From coarse to fine, each scale explains what the linear path and the coarser scales leave.

    Latents are pixels × genes, one for each scale.
    """

    scales: Any  # a ModuleList of _Scale, which torch's annotations cannot express

    def __init__(self, lattice: Lattice, n_scales: int, width: int) -> None:
        super().__init__()
        scales: list[_Scale] = []
        while len(scales) < n_scales and len(lattice.halved()[0]) >= MIN_PIXELS:
            scales.insert(0, _Scale(lattice, width))
            lattice = scales[0].lattice
        self.scales = nn.ModuleList(scales)

    def encode(self, counts: Tensor, expected: Tensor) -> list[Normal]:
        """`expected` are the counts that the linear path predicts."""
        pyramid = [(counts, expected + 1e-9)]
        for scale in reversed(self.scales):
            pyramid.append((scale.pool(pyramid[-1][0]), scale.pool(pyramid[-1][1])))
        posteriors: list[Normal] = []
        coarser = torch.zeros_like(pyramid[-1][0])
        for scale, (observed, shared) in zip(self.scales, pyramid[:0:-1], strict=True):
            bent = shared * coarser.exp()
            posteriors.append(scale(observed, bent * (shared.sum(0) / bent.sum(0)), coarser))
            if scale is not self.scales[-1]:
                coarser = scale.spread(coarser + posteriors[-1].loc).clamp(-12, 12)
        return posteriors

    def decode(self, latents: Sequence[Tensor]) -> Tensor:
        """The fold changes, by transposed convolutions with a fixed kernel."""
        total = self.scales[0].spread(latents[0])
        for scale, latent in zip(self.scales[1:], latents[1:], strict=True):
            total = scale.spread(total + latent)
        return total.clamp(-12, 12).exp()

    def divergence(self, posteriors: Sequence[Normal], prior: GaussianPrior) -> Tensor:
        """Each gene's KL divergence. A Student prior lets it set its spread at each scale."""
        units = (scale.log_spread.exp() for scale in self.scales)
        pairs = zip(posteriors, units, strict=True)
        return torch.stack([prior.divergence(q.loc.T / u, q.scale.T / u) for q, u in pairs]).sum(0)
