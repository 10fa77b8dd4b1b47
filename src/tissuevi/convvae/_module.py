"""The autoencoder, its denoiser and their losses."""

import torch
from scvi.module.base import BaseModuleClass
from torch import Tensor, nn

from ._denoiser import Denoiser
from ._distributions import Bernoulli, GaussianPrior, NegativeBinomial, Poisson, StudentPrior
from ._lattice import Lattice
from ._layers import Pyramid
from ._networks import OffsetNetwork, PlainNetwork, Posterior, relative_to_mean
from ._presets import Recipe


class SpatialConvVAEModule(BaseModuleClass):
    """A VAE whose data points are genes, built from a `Recipe`. Counts are pixels × genes."""

    sizes: Tensor
    shares: Tensor

    def __init__(
        self, lattice: Lattice, sizes: Tensor, patches: Tensor | None, recipe: Recipe
    ) -> None:
        super().__init__()
        self.recipe = recipe
        has_offset = recipe.network == "offset"
        self.register_buffer("sizes", sizes[:, None], persistent=False)
        self.register_buffer("shares", sizes / sizes.sum(), persistent=False)
        pyramid = Pyramid(lattice, recipe.max_dense_pixels)
        self.network = (
            OffsetNetwork(pyramid, sizes, recipe) if has_offset else PlainNetwork(pyramid, recipe)
        )
        self.prior = StudentPrior() if has_offset else GaussianPrior()
        self.likelihood: nn.Module
        if recipe.gene_likelihood == "nb":
            self.likelihood = NegativeBinomial(recipe.widths[-1])
        else:
            self.likelihood = Poisson() if recipe.gene_likelihood == "poisson" else Bernoulli()
        self.denoiser = Denoiser(lattice, recipe.n_latent, patches) if has_offset else None

    def inference(self, counts: Tensor) -> Posterior:
        """The posterior over each gene's latent."""
        return self.network.encode(counts)

    def generative(self, latent: Tensor) -> Tensor:
        """The maps that latents stand for."""
        return self.network.decode(latent)

    def denoise(self, counts: Tensor) -> Tensor:
        """The best estimate of each gene's expression per unit of pixel size."""
        if self.denoiser is None:
            return self.network.rates(self.generative(self.inference(counts).mean), counts)
        return self.network.rates(self.denoiser(counts, self.network), counts)

    def fold_changes(self, maps: Tensor) -> Tensor:
        """Maps or rates relative to their mean over the tissue."""
        return relative_to_mean(maps, self.shares)

    def loss(self, counts: Tensor) -> dict[str, Tensor]:
        """The negative ELBO and its two terms, as means over the genes."""
        mean, scale, hidden = self.inference(counts)
        errors = []
        for _ in range(self.recipe.n_mc_samples):
            maps = self.generative(mean + scale * torch.randn_like(scale))
            expected = self.sizes * self.network.rates(maps, counts)
            errors.append(self.likelihood(counts, expected, hidden).sum())
        log_factorials = (counts[counts > 1] + 1).lgamma().sum()
        reconstruction = (torch.stack(errors).mean() + log_factorials) / len(mean)
        divergence = self.prior.divergence(mean, scale).mean()
        return {
            "elbo": reconstruction + divergence,
            "reconstruction_loss": reconstruction,
            "kl_local": divergence,
        }

    def forward(self, counts: Tensor) -> dict[str, Tensor]:
        """One training pass; see `loss`."""
        return self.loss(counts)
