"""The convolutional network that turns the autoencoder's maps into denoised counts.

The latents hold nothing finer than a few pixels that is the gene's own. This network adds the
counts at a pixel and around it. It learns on counts that the autoencoder never saw, and so
also learns how far to trust that.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor, nn

from tissuevi.spatial import neighbor_mean

from ._layers import ChannelMix, PixelMap
from ._networks import OffsetNetwork
from ._presets import NetworkSettings
from ._sections import Sections
from .grid import Lattice

_N_GENE_FEATURES, _N_PIXEL_FEATURES = 5, 3
# The patterns' kernels have far to go in few steps, so they are stored in larger units.
_KERNEL_UNIT = 5.0


class Surroundings(nn.Module):
    """Means over ever wider neighbourhoods, by repeating the lattice's six- or eight-tap kernel."""

    def __init__(self, lattice: Lattice, n_rings: int) -> None:
        super().__init__()
        self.n_rings = n_rings
        self.around = PixelMap(neighbor_mean(lattice.adjacency()))
        self.blur = PixelMap(lattice.blur())

    def forward(self, images: Tensor) -> list[Tensor]:
        """One image per ring; each is twice as wide as the one before."""
        rings = [self.around(images)]
        for ring in range(1, self.n_rings):
            wider = rings[-1]
            for _ in range(2 * 3 ** (ring - 1)):
                wider = self.blur(wider)
            rings.append(wider)
        return rings


def histology_filters(n_latent: int) -> nn.Module:
    """From each pixel's patch of the image to a correction of its loadings."""
    output = nn.Linear(16, n_latent)
    with torch.no_grad():
        output.weight *= 0.01
        output.bias.zero_()
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3),
        nn.ReLU(),
        nn.Flatten(),
        output,
    )


class Denoiser(nn.Module):
    """Gives each pixel of each gene a Gamma prior, and returns the mean after its own count."""

    patches: Tensor | None
    pixel_features: Tensor

    def __init__(self, lattice: Lattice, settings: NetworkSettings, patches: Tensor | None) -> None:
        super().__init__()
        n_latent, n_rings, width = settings.n_latent, settings.n_rings, settings.denoiser_width
        self.surroundings = Surroundings(lattice, n_rings)
        # One kernel per latent: layers of tissue want smoothing, scattered cell types do not.
        self.pattern_kernels = nn.Parameter(
            torch.eye(1 + n_rings, 1).repeat(1, n_latent) / _KERNEL_UNIT
        )
        self.register_buffer("patches", patches, persistent=False)
        self.histology = None if patches is None else histology_filters(n_latent)
        self.per_gene = nn.Sequential(
            nn.Linear(_N_GENE_FEATURES, width), nn.Tanh(), nn.Linear(width, width)
        )
        self.register_buffer("pixel_features", torch.zeros(len(lattice), _N_PIXEL_FEATURES))
        self.per_pixel = nn.Linear(_N_PIXEL_FEATURES, width, bias=False)
        self.first = ChannelMix(4 + 3 * n_rings, width)
        self.last = ChannelMix(width, 4 + n_rings)
        with torch.no_grad():
            self.last.weight *= 0.1
            self.last.bias.zero_()

    def describe_pixels(self, counts: sparse.csr_array) -> None:
        """Note each pixel's depth, and how noisy it is for that, from `counts`, genes × pixels."""
        damping = 1 / (counts.sum(axis=1) + 0.3 * counts.shape[1])
        sums = (
            counts.sum(axis=0) + 1,
            damping.astype(np.float32) @ counts.power(2),
            np.bincount(counts.indices, minlength=counts.shape[1]) + 1,
        )
        logs = np.log(np.column_stack(sums) + np.array([0, sums[1].mean() / 100, 0]))
        logs -= logs.mean(axis=0)
        depth = np.vander(logs[:, 0], 3)
        logs[:, 1:] -= depth @ np.linalg.lstsq(depth, logs[:, 1:])[0]
        self.pixel_features.copy_(torch.tensor(logs / (logs.std(axis=0) + 1e-3)).clamp(-5, 5))

    def patterns(self, network: OffsetNetwork) -> Tensor:
        """The autoencoder's patterns, smoothed and adjusted by the image."""
        patterns = network.patterns()
        rings = torch.stack([patterns, *self.surroundings(patterns)])
        patterns = (_KERNEL_UNIT * self.pattern_kernels[:, None] * rings).sum(dim=0)
        if self.histology is not None:
            patterns = patterns + self.histology(self.patches) * network.log_spread.exp()
        return patterns

    def forward(self, counts: Tensor, shared: Tensor, fold: Tensor, sections: Sections) -> Tensor:
        """Fold changes, pixels × genes, from those of the linear path and of the whole decoder."""
        flat = sections.shares[:, None] * sections.totals(counts)
        log_shared, log_fold = shared.log(), fold.log()

        with torch.no_grad():
            mean, local_folds = flat * fold, []
            nearby = list(zip(self.surroundings(counts), self.surroundings(mean), strict=True))
            features = [log_shared, log_fold, (flat + 0.01).log_() / 4, _surprise(counts, mean)]
            for ring, (observed, expected) in enumerate(nearby):
                # Each ring averages more pixels than the last, so it needs a weaker prior.
                prior = 0.5 / 3**ring
                local_folds.append(((observed + prior) / (expected + prior)).log_())
                features += [local_folds[-1], _surprise(observed, expected), (1 + expected).log_()]
            shares = sections.shares / len(sections.lengths)
            summary = _gene_summary(counts, mean, nearby[0][0] - nearby[0][1], fold, shares)
            stacked = torch.stack(features)

        hidden = self.first(stacked) + self.per_gene(summary).T[:, None]
        hidden += self.per_pixel(self.pixel_features).T[..., None]
        trust_shared, trust, shift, log_shape, *pulls = self.last(hidden.relu_())
        log_fold = (1 + trust) * log_fold + trust_shared * log_shared + shift
        for pull, local_fold in zip(pulls, local_folds, strict=True):
            log_fold = log_fold + (0.2 + pull) * local_fold
        fold, shape = log_fold.clamp(-12, 12).exp(), (2 + 2 * log_shape).clamp(-6, 12).exp()
        return sections.relative(fold * (shape + counts) / (shape + flat * fold))


def _surprise(observed: Tensor, expected: Tensor) -> Tensor:
    return F.softsign((observed + 0.1).sqrt_() - (expected + 0.1).sqrt_())


def _gene_summary(
    counts: Tensor, mean: Tensor, nearby_residuals: Tensor, fold: Tensor, shares: Tensor
) -> Tensor:
    """Per gene: abundance, leftover dispersion and autocorrelation, and the pattern's strength."""
    totals, residuals = counts.sum(dim=0), counts - mean
    weights = 1 / (1 + mean)
    unit = (mean * weights).square().sum(dim=0).sqrt() + 0.1
    dispersion = ((residuals.square() - counts) * weights.square()).sum(dim=0) / unit
    autocorrelation = (residuals * nearby_residuals * weights.square()).sum(dim=0) / unit
    strength = (shares @ (fold - 1).square()).sqrt()
    summary = [
        totals.log1p() / 4 - 1,
        dispersion.asinh() / 2,
        autocorrelation.asinh(),
        strength.log1p(),
        ((dispersion.clamp(min=0) + 1) / unit).log() / 2 + 1,
    ]
    return torch.stack(summary, dim=1)
