"""Likelihoods per pixel, and the priors over a gene's latent."""

import math

import torch
import torch.nn.functional as F
from scvi import distributions
from torch import Tensor, nn

_TINY = 1e-12


class Poisson(nn.Module):
    """Counts with no noise beyond sampling. All likelihoods take pixels × genes."""

    def forward(self, counts: Tensor, mean: Tensor, hidden: Tensor, constant: Tensor) -> Tensor:
        """Each gene's negative log-likelihood; `constant` is its sum of log(count!)."""
        errors = F.poisson_nll_loss(mean, counts, log_input=False, eps=_TINY, reduction="none")
        return errors.sum(dim=0) + constant


class NegativeBinomial(nn.Module):
    """Overdispersed counts. The encoder gives the dispersion, so that unseen genes get one."""

    def __init__(self, n_hidden: int) -> None:
        super().__init__()
        self.log_shape = nn.Linear(n_hidden, 1)

    def shape(self, hidden: Tensor) -> Tensor:
        """Each gene's inverse dispersion."""
        return (1 + 5 * (self.log_shape(hidden)[:, 0] / 5).tanh()).exp()

    def forward(self, counts: Tensor, mean: Tensor, hidden: Tensor, constant: Tensor) -> Tensor:
        """Each gene's negative log-likelihood."""
        observed = distributions.NegativeBinomial(mu=mean, theta=self.shape(hidden))
        return -observed.log_prob(counts).sum(dim=0)


class Bernoulli(nn.Module):
    """Presence or absence."""

    def forward(self, counts: Tensor, mean: Tensor, hidden: Tensor, constant: Tensor) -> Tensor:
        """Each gene's negative log-likelihood."""
        return F.binary_cross_entropy(mean.clamp(max=1), counts, reduction="none").sum(dim=0)


class GaussianPrior:
    """The standard normal."""

    def divergence(self, mean: Tensor, scale: Tensor) -> Tensor:
        """Each gene's KL divergence from the prior."""
        return ((mean.square() + scale.square() - 1) / 2 - scale.log()).sum(dim=1)

    def sample(self, n_samples: int, n_latent: int) -> Tensor:
        """Draw latents."""
        return torch.randn(n_samples, n_latent)


class StudentPrior(GaussianPrior):
    """A multivariate Student t: most genes have almost no pattern, and a few have strong ones."""

    def __init__(self, degrees: float) -> None:
        super().__init__()
        self.degrees = degrees

    def divergence(self, mean: Tensor, scale: Tensor) -> Tensor:
        """An upper bound on the KL divergence, by Jensen's inequality, so the ELBO stays one."""
        degrees, n_latent = self.degrees, mean.shape[1]
        power = (degrees + n_latent) / 2
        constant = math.lgamma(degrees / 2) - math.lgamma(power)
        constant += n_latent / 2 * (math.log(degrees / 2) - 1)
        square = (mean.square() + scale.square()).sum(dim=1)
        return power * (square / degrees).log1p() - scale.log().sum(dim=1) + constant

    def sample(self, n_samples: int, n_latent: int) -> Tensor:
        """Draw latents."""
        precision = torch.distributions.Chi2(self.degrees).sample((n_samples, 1)) / self.degrees
        return super().sample(n_samples, n_latent) / precision.sqrt()
