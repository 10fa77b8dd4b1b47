"""Gene patterns in one call."""

from typing import Any

from anndata import AnnData

from tissuevi import _constants as keys
from tissuevi._checks import check_count
from tissuevi._inputs import gene_identifiers
from tissuevi.convvae import SpatialConvVAE
from tissuevi.convvae._grid import GridKind
from tissuevi.convvae._significance import FDR


def gene_patterns(
    adata: AnnData,
    n_modules: int | None = None,
    *,
    key_added: str = keys.SPATIAL,
    layer: str | None = None,
    spatial_key: str = keys.SPATIAL,
    sample_key: str | None = None,
    grid: GridKind = "auto",
    bin_size: float | None = None,
    image_key: str | None = None,
    train_kwargs: dict[str, Any] | None = None,
    **model_kwargs: Any,
) -> SpatialConvVAE:
    """Train SpatialConvVAE on `adata`, score and group its genes, and return the model.

    Parameters
    ----------
    adata
        Gains `varm["X_convvae"]`; the `var` columns `key_added` + `"_score"`, `"_pval"`, `"_qval"`
        and `"_module"`; and `obsm[key_added + "_module_scores"]`.
    n_modules
        See `SpatialConvVAE.find_modules`.
    key_added
        The prefix of the keys written.
    layer, spatial_key, sample_key, grid, bin_size, image_key
        See `SpatialConvVAE.setup_anndata`.
    train_kwargs
        Passed to `SpatialConvVAE.train`.
    **model_kwargs
        Passed to `SpatialConvVAE`, such as `preset` and `seed`.
    """
    if n_modules is not None:
        check_count("n_modules", n_modules, maximum=adata.n_vars)
    data = adata.copy() if adata.is_view else adata
    SpatialConvVAE.setup_anndata(
        data, layer, spatial_key, sample_key, grid=grid, bin_size=bin_size, image_key=image_key
    )
    model = SpatialConvVAE(data, **model_kwargs)
    model.train(**(train_kwargs or {}))
    genes = model.get_spatial_genes()
    patterned = gene_identifiers(adata.var)[genes["qval"].to_numpy() <= FDR]
    modules = model.find_modules(n_modules, gene_list=patterned)

    for name, column in genes.items():
        adata.var[f"{key_added}_{name}"] = column.to_numpy()
    adata.var[key_added + keys.MODULE_SUFFIX] = modules.array
    adata.varm[keys.GENE_LATENT] = model.get_latent_representation()
    adata.obsm[key_added + keys.MODULE_SCORES_SUFFIX] = model.get_module_scores()
    adata.uns.pop(key_added + keys.MODULE_SUFFIX + keys.COLORS_SUFFIX, None)
    return model
