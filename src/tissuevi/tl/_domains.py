"""Tissue domains in one call."""

from collections.abc import Sequence
from typing import Any

from mudata import MuData

from tissuevi.base import reading_once
from tissuevi.data import Data, ExcludedGenes, keys, read_marks, spot_table
from tissuevi.gaaest import GAAEST
from tissuevi.gaaest.domains import check_request


@reading_once()
def spatial_domains(
    adata: Data,
    n_domains: int | None = None,
    *,
    labels_key: str | None = None,
    cell_type_key: str | None = None,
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
    labels_key
        An `obs` column in which some spots are marked. The domains are then learned from those, and
        `n_domains` is their total, new ones included; see `GAAEST.learn_domains`.
    cell_type_key
        An `obs` column of cell types to find niches in, instead of any expression.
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
    if labels_key is not None:
        marks = read_marks(spot_table(adata).obs, labels_key).remove_unused_categories()
        if (n_new := (n_domains or len(marks.categories)) - len(marks.categories)) < 0:
            raise ValueError(f"n_domains={n_domains}, but the labels name {len(marks.categories)}.")
        if labels_key == key_added:
            raise ValueError(
                f"That would replace the marks in obs[{labels_key!r}]. Pass another key_added."
            )
    if cell_type_key is not None and isinstance(adata, MuData):
        raise ValueError("cell_type_key takes an AnnData. Pass one modality.")
    data = adata.copy() if adata.is_view else adata
    setup = layer, spatial_key, sample_key, batch_key, connectivity_key, data_type
    if isinstance(data, MuData) or modalities:
        GAAEST.setup_mudata(data, *setup, modalities, exclude_genes)
    else:
        GAAEST.setup_anndata(data, *setup, exclude_genes, cell_type_key)
    model = GAAEST(data, **model_kwargs)
    model.train(**(train_kwargs or {}))
    if labels_key is None:
        model.find_domains(n_domains, method=method)
    else:
        model.learn_domains(labels_key, n_new)
    model.annotate(adata, key_added)
    return model
