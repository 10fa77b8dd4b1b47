"""The genes that mark each domain."""

import warnings
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, stats

from tissuevi.data import (
    BLOCK_ENTRIES,
    Data,
    DataType,
    Expression,
    announced,
    check_count,
    gene_identifiers,
    in_threads,
    is_excluded,
    keys,
    members,
    one_modality,
    read_domains,
    read_expression,
    read_groups,
    run_setting,
    spot_table,
)

from ._enrichment import Contrast, Sums, contrast, enrichment, joined

# A domain that fills its sections has less of its evidence inside them, and is compared across.
MIN_SHARE_WITHIN = 0.1


def _compared(
    expression: Expression, spots: np.ndarray, labels: pd.Categorical, sections: np.ndarray
) -> tuple[Contrast, Sums]:
    """Of the `spots`, which have the `labels` and `sections`. Only a block is read at a time."""
    codes, data_type = labels.codes.astype(np.intp), expression.data_type
    whole: list[Sums] = []
    block_size = expression.spots_holding(BLOCK_ENTRIES)

    def block_sums(rows: np.ndarray) -> Sums:
        sums = Sums.of(expression.rows(spots[rows]), codes[rows], len(labels.categories), data_type)
        return Sums(
            *(part if part is sums.depths else part[:, ~expression.left_out] for part in sums)
        )

    def section_contrast(rows: np.ndarray) -> Contrast:
        blocks = np.array_split(rows, -(-len(rows) // max(block_size, 1)))
        own = reduce(Sums.plus, in_threads(block_sums, blocks))
        whole[:] = [reduce(Sums.plus, whole, own)]
        return contrast(own, data_type)

    if len(parts := members(sections)) == 1:
        return section_contrast(parts[0]), whole[0]
    within, across = joined(map(section_contrast, parts), data_type), contrast(whole[0], data_type)
    is_within = within.weight >= MIN_SHARE_WITHIN * across.weight
    pairs = zip(within, across, strict=True)
    return Contrast(*(np.where(is_within, *pair) for pair in pairs)), whole[0]


def _marker_table(
    found: Contrast, sums: Sums, groups: pd.Index, genes: pd.Index, data_type: DataType
) -> pd.DataFrame:
    folds, z_scores, pvalues = enrichment(found, data_type)
    # The largest score that noise gives among so many genes is taken off every effect.
    noise = np.sqrt(2 * np.log(len(genes) + 1))
    scores = folds * (1 - noise / np.abs(z_scores).clip(min=noise))
    sizes, n_expressing = sums.depths[:, :1], sums.n_expressing
    columns = {
        "scores": scores,
        "logfoldchanges": folds,
        "pvals": pvalues,
        "pvals_adj": stats.false_discovery_control(pvalues, axis=1),
        "pct_nz_group": n_expressing / sizes,
        "pct_nz_reference": (n_expressing.sum(axis=0) - n_expressing) / (sizes.sum() - sizes),
    }
    order = np.lexsort([-z_scores, -scores])
    group = pd.Categorical.from_codes(np.indices(order.shape)[0].ravel(), groups)
    ranked = {name: np.take_along_axis(each, order, 1).ravel() for name, each in columns.items()}
    return pd.DataFrame({"group": group, "names": genes[order.ravel()], **ranked})


def _scanpy_table(
    values: sparse.csr_array,
    labels: pd.Categorical,
    genes: pd.Index,
    data_type: DataType,
    options: dict[str, Any],
) -> pd.DataFrame:
    import scanpy as sc

    logged = AnnData(sparse.csr_matrix(values))
    logged.var_names, logged.obs["group"] = genes, labels
    if data_type != "normalized":
        sc.pp.normalize_total(logged)
        sc.pp.log1p(logged)
    groups = labels.categories[np.bincount(labels.codes) > 1].tolist()
    # Values used as given may be negative, which leaves their fold changes undefined.
    with warnings.catch_warnings(), np.errstate(invalid="ignore"):
        warnings.simplefilter("ignore", pd.errors.PerformanceWarning)
        sc.tl.rank_genes_groups(
            logged, "group", **{"groups": groups, "method": "t-test", **options}
        )
    return sc.get.rank_genes_groups_df(logged, group=None)


@announced("Testing for markers")
def domain_markers(
    adata: Data,
    key: str = keys.DOMAIN,
    *,
    n_genes: int | None = None,
    layer: str | None = None,
    data_type: DataType | None = None,
    sample_key: str | None = None,
    modality: str | None = None,
    labels: pd.Categorical | None = None,
    **rank_kwargs: Any,
) -> pd.DataFrame:
    """Test and rank each domain's genes against the other spots, on the measured values.

    The test allows for each spot's depth and for overdispersion, and holds for small domains. In a
    study, spots are compared within their section, and a marker must hold across sections.

    Parameters
    ----------
    adata
        Left unchanged. Spots without a label or without counts are skipped.
    key
        The `obs` column of domains.
    n_genes
        How many genes to return for each domain; by default all.
    layer, data_type, sample_key
        See `GAAEST.setup_anndata`. By default those that `tl.spatial_domains` was given.
    modality
        In a MuData, the modality to rank; by default `"rna"`.
    labels
        The spots' domains, if they are not in `obs`.
    **rank_kwargs
        Any of these, such as `method="wilcoxon"`, gives `scanpy.tl.rank_genes_groups` on logged
        counts instead. It allows for neither depth nor sections.

    Returns
    -------
    pandas.DataFrame
        A row for each `group` and gene (`names`), the best first. `scores` is the log2 fold change
        (`logfoldchanges`), shrunk to zero where it is uncertain. `pvals` and `pvals_adj` test for
        a rise in the domain. `pct_nz_group` and `pct_nz_reference` are the shares of spots that
        express the gene inside and outside it.
    """
    if n_genes is not None:
        check_count("n_genes", n_genes)
    table, (name, source) = spot_table(adata), one_modality(adata, modality)
    labels = read_domains(table.obs, key) if labels is None else pd.Categorical(labels)
    sample_key = sample_key or run_setting(table, key, "sample_key")
    sections = read_groups(table.obs, "sample_key", sample_key).codes
    data_type = data_type or run_setting(source, key, "data_type")
    layer = layer or run_setting(source, key, "layer")
    left_out = is_excluded(source.var, run_setting(source, key, "exclude_genes"), must_exist=False)
    expression = read_expression(source, layer, data_type, name, left_out)
    genes = gene_identifiers(source.var)

    is_used = (labels.codes >= 0) & ((expression.totals > 0) | (data_type == "normalized"))
    labels = labels[is_used].remove_unused_categories().rename_categories(str)
    if len(labels.categories) < 2:
        raise ValueError(f"adata.obs[{key!r}] needs at least two domains to compare.")
    spots, genes = np.flatnonzero(is_used), genes[~expression.left_out]
    if rank_kwargs:
        values = expression.rows(spots)[:, ~expression.left_out]
        return _scanpy_table(values, labels, genes, data_type, {"n_genes": n_genes, **rank_kwargs})
    found, sums = _compared(expression, spots, labels, sections[is_used])
    markers = _marker_table(found, sums, labels.categories, genes, data_type)
    return (
        markers.groupby("group", observed=True).head(n_genes or len(genes)).reset_index(drop=True)
    )
