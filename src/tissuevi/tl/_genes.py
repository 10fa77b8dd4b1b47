"""Gene patterns in one call."""

from typing import Any

from mudata import MuData

from tissuevi.base import reading_once
from tissuevi.convvae import SpatialConvVAE
from tissuevi.convvae.grid import GridKind
from tissuevi.data import (
    Data,
    ExcludedGenes,
    check_count,
    free_key,
    gene_identifiers,
    keys,
    one_modality,
    record_run,
)


@reading_once()
def gene_patterns(
    adata: Data,
    n_modules: int | None = None,
    *,
    key_added: str = keys.SPATIAL,
    layer: str | None = None,
    spatial_key: str = keys.SPATIAL,
    sample_key: str | None = None,
    grid: GridKind = "auto",
    bin_size: float | None = None,
    image_key: str | None = None,
    modality: str | None = None,
    exclude_genes: ExcludedGenes = None,
    train_kwargs: dict[str, Any] | None = None,
    **model_kwargs: Any,
) -> SpatialConvVAE:
    """Train SpatialConvVAE on `adata`, score and group its genes, and return the model.

    Parameters
    ----------
    adata
        Gains `varm["X_convvae"]`; the `var` columns `key_added` + `"_score"`, `"_pval"`, `"_qval"`,
        `"_module"` and `"_strength"`; `obsm[key_added + "_module_scores"]`; and in `uns`,
        `key_added` + `"_params"` and `"_modules"`, which is `SpatialConvVAE.describe_modules`.
        If another key's run holds the latent's place, it goes to `"X_convvae_" + key_added`.
    n_modules
        See `SpatialConvVAE.find_modules`.
    key_added
        The prefix of the keys written.
    layer, spatial_key, sample_key, grid, bin_size, image_key, exclude_genes
        See `SpatialConvVAE.setup_anndata`.
    modality
        In a MuData, the modality to model and to write to; by default `"rna"`.
    train_kwargs
        Passed to `SpatialConvVAE.train`.
    **model_kwargs
        Passed to `SpatialConvVAE`, such as `preset` and `seed`.
    """
    _, target = one_modality(adata, modality)
    if n_modules is not None:
        check_count("n_modules", n_modules, maximum=target.n_vars)
    data = adata.copy() if adata.is_view else adata
    setup = layer, spatial_key, sample_key, grid, bin_size, image_key
    if isinstance(data, MuData):
        SpatialConvVAE.setup_mudata(data, *setup, modality, exclude_genes)
    else:
        SpatialConvVAE.setup_anndata(data, *setup, exclude_genes)
    model = SpatialConvVAE(data, **model_kwargs)
    model.train(**(train_kwargs or {}))
    genes = model.get_spatial_genes()
    modules, scores = model.find_modules(n_modules), model.get_module_scores()
    strengths = model.get_module_genes().set_index("gene")["strength"]

    latent_key = free_key(target, key_added, keys.GENE_LATENT, keys.SCORE_SUFFIX, target.var)
    for name, column in genes.items():
        target.var[f"{key_added}_{name}"] = column.to_numpy()
    target.var[key_added + keys.MODULE_SUFFIX] = modules.array
    target.var[key_added + keys.STRENGTH_SUFFIX] = strengths.reindex(
        gene_identifiers(target.var)
    ).array
    target.varm[latent_key] = model.get_latent_representation()
    target.obsm[key_added + keys.MODULE_SCORES_SUFFIX] = scores
    target.uns[key_added + keys.MODULES_SUFFIX] = model.describe_modules(scores).reset_index()
    slots = {"spatial_key": spatial_key, "sample_key": sample_key, "layer": layer}
    record_run(target, key_added, **slots, use_rep=latent_key, **model.describe_run())
    target.uns.pop(key_added + keys.MODULE_SUFFIX + keys.COLORS_SUFFIX, None)
    return model
