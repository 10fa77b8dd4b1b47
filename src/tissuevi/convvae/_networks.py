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

    def __init__(self, pyramid: Pyramid, settings: NetworkSettings) -> None:
        super().__init__()
        self.encoder = ConvEncoder(pyramid, settings.channels, settings.widths)
        self.output = nn.Linear(settings.widths[-1], 2 * settings.n_latent)
        self.decoder = ConvDecoder(pyramid, settings.channels, settings.widths, settings.n_latent)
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

    Beside the convolutions, which blur, runs a linear path through `loadings` (pixels ×
    n_latent), which keeps what genes share at single pixels. The encoder starts as the exact
    posterior of the linear path, and the convolutions learn corrections to it.
    """

    def __init__(self, pyramid: Pyramid, sections: Sections, settings: NetworkSettings) -> None:
        super().__init__()
        self.degrees = settings.prior_degrees
        n_latent, n_hidden = settings.n_latent, settings.widths[-1]
        self.sections = sections
        self.loadings = nn.Parameter(torch.zeros(len(sections.shares), n_latent))
        self.log_spread = nn.Parameter(torch.zeros(n_latent))
        self.encoder = ConvEncoder(pyramid, settings.channels, settings.widths)
        self.joint = dense_layers([n_hidden + n_latent + 1, n_hidden])
        self.output = nn.Linear(n_hidden, 3 * n_latent)
        self.decoder = ConvDecoder(pyramid, settings.channels, settings.widths, n_latent)
        with torch.no_grad():
            for weight in (self.output.weight, self.output.bias, self.decoder.fine.mix.weight):
                weight *= 0.01

    def encode(self, counts: Tensor) -> Posterior:
        """The posterior over each gene's latent."""
        sections, patterns = self.sections, self.patterns()
        shares, by_section = sections.shares[:, None], sections.sums(counts).clamp(min=1e-3)
        own_totals, totals = sections.spread(by_section), by_section.sum(dim=0)
        residuals = counts - shares * own_totals
        precision = by_section.T @ sections.means(patterns.square())
        evidence = residuals.T @ patterns

        # Pearson residuals for rare genes, fold changes for abundant ones.
        expected = (shares + 1 / sections.totals(torch.ones_like(shares))) * own_totals
        seen = self.encoder(residuals / (expected + expected.sqrt()))
        z_scores = evidence / (precision + 1e-6).sqrt()
        hidden = self.joint(torch.cat([seen, z_scores.asinh(), totals.log1p()[:, None] / 4], dim=1))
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

    def deviation(self, latent: Tensor, patterns: Tensor) -> Tensor:
        """The linear path through `patterns`, plus the convolutional one."""
        return torch.addmm(self.decoder(latent.asinh()), patterns, latent.T)

    def decode(self, latent: Tensor) -> Tensor:
        """Fold changes over each gene's mean."""
        return self.sections.relative(positive_fold(self.deviation(latent, self.patterns())))

    def rates(self, maps: Tensor, counts: Tensor) -> Tensor:
        """Expression per unit of pixel size."""
        return maps * self.sections.spread(self.sections.sums(counts) / self.sections.sizes)
