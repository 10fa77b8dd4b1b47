"""The autoencoder, its denoiser and their losses."""

from typing import cast

import torch
from scvi.module.base import BaseModuleClass
from torch import Tensor, nn

from ._denoiser import Denoiser
from ._distributions import Bernoulli, GaussianPrior, NegativeBinomial, Poisson, StudentPrior
from ._lattice import Lattice
from ._layers import Pyramid
from ._networks import OffsetNetwork, PlainNetwork, Posterior
from ._presets import Recipe
from ._sections import Sections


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
        self.sections = sections = Sections(lattice, sizes)
        self.network = (
            OffsetNetwork(pyramid, sections, recipe)
            if has_offset
            else PlainNetwork(pyramid, recipe)
        )
        self.prior = StudentPrior(recipe.prior_degrees) if has_offset else GaussianPrior()
        self.likelihood: nn.Module
        if recipe.gene_likelihood == "nb":
            self.likelihood = NegativeBinomial(recipe.widths[-1])
        else:
            self.likelihood = Poisson() if recipe.gene_likelihood == "poisson" else Bernoulli()
        self.denoiser = Denoiser(lattice, recipe, patches) if has_offset else None

    def train_only(self, *, denoiser: bool) -> None:
        """Freeze all but the denoiser, or the denoiser alone."""
        for name, weight in self.named_parameters():
            weight.requires_grad_(name.startswith("denoiser.") == denoiser)

    def inference(self, counts: Tensor) -> Posterior:
        """The posterior over each gene's latent."""
        return self.network.encode(counts)

    def generative(self, latent: Tensor) -> Tensor:
        """The maps that latents stand for."""
        return self.network.decode(latent)

    def denoise(self, counts: Tensor, patterns: Tensor | None = None) -> Tensor:
        """The best estimate of each gene's expression per unit of pixel size.

        `patterns` are the denoiser's, if they are at hand from an earlier batch.
        """
        if self.denoiser is None:
            return self.network.rates(self.generative(self.inference(counts).mean), counts)
        patterns = self.denoiser_patterns() if patterns is None else patterns
        return self.network.rates(self.denoiser(counts, self.network, patterns), counts)

    def denoiser_patterns(self) -> Tensor | None:
        """What `denoise` needs for every gene alike."""
        return (
            None
            if self.denoiser is None
            else self.denoiser.patterns(cast(OffsetNetwork, self.network))
        )

    def fold_changes(self, maps: Tensor) -> Tensor:
        """Maps or rates relative to their mean in each section; one where that is zero."""
        return self.sections.relative(maps + 1e-20)

    def loss(self, counts: Tensor, log_factorials: Tensor) -> dict[str, Tensor]:
        """The negative ELBO and its two terms, as means over the genes.

        `log_factorials` is the sum of log(count!), which is cheaper to take from sparse counts.
        """
        mean, scale, hidden = self.inference(counts)
        errors = []
        for _ in range(self.recipe.n_mc_samples):
            maps = self.generative(mean + scale * torch.randn_like(scale))
            expected = self.sizes * self.network.rates(maps, counts)
            errors.append(self.likelihood(counts, expected, hidden).sum())
        reconstruction = (torch.stack(errors).mean() + log_factorials) / len(mean)
        divergence = self.prior.divergence(mean, scale).mean()
        return {
            "elbo": reconstruction + divergence,
            "reconstruction_loss": reconstruction,
            "kl_local": divergence,
        }

    def forward(self, counts: Tensor, log_factorials: Tensor) -> dict[str, Tensor]:
        """One training pass; see `loss`."""
        return self.loss(counts, log_factorials)
