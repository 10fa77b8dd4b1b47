"""The two autoencoders: the notebook's, and one that leaves abundance out of the latent.

Counts and maps are pixels × genes; latents are genes × n_latent.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._layers import ConvDecoder, ConvEncoder, Pyramid, dense_layers
from ._presets import NetworkSettings
from ._sections import Sections
from .grid import Lattice


class Posterior(NamedTuple):
    """The Gaussian over each gene's latent, and the hidden layer that it came from."""

    mean: Tensor
    scale: Tensor
    hidden: Tensor


def positive_fold(deviation: Tensor) -> Tensor:
    """One plus `deviation`, bent so that it stays above zero."""
    return F.softplus(1 + deviation, beta=6) + 1e-3


class PlainNetwork(nn.Module):
    """The notebook's network: raw counts in, and a rate or probability per pixel out."""

    def __init__(self, lattice: Lattice, settings: NetworkSettings) -> None:
        super().__init__()
        sizes = Pyramid(lattice, settings.max_dense_pixels), settings.channels, settings.widths
        self.encoder = ConvEncoder(*sizes)
        self.output = nn.Linear(settings.widths[-1], 2 * settings.n_latent)
        self.decoder = ConvDecoder(*sizes, settings.n_latent)
        self.link = torch.sigmoid if settings.gene_likelihood == "bernoulli" else F.softplus

    def encode(self, counts: Tensor) -> Posterior:
        """The posterior over each gene's latent."""
        hidden = self.encoder(counts)
        mean, scale = self.output(hidden).chunk(2, dim=1)
        return Posterior(mean, F.softplus(scale) + 1e-6, hidden)

    def decode(self, latent: Tensor) -> Tensor:
        """Expression per unit of pixel size."""
        return self.link(self.decoder(latent)) + 1e-16

    def rates(self, maps: Tensor, counts: Tensor) -> Tensor:
        """The maps are rates already."""
        return maps


class OffsetNetwork(nn.Module):
    """Models a gene's fold change over its mean in each section, so the latent is its pattern.

    The latent weighs the `loadings` (pixels × n_latent), which hold what genes share. The encoder
    starts as the exact posterior of this linear path, and learns corrections to it. With `channels`
    in the settings, the notebook's encoder and decoder run beside it.
    """

    def __init__(self, lattice: Lattice, sections: Sections, settings: NetworkSettings) -> None:
        super().__init__()
        self.degrees = settings.prior_degrees
        n_latent, n_hidden = settings.n_latent, settings.widths[-1]
        self.sections = sections
        self.loadings = nn.Parameter(torch.zeros(len(sections.shares), n_latent))
        self.log_spread = nn.Parameter(torch.zeros(n_latent))
        self.encoder = self.decoder = None
        if settings.channels:
            plain = PlainNetwork(lattice, settings)
            self.encoder, self.decoder = plain.encoder, plain.decoder
        self.joint = dense_layers([n_hidden * bool(settings.channels) + n_latent + 1, n_hidden])
        self.output = nn.Linear(n_hidden, 3 * n_latent)
        with torch.no_grad():
            for weight in (self.output.weight, self.output.bias):
                weight *= 0.01

    def encode(self, counts: Tensor) -> Posterior:
        """The posterior over each gene's latent."""
        sections, seen = self.sections, []
        if self.encoder is not None:
            shares, totals = sections.shares[:, None], sections.totals(counts)
            # Pearson residuals for rare genes, fold changes for abundant ones.
            expected = (shares + 1 / sections.totals(torch.ones_like(shares))) * totals
            seen = [self.encoder((counts - shares * totals) / (expected + expected.sqrt()))]
        # The patterns are centred, so the flat part of the counts adds nothing.
        return self.posterior(sections.sums(counts), counts.T @ self.patterns(), *seen)

    def posterior(self, by_section: Tensor, evidence: Tensor, *seen: Tensor) -> Posterior:
        """From the counts summed in each section, and their products with the patterns."""
        patterns, by_section = self.patterns(), by_section.clamp(min=1e-3)
        precision = by_section.T @ self.sections.means(patterns.square())
        z_scores = evidence / (precision + 1e-6).sqrt()
        features = [*seen, z_scores.asinh(), by_section.sum(dim=0).log1p()[:, None] / 4]
        hidden = self.joint(torch.cat(features, dim=1))
        shift, gain, widening = self.output(hidden).chunk(3, dim=1)

        # The heavy-tailed prior is a Gaussian whose precision each gene sets for itself.
        variance = 1 / (precision + 1)
        for _ in range(4):
            square = ((evidence * variance).square() + variance).sum(dim=1, keepdim=True)
            variance = 1 / (precision + (self.degrees + len(patterns.T)) / (self.degrees + square))
        mean = evidence * variance * (1 + gain.tanh()) + shift * variance.sqrt()
        return Posterior(mean, variance.sqrt() * widening.tanh().exp(), hidden)

    def patterns(self) -> Tensor:
        """Pixels × n_latent: what one unit of each latent adds to the fold change."""
        return self.sections.centred(self.loadings) * self.log_spread.exp()

    def decode(self, latent: Tensor, patterns: Tensor | None = None) -> Tensor:
        """Fold changes over each gene's mean, by default through the network's own `patterns`."""
        deviation = (self.patterns() if patterns is None else patterns) @ latent.T
        if self.decoder is not None:
            deviation = deviation + self.decoder(latent.asinh())
        return self.sections.relative(positive_fold(deviation))

    def rates(self, maps: Tensor, counts: Tensor) -> Tensor:
        """Expression per unit of pixel size."""
        return maps * self.sections.spread(self.sections.sums(counts) / self.sections.sizes)
