"""Bring the content of an older model file up to date, one function for each format.

They work on the file's plain data and spell out the values of their time, so that no later change
of a default or a class can alter a saved model.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

KIND = "__kind__"

_KINDS_OF_FORMAT_1 = {
    "Modality": "modality",
    "FeatureMap": "gene_scaler",
    "BatchCorrection": "batch_correction",
    "Effects": "batch_effects",
    "Components": "components",
    "DomainClassifier": "domain_rule",
    "Spots": "spots",
    "Grid": "grid",
    "Lattice": "lattice",
}


def _with_declared_kinds(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_declared_kinds, value))
    if not isinstance(value, dict):
        return value
    fields = {key: _with_declared_kinds(item) for key, item in value.items()}
    if KIND in fields:
        fields[KIND] = _KINDS_OF_FORMAT_1.get(fields[KIND], fields[KIND])
    return fields


def _part(kind: str, source: dict[str, Any], names: str, **added: Any) -> dict[str, Any]:
    return {KIND: kind, **{name: source[name] for name in names.split()}, **added}


def _gaaest_to_format_2(attributes: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
    recipe, modalities = attributes.pop("recipe_"), attributes.pop("modalities_")
    if recipe["stem"]:
        # The inputs now pass the stem too. Weights of zero leave them out again.
        n_inputs, name = weights["encoder.stem.0.weight"].shape[1], "encoder.layers.0.weight"
        weights[name] = F.pad(weights[name], (0, 0, n_inputs, 0))
    if (rule := attributes.pop("classifier_")) is not None:
        rule |= {"self_weight": recipe["self_weight"], "repeats": None}
        rule["children"] = [None] * len(rule["names"])
    attributes["domains_"] = {
        KIND: "domains",
        "settings": _part("domain_settings", recipe, "method", empty_spot_doubt=0.5),
        "rule": rule,
        "stability": attributes.pop("stability_"),
    }
    attributes["network_"] = _part(
        "network",
        recipe,
        "stem n_hidden n_latent n_layers n_heads views input_noise projection_head temperature "
        "max_contrast_spots n_context_clusters context_sharpness reconstruction_weight "
        "local_weight global_weight context_weight",
        decodes_counts=False,
        latent_whitening=0,
    )
    attributes["training_"] = _part(
        "training", recipe, "n_steps lr weight_decay decay_share", max_training_spots=None
    )
    settings = _part(
        "preprocessing_settings",
        recipe,
        "gene_selection n_top_genes target_sum n_components whitening pool_size n_neighbors "
        "symmetric_graph reliable_depth",
        n_pooled_genes=recipe["n_top_genes"],
        gene_scaling=1,
        smoothing=attributes["init_params_"]["non_kwargs"]["smoothing"],
        assumed_smoothing=None,
        follows_smoothing=recipe["n_components"] is not None,
        enough_counts=4,
        enough_share=0.1,
        neighborhoods={
            KIND: "neighborhoods",
            "tie_tolerance": 1e-3,
            "gap_factor": 5.0,
            "n_diffused": 6,
            "diffusion_rate": 0.7,
            "n_interpolated": 4,
        },
    )
    attributes["preprocessor_"] = {
        KIND: "preprocessor",
        "settings": settings,
        "scale": _part("scale", recipe, "pool_size smoothing self_weight"),
        "modalities": modalities,
    }
    for modality in modalities:
        modality["scaler"] = modality.pop("features") | {"clip": 10.0, "aliases": []}
        modality["known"] = None
        if modality["batches"] is not None:
            modality["batches"]["sections"] = {}
            modality["batches"]["matching"] = {
                KIND: "batch_matching",
                "max_spots": 8000,
                "patch_size": 256,
                "smoothing": 3,
                "diffusion_rate": 0.7,
                "n_places": 1000,
                "n_mutual": 5,
                "max_steps": 30,
                "max_gain": 8.0,
                "gain_prior": 3,
                "trust": [[0, 1], [1, 1]],
                "plausibility": None,
            }


def _denoiser_to_format_2(weights: dict[str, torch.Tensor]) -> None:
    """It has more inputs and one more output now. Weights of zero leave them out again."""
    width, n_pixels = len(weights["denoiser.first.bias"]), len(weights["network.loadings"])
    paddings = {
        "per_gene.0.weight": (0, 1),
        "first.weight": (1, 0),
        "last.weight": (0, 0, 1, 0),
        "last.bias": (1, 0),
    }
    for name, padding in paddings.items():
        weights[f"denoiser.{name}"] = F.pad(weights[f"denoiser.{name}"], padding)
    weights["denoiser.pattern_kernels"] /= 5
    weights["denoiser.pixel_features"] = torch.zeros(n_pixels, 3)
    weights["denoiser.per_pixel.weight"] = torch.zeros(width, 3)


def _convvae_to_format_2(attributes: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
    if "denoiser.first.bias" in weights:
        _denoiser_to_format_2(weights)
    if (genes := attributes["modules_"]) is not None:
        unknown = {"strengths": None, "reproducibility": None}
        attributes["modules_"] = {KIND: "gene_modules", "genes": genes, **unknown, "n_blurs": 0}
    recipe = attributes.pop("recipe_")
    attributes["network_"] = _part(
        "network",
        recipe,
        "network gene_likelihood n_latent n_mc_samples channels widths max_dense_pixels",
        prior_degrees=4.0,
        n_local_scales=0,
        local_width=0,
        max_scored_entries=None,
        n_rings=3,
        denoiser_width=16,
    )
    attributes["training_"] = _part(
        "training",
        recipe,
        "batch_size max_epochs max_steps lr decay_share early_stopping denoiser_steps",
        weight_decay=0,
    )


def _to_format_2(content: dict[str, Any]) -> None:
    """Format 1 named its parts after classes, and left some numbers to the code."""
    attributes = content["attr_dict"] = _with_declared_kinds(content["attr_dict"])
    if attributes["registry_"]["model_name"] == "GAAEST":
        _gaaest_to_format_2(attributes, content["model_state_dict"])
    else:
        _convvae_to_format_2(attributes, content["model_state_dict"])
    content["tissuevi_stages"] = {"preprocessor": 1, "module": 1, "analysis": 1}


# The first takes format 1 to format 2, in place.
MIGRATIONS: list[Callable[[dict[str, Any]], None]] = [_to_format_2]
