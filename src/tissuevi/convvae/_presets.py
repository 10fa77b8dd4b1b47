"""The two recipes, and the settings that users can change in them."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from tissuevi._checks import check_choice, check_count

Likelihood = Literal["poisson", "nb", "bernoulli"]


@dataclass(frozen=True)
class Recipe:
    """Every value that defines a SpatialConvVAE. See that class for the public ones."""

    network: Literal["offset", "plain"]
    gene_likelihood: Likelihood
    n_latent: int
    n_mc_samples: int
    channels: list[int]
    widths: list[int]
    max_dense_pixels: int
    batch_size: int
    max_epochs: int
    max_steps: int | None  # shortens the training where there are many genes
    lr: float
    decay_share: float
    early_stopping: bool
    denoiser_steps: int
    n_rings: int = 3  # the neighbourhoods that the denoiser sees
    denoiser_width: int = 16
    prior_degrees: float = 4.0  # of the offset network's Student prior


PRESETS = {
    "default": Recipe(
        network="offset",
        gene_likelihood="poisson",
        n_latent=20,
        n_mc_samples=1,
        channels=[4, 8],
        widths=[64],
        max_dense_pixels=256,
        batch_size=128,
        max_epochs=100,
        max_steps=400,
        lr=3e-3,
        decay_share=0.5,
        early_stopping=True,
        denoiser_steps=300,
    ),
    "paper": Recipe(
        network="plain",
        gene_likelihood="poisson",
        n_latent=4,
        n_mc_samples=1,
        channels=[16, 32],
        widths=[1024, 512],
        max_dense_pixels=400,
        batch_size=64,
        max_epochs=40,
        max_steps=None,
        lr=1e-4,
        decay_share=0,
        early_stopping=False,
        denoiser_steps=0,
    ),
}

# Presence and absence have no total to take as an offset, and no counts to split.
_BINARY: dict[str, Any] = {"network": "plain", "max_steps": 2000, "denoiser_steps": 0}


def make_recipe(preset: str, choices: dict[str, Any]) -> Recipe:
    """The preset with the user's `choices`, checked."""
    check_choice("preset", preset, PRESETS)
    recipe = replace(PRESETS[preset], **choices)
    check_choice("gene_likelihood", recipe.gene_likelihood, get_args(Likelihood))
    check_count("n_latent", recipe.n_latent)
    check_count("n_mc_samples", recipe.n_mc_samples)
    if recipe.gene_likelihood == "bernoulli" and recipe.network == "offset":
        recipe = replace(recipe, **_BINARY)
    return recipe
