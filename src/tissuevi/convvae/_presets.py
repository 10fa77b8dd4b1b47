"""The two presets, and the settings that users can change in them."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from tissuevi.base import with_choices
from tissuevi.data import check_choice, check_count

Likelihood = Literal["poisson", "nb", "bernoulli"]


@dataclass(frozen=True)
class NetworkSettings:
    """The defaults are those of the default preset. See `SpatialConvVAE` for the public ones."""

    network: Literal["offset", "plain"] = "offset"
    gene_likelihood: Likelihood = "poisson"
    n_latent: int = 20
    n_mc_samples: int = 1
    channels: list[int] = field(default_factory=list)  # of convolutions that end in dense layers
    widths: list[int] = field(default_factory=lambda: [64])
    max_dense_pixels: int = 256
    n_local_scales: int = 4
    local_width: int = 8
    n_rings: int = 1  # the neighbourhoods that the denoiser sees
    denoiser_width: int = 16
    # The pixels × genes that are denoised to score the surest genes; `None` for all genes.
    max_scored_entries: int | None = 12_000_000
    prior_degrees: float = 4.0  # of the offset network's Student prior


@dataclass(frozen=True)
class TrainingSettings:
    """The defaults are those of the default preset."""

    batch_size: int = 64
    max_epochs: int = 100
    max_steps: int | None = 32  # shortens the training where there are many genes
    lr: float = 3e-3
    weight_decay: float = 0
    decay_share: float = 0.5
    early_stopping: bool = True
    denoiser_steps: int = 150


PRESETS = {
    "default": (NetworkSettings(), TrainingSettings()),
    "paper": (
        NetworkSettings(
            "plain",
            n_latent=4,
            channels=[16, 32],
            widths=[1024, 512],
            max_dense_pixels=400,
            n_local_scales=0,
            max_scored_entries=None,
        ),
        TrainingSettings(64, 40, None, 1e-4, decay_share=0, early_stopping=False, denoiser_steps=0),
    ),
}


def make_preset(preset: str, choices: dict[str, Any]) -> tuple[NetworkSettings, TrainingSettings]:
    """The preset with the user's `choices`, checked."""
    check_choice("preset", preset, PRESETS)
    network, training = with_choices(PRESETS[preset][0], choices), PRESETS[preset][1]
    check_choice("gene_likelihood", network.gene_likelihood, get_args(Likelihood))
    check_count("n_latent", network.n_latent)
    check_count("n_mc_samples", network.n_mc_samples)
    if network.gene_likelihood == "bernoulli" and network.network == "offset":
        # Presence and absence have no total to take as an offset, and no counts to split.
        network = replace(
            network, network="plain", channels=[4, 8], n_local_scales=0, max_scored_entries=None
        )
        training = replace(training, batch_size=128, max_steps=2000, denoiser_steps=0)
    return network, training
