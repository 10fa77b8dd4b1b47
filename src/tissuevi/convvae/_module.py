"""The autoencoder, its denoiser and their losses."""

from typing import Any, cast

import torch
from scvi import REGISTRY_KEYS
from scvi.module.base import BaseModuleClass, LossOutput
from torch import Tensor, nn
from torch.distributions import Normal

from ._denoiser import Denoiser
from ._distributions import Bernoulli, GaussianPrior, NegativeBinomial, Poisson, StudentPrior
from ._layers import Pyramid
from ._networks import OffsetNetwork, PlainNetwork
from ._presets import NetworkSettings
from ._sections import Sections
from .grid import Lattice


class SpatialConvVAEModule(BaseModuleClass):
    """A VAE whose data points are genes. The hooks take genes × pixels, all else pixels × genes."""

    sizes: Tensor
    shares: Tensor

    def __init__(
        self, lattice: Lattice, sizes: Tensor, patches: Tensor | None, settings: NetworkSettings
    ) -> None:
        super().__init__()
        self.settings = settings
        has_offset = settings.network == "offset"
        self.register_buffer("sizes", sizes[:, None], persistent=False)
        self.register_buffer("shares", sizes / sizes.sum(), persistent=False)
        pyramid = Pyramid(lattice, settings.max_dense_pixels)
        self.sections = sections = Sections(lattice, sizes)
        self.network = (
            OffsetNetwork(pyramid, sections, settings)
            if has_offset
            else PlainNetwork(pyramid, settings)
        )
        self.prior = StudentPrior(settings.prior_degrees) if has_offset else GaussianPrior()
        self.likelihood: nn.Module
        if settings.gene_likelihood == "nb":
            self.likelihood = NegativeBinomial(settings.widths[-1])
        else:
            self.likelihood = Poisson() if settings.gene_likelihood == "poisson" else Bernoulli()
        self.denoiser = Denoiser(lattice, settings, patches) if has_offset else None

    def train_only(self, *, denoiser: bool) -> None:
        """Freeze all but the denoiser, or the denoiser alone."""
        for name, weight in self.named_parameters():
            weight.requires_grad_(name.startswith("denoiser.") == denoiser)

    def _get_inference_input(self, tensors: dict[str, Tensor], **kwargs: Any) -> dict[str, Tensor]:
        return {"x": tensors[REGISTRY_KEYS.X_KEY]}

    def inference(self, x: Tensor, n_samples: int | None = None) -> dict[str, Any]:
        """The posterior `qz` over each gene's latent, and `z`, samples × genes × n_latent."""
        mean, scale, hidden = self.network.encode(x.T)
        noise = [torch.randn_like(scale) for _ in range(n_samples or self.settings.n_mc_samples)]
        posterior = Normal(mean, scale, validate_args=False)
        return {"qz": posterior, "z": mean + scale * torch.stack(noise), "hidden": hidden}

    def _get_generative_input(
        self, tensors: dict[str, Tensor], inference_outputs: dict[str, Any], **kwargs: Any
    ) -> dict[str, Tensor]:
        return {"z": inference_outputs["z"], "x": tensors[REGISTRY_KEYS.X_KEY]}

    def generative(self, z: Tensor, x: Tensor) -> dict[str, list[Tensor]]:
        """`px_rate`: for each sample, the expected counts of genes with the totals of `x`."""
        rates = (self.network.rates(self.network.decode(each), x.T) for each in z)
        return {"px_rate": [(self.sizes * each).T for each in rates]}

    def loss(
        self,
        tensors: dict[str, Tensor],
        inference_outputs: dict[str, Any],
        generative_outputs: dict[str, list[Tensor]],
        kl_weight: float = 1.0,
    ) -> LossOutput:
        """The negative ELBO, as a mean over the genes."""
        counts, posterior = tensors[REGISTRY_KEYS.X_KEY].T, inference_outputs["qz"]
        if (constant := tensors.get("log_factorials")) is None:
            constant = (counts + 1).lgamma().sum(dim=0)
        errors = [
            self.likelihood(counts, rate.T, inference_outputs["hidden"], constant)
            for rate in generative_outputs["px_rate"]
        ]
        error = torch.stack(errors).mean(dim=0)
        divergence = self.prior.divergence(posterior.loc, posterior.scale)
        return LossOutput((error + kl_weight * divergence).mean(), error, divergence)

    def denoise(self, counts: Tensor, patterns: Tensor | None = None) -> Tensor:
        """The best estimate of each gene's expression per unit of pixel size.

        `patterns` are the denoiser's, if they are at hand from an earlier batch.
        """
        if self.denoiser is None:
            return self.network.rates(self.network.decode(self.network.encode(counts).mean), counts)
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
