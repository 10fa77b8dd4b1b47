"""The two recipes, and the settings that users can change in them."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, cast

import numpy as np

from tissuevi._checks import check_choice, check_count
from tissuevi.cluster import Method
from tissuevi.pp._graph import USUAL, Neighborhoods


@dataclass(frozen=True)
class Recipe:
    """Every value that defines a GAAEST model. See `GAAEST` for the public ones."""

    gene_selection: Literal["autocorrelation", "seurat_v3"]
    n_top_genes: int
    target_sum: float | None  # None: the median library size
    gene_scaling: float  # 1 gives every gene the same variance, and 0 leaves each its own
    n_components: int | None  # None: the network sees the genes themselves
    whitening: float
    pool_size: int | None  # None: measured in the data
    n_neighbors: int
    symmetric_graph: bool
    smoothing: float | None  # None: measured in the data
    follows_smoothing: bool  # attention and every clustering method do; else only the consensus
    self_weight: float  # a spot's weight in its own neighbourhood; a neighbour's is 1
    reliable_depth: float  # spots below this share of the median library size weigh less
    stem: bool  # a dense layer on each spot before any attention
    n_hidden: int
    n_latent: int
    n_layers: int
    n_heads: int
    decodes_counts: bool  # beside the inputs, if the data is one modality of counts
    views: Literal["split", "permuted"]
    input_noise: float
    projection_head: bool
    temperature: float
    max_contrast_spots: int
    n_context_clusters: int
    context_sharpness: float
    reconstruction_weight: float
    local_weight: float
    global_weight: float
    context_weight: float
    max_training_spots: int | None
    n_steps: int
    lr: float
    weight_decay: float
    decay_share: float  # the last share of the steps, in which the learning rate falls to zero
    latent_whitening: float
    method: Method
    neighborhoods: Neighborhoods = USUAL
    # A spot with fewer counts, or with less than this share of the median, is a weak witness.
    enough_counts: float = 4
    enough_share: float = 0.1
    empty_spot_doubt: float = 0.5  # its probabilities are this far on the way to equal ones

    def at_scale(self, smoothing: float) -> Self:
        """With this smoothing. The less of it, the more a spot counts in its own embedding."""
        self_weight = 1 + 6 / max(smoothing, 0.1) ** 2 if self.follows_smoothing else 1
        return replace(self, smoothing=smoothing, self_weight=self_weight)


PRESETS = {
    "default": Recipe(
        gene_selection="autocorrelation",
        n_top_genes=2000,
        target_sum=None,
        gene_scaling=0.5,
        n_components=40,
        whitening=0.5,
        pool_size=None,
        n_neighbors=6,
        symmetric_graph=True,
        smoothing=None,
        follows_smoothing=True,
        self_weight=1,
        reliable_depth=0.1,
        stem=True,
        n_hidden=64,
        n_latent=32,
        n_layers=1,
        n_heads=1,
        decodes_counts=True,
        views="split",
        input_noise=0.5,
        projection_head=False,
        temperature=0.3,
        max_contrast_spots=512,
        n_context_clusters=12,
        context_sharpness=20,
        reconstruction_weight=1,
        local_weight=0.6,
        global_weight=0.02,
        context_weight=0.02,
        max_training_spots=65_536,
        n_steps=48,
        lr=2.5e-2,
        weight_decay=0,
        decay_share=2 / 3,
        latent_whitening=0.3,
        method="consensus",
    ),
    "paper": Recipe(
        gene_selection="seurat_v3",
        n_top_genes=3000,
        target_sum=1e4,
        gene_scaling=1,
        n_components=None,
        whitening=0,
        pool_size=1,
        n_neighbors=3,
        symmetric_graph=False,
        smoothing=2,
        follows_smoothing=False,
        self_weight=1,
        reliable_depth=0,
        stem=False,
        n_hidden=256,
        n_latent=64,
        n_layers=2,
        n_heads=1,
        decodes_counts=False,
        views="permuted",
        input_noise=0,
        projection_head=True,
        temperature=0.5,
        max_contrast_spots=8192,
        n_context_clusters=7,
        context_sharpness=100,
        reconstruction_weight=10,
        local_weight=1,
        global_weight=1,
        context_weight=1,
        max_training_spots=None,
        n_steps=600,
        lr=1e-3,
        weight_decay=0,
        decay_share=0,
        latent_whitening=0,
        method="gmm",
    ),
}

# In shallow data each gene says little, so more of them are worth their noise.
POOLED: dict[str, Any] = {"n_top_genes": 5000}

MAX_SMOOTHING_STEPS = 100


def check_smoothing(smoothing: object) -> None:
    """Refuse anything but a number of diffusion steps."""
    is_number = isinstance(smoothing, int | float | np.number) and not isinstance(smoothing, bool)
    if not (is_number and 0 <= cast(float, smoothing) <= MAX_SMOOTHING_STEPS):
        raise ValueError(
            f"smoothing must be a number from 0 to {MAX_SMOOTHING_STEPS}, not {smoothing!r}."
        )


def make_recipe(preset: str, choices: dict[str, Any]) -> Recipe:
    """The preset with the user's `choices`, checked."""
    check_choice("preset", preset, PRESETS)
    for name, value in choices.items():
        if name.startswith("n_") or name == "pool_size":
            check_count(name, value, minimum=2 if name in ("n_top_genes", "n_latent") else 1)
        elif name == "smoothing":
            check_smoothing(value)
        elif name == "temperature" and not value >= 0.05:
            raise ValueError(f"temperature must be at least 0.05, not {value!r}.")
        elif not 0 <= value < float("inf"):
            raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
    recipe = replace(PRESETS[preset], **choices)
    if recipe.n_layers > 1 and recipe.n_hidden % recipe.n_heads:
        raise ValueError(f"n_heads={recipe.n_heads} must divide n_hidden={recipe.n_hidden}.")
    return recipe
