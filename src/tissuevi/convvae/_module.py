"""The autoencoder, its denoiser and their losses."""

from typing import Any, cast

import torch
from scvi import REGISTRY_KEYS
from scvi.module.base import BaseModuleClass, LossOutput
from torch import Tensor, nn
from torch.distributions import Normal

from ._denoiser import Denoiser
from ._distributions import Bernoulli, GaussianPrior, NegativeBinomial, Poisson, StudentPrior
from ._local import LocalPath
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
        self.sections = sections = Sections(lattice, sizes)
        self.network = (
            OffsetNetwork(lattice, sections, settings)
            if has_offset
            else PlainNetwork(lattice, settings)
        )
        local = LocalPath(lattice, settings.n_local_scales, settings.local_width)
        self.local = local if local.scales else None
        self.prior = StudentPrior(settings.prior_degrees) if has_offset else GaussianPrior()
        self.likelihood: nn.Module
        if settings.gene_likelihood == "nb":
            self.likelihood = NegativeBinomial(settings.widths[-1])
        else:
            self.likelihood = Poisson() if settings.gene_likelihood == "poisson" else Bernoulli()
        self.denoiser = Denoiser(lattice, settings, patches) if has_offset else None

    def train_only(self, *, denoiser: bool) -> None:
        """Freeze the denoiser, or else all but it and the local encoder, which serves both."""
        for name, weight in self.named_parameters():
            serves_both = name.startswith("local.") and not name.endswith("log_spread")
            weight.requires_grad_(serves_both or name.startswith("denoiser.") == denoiser)

    def _get_inference_input(self, tensors: dict[str, Tensor], **kwargs: Any) -> dict[str, Tensor]:
        return {"x": tensors[REGISTRY_KEYS.X_KEY]}

    def inference(self, x: Tensor, n_samples: int | None = None) -> dict[str, Any]:
        """The posterior `qz` over each gene's latent, and `z`, samples × genes × n_latent.

        `qu` are the posteriors over its local latents, and `u` has their values for each sample.
        """
        mean, scale, hidden = self.network.encode(x.T)
        samples, local = range(n_samples or self.settings.n_mc_samples), []
        z = mean + scale * torch.stack([torch.randn_like(scale) for _ in samples])
        if self.local is not None:
            with torch.no_grad():
                expected = self.sizes * self.network.rates(self.network.decode(mean), x.T)
            local = self.local.encode(x.T, expected)
        u = [[each.rsample() for each in local] for _ in samples]
        posterior = Normal(mean, scale, validate_args=False)
        return {"qz": posterior, "z": z, "qu": local, "u": u, "hidden": hidden}

    def _get_generative_input(
        self, tensors: dict[str, Tensor], inference_outputs: dict[str, Any], **kwargs: Any
    ) -> dict[str, Any]:
        latents = {name: inference_outputs[name] for name in ("z", "u")}
        return {**latents, "x": tensors[REGISTRY_KEYS.X_KEY]}

    def generative(
        self, z: Tensor, x: Tensor, u: list[list[Tensor]] | None = None
    ) -> dict[str, list[Tensor]]:
        """`px_rate`: for each sample, the expected counts of genes with the totals of `x`."""
        pairs = zip(map(self.network.decode, z), u or [[]] * len(z), strict=True)
        rates = (self.network.rates(self._with_local(*pair), x.T) for pair in pairs)
        return {"px_rate": [(self.sizes * each).T for each in rates]}

    def _with_local(self, maps: Tensor, latents: list[Tensor]) -> Tensor:
        if self.local is None or not latents:
            return maps
        return self.sections.relative(maps * self.local.decode(latents))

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
        if self.local is not None:
            divergence = divergence + self.local.divergence(inference_outputs["qu"], self.prior)
        return LossOutput((error + kl_weight * divergence).mean(), error, divergence)

    def denoise(self, counts: Tensor, patterns: Tensor | None = None) -> Tensor:
        """The best estimate of each gene's expression per unit of pixel size.

        `patterns` are the denoiser's, if they are at hand from an earlier batch.
        """
        latent = self.network.encode(counts).mean
        if self.denoiser is None:
            shared = self.network.decode(latent)
        else:
            patterns = self.denoiser_patterns() if patterns is None else patterns
            shared = cast(OffsetNetwork, self.network).decode(latent, patterns)
        maps = shared
        if self.local is not None:
            local = self.local.encode(counts, self.sizes * self.network.rates(shared, counts))
            maps = self._with_local(shared, [each.loc for each in local])
        if self.denoiser is not None:
            maps = self.denoiser(counts, shared, maps, self.sections)
        return self.network.rates(maps, counts)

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
