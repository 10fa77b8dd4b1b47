"""The two presets, and the settings that users can change in them."""

from typing import Any, NamedTuple

from tissuevi.base import with_choices
from tissuevi.data import check_choice, check_count

from ._module import NetworkSettings
from ._training_plan import TrainingSettings
from .domains import DomainSettings
from .preprocessing import PreprocessingSettings, check_smoothing


class Preset(NamedTuple):
    """The settings of each stage."""

    preprocessing: PreprocessingSettings
    network: NetworkSettings
    training: TrainingSettings
    domains: DomainSettings


PRESETS = {
    "default": Preset(
        PreprocessingSettings(), NetworkSettings(), TrainingSettings(), DomainSettings()
    ),
    "paper": Preset(
        PreprocessingSettings(
            gene_selection="seurat_v3",
            n_top_genes=3000,
            n_pooled_genes=3000,
            target_sum=1e4,
            gene_scaling=1,
            n_components=None,
            whitening=0,
            pool_size=1,
            assumed_smoothing=2,
            follows_smoothing=False,
            n_neighbors=3,
            symmetric_graph=False,
            reliable_depth=0,
        ),
        NetworkSettings(
            stem=False,
            n_hidden=256,
            n_latent=64,
            n_layers=2,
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
            latent_whitening=0,
        ),
        TrainingSettings(max_training_spots=None, n_steps=600, lr=1e-3, decay_share=0),
        DomainSettings(method="gmm"),
    ),
}


def make_preset(preset: str, choices: dict[str, Any]) -> Preset:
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
    if "n_top_genes" in choices:
        choices = {**choices, "n_pooled_genes": choices["n_top_genes"]}
    chosen = Preset._make(with_choices(stage, choices) for stage in PRESETS[preset])
    if (network := chosen.network).n_layers > 1 and network.n_hidden % network.n_heads:
        raise ValueError(f"n_heads={network.n_heads} must divide n_hidden={network.n_hidden}.")
    return chosen
