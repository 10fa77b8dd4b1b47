"""What the domains are made of, and where they occur."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from tissuevi import _constants as keys
from tissuevi._checks import check_key
from tissuevi._inputs import (
    Data,
    DataType,
    gene_identifiers,
    one_modality,
    read_expression,
    read_groups,
    spot_table,
)
from tissuevi._runs import run_setting


def _labels(table: AnnData, key: str) -> pd.Categorical:
    check_key("key", key, table.obs, "adata.obs")
    return pd.Categorical(table.obs[key])


def domain_markers(
    adata: Data,
    key: str = keys.DOMAIN,
    *,
    layer: str | None = None,
    data_type: DataType | None = None,
    modality: str | None = None,
    **rank_kwargs: Any,
) -> pd.DataFrame:
    """Rank each domain's genes against all other spots, with scanpy, on unsmoothed values.

    Counts are scaled to the median library size and logged first, in a copy. The domains come from
    the same genes and spots are not independent, so read the p-values as a ranking.

    Parameters
    ----------
    adata
        Left unchanged. Spots without a label or without counts are skipped.
    key
        The `obs` column of domains.
    layer, data_type
        See `GAAEST.setup_anndata`. By default those that `tl.spatial_domains` was given.
    modality
        In a MuData, the modality to rank; by default `"rna"`.
    **rank_kwargs
        Passed to `scanpy.tl.rank_genes_groups`, such as `method="wilcoxon"` or `n_genes=20`.

    Returns
    -------
    pandas.DataFrame
        The table of `scanpy.get.rank_genes_groups_df`, with the best genes of each `group` first.
    """
    import scanpy as sc

    labels = _labels(spot_table(adata), key)
    name, source = one_modality(adata, modality)
    data_type = data_type or run_setting(source, key, "data_type")
    expression = read_expression(
        source, layer or run_setting(source, key, "layer"), data_type, name
    )
    is_used = (labels.codes >= 0) & ((expression.totals > 0) | (data_type == "normalized"))
    logged = AnnData(sparse.csr_matrix(expression.rows(np.flatnonzero(is_used))))
    logged.var_names = gene_identifiers(source.var)
    logged.obs["group"] = labels[is_used].remove_unused_categories().rename_categories(str)
    sizes = logged.obs["group"].value_counts(sort=False)
    if len(sizes) < 2:
        raise ValueError(f"adata.obs[{key!r}] needs at least two domains to compare.")
    if data_type != "normalized":
        sc.pp.normalize_total(logged)
        sc.pp.log1p(logged)
    groups = sizes.index[sizes > 1].tolist()
    # Values used as given may be negative, which leaves their fold changes undefined.
    with warnings.catch_warnings(), np.errstate(invalid="ignore"):
        warnings.simplefilter("ignore", pd.errors.PerformanceWarning)
        sc.tl.rank_genes_groups(
            logged, "group", **{"groups": groups, "method": "t-test", **rank_kwargs}
        )
    return sc.get.rank_genes_groups_df(logged, group=None)


def domain_composition(
    adata: Data, key: str = keys.DOMAIN, sample_key: str | None = None, *, normalize: bool = True
) -> pd.DataFrame:
    """Sections × domains: the share of each section's labelled spots that lies in each domain.

    Parameters
    ----------
    adata
        Left unchanged.
    key
        The `obs` column of domains.
    sample_key
        The `obs` column that gives the rows, such as sections, patients or conditions. By default
        the sections that `tl.spatial_domains` was given.
    normalize
        `False` gives numbers of spots.
    """
    table = spot_table(adata)
    labels, sample_key = _labels(table, key), sample_key or run_setting(table, key, "sample_key")
    read_groups(table.obs, "sample_key", sample_key)
    sections = np.full(table.n_obs, "all") if sample_key is None else table.obs[sample_key].array
    counts = pd.Series(labels).groupby(sections, observed=True).value_counts().unstack()
    counts = counts.reindex(columns=labels.categories).rename_axis(index=sample_key, columns=key)
    return counts.div(counts.sum(axis=1).clip(lower=1), axis=0) if normalize else counts
