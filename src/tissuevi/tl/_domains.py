"""Tissue domains in one call."""

from collections.abc import Sequence
from typing import Any

from mudata import MuData

from tissuevi.base import reading_once
from tissuevi.data import Data, ExcludedGenes, keys
from tissuevi.gaaest import GAAEST
from tissuevi.gaaest.domains import check_request


@reading_once()
def spatial_domains(
    adata: Data,
    n_domains: int | None = None,
    *,
    key_added: str = keys.DOMAIN,
    layer: Any = None,
    spatial_key: str = keys.SPATIAL,
    sample_key: str | None = None,
    batch_key: str | None = None,
    connectivity_key: str | None = None,
    data_type: Any = "counts",
    modalities: Sequence[str] | None = None,
    method: str | None = None,
    exclude_genes: ExcludedGenes = None,
    train_kwargs: dict[str, Any] | None = None,
    **model_kwargs: Any,
) -> GAAEST:
    """Train GAAEST on `adata`, find its domains, and return the model.

    Parameters
    ----------
    adata
        An AnnData or MuData. Gains `obs[key_added]`, `obs[key_added + "_confidence"]`,
        `obsm["X_gaaest"]` and the rest that `GAAEST.annotate` lists.
    n_domains, method
        See `GAAEST.find_domains`.
    key_added
        The `obs` column for the domains.
    layer, spatial_key, sample_key, batch_key, connectivity_key, data_type, modalities
        See `GAAEST.setup_anndata` and, for a MuData, `GAAEST.setup_mudata`.
    exclude_genes
        Genes to leave out: their names, or a `var` column of True and False.
    train_kwargs
        Passed to `GAAEST.train`.
    **model_kwargs
        Passed to `GAAEST`, such as `smoothing`, `preset` and `seed`.
    """
    check_request(n_domains, method or "consensus", adata.n_obs)
    data = adata.copy() if adata.is_view else adata
    setup = layer, spatial_key, sample_key, batch_key, connectivity_key, data_type
    if isinstance(data, MuData) or modalities:
        GAAEST.setup_mudata(data, *setup, modalities, exclude_genes)
    else:
        GAAEST.setup_anndata(data, *setup, exclude_genes)
    model = GAAEST(data, **model_kwargs)
    model.train(**(train_kwargs or {}))
    model.find_domains(n_domains, method=method)
    model.annotate(adata, key_added)
    return model
