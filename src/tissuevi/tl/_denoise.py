"""Denoising that ignores space: the baseline for SpatialConvVAE."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import gammaln, xlogy

from tissuevi.data import (
    empty_table,
    gene_identifiers,
    library_sizes,
    membership,
    positions_of,
    read_expression,
)

_SHAPES = np.geomspace(1e-3, 1e4, 85)
_N_SIZE_CLASSES = 64


def _fit_priors(counts: sparse.csc_array, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's Gamma shape and mean, by maximum marginal likelihood over a grid of shapes."""
    n_genes = counts.shape[1]
    gene, values = np.repeat(np.arange(n_genes), np.diff(counts.indptr)), counts.data.astype(float)
    # The likelihood needs a spot's size only roughly, so spots are summed in classes of size.
    size_class = (np.log1p(sizes) / np.log1p(sizes.max()) * (_N_SIZE_CLASSES - 1)).astype(int)
    n_spots = np.bincount(size_class, minlength=_N_SIZE_CLASSES)
    class_size = np.bincount(size_class, sizes, _N_SIZE_CLASSES) / n_spots.clip(min=1)
    totals = (membership(size_class, _N_SIZE_CLASSES) @ counts).toarray().T.astype(float)
    level, levels = pd.factorize(values)
    histogram = sparse.csr_array((np.ones(len(values)), (gene, level)), (n_genes, len(levels)))

    likelihoods, means = [], []
    mean = totals.sum(axis=1, keepdims=True) / sizes.sum() + 1e-30
    for shape in _SHAPES[::-1]:
        for _ in range(2):
            weights = 1 / (shape + mean * class_size)
            exposure = weights @ (n_spots * class_size)
            mean = ((weights * totals).sum(axis=1) / exposure)[:, None] + 1e-30
        odds = mean * class_size / shape
        by_class = xlogy(totals, odds) - (totals + shape * n_spots) * np.log1p(odds)
        by_count = histogram @ (gammaln(levels + shape) - gammaln(shape))
        likelihoods.append(by_class.sum(axis=1) + by_count)
        means.append(mean[:, 0])
    best = np.argmax(likelihoods, axis=0)
    return _SHAPES[::-1][best], np.array(means)[best, np.arange(n_genes)]


def gamma_poisson_denoise(
    adata: AnnData,
    *,
    layer: str | None = None,
    gene_list: Sequence[str] | None = None,
    library_size: float | Literal["observed"] = 1e4,
) -> pd.DataFrame:
    """Shrink each count towards its gene's mean, under a Gamma prior fitted to that gene.

    This empirical Bayes estimate uses neither coordinates nor other genes.

    Parameters
    ----------
    adata
        Raw counts. Left unchanged.
    layer
        The layer to use instead of `X`.
    gene_list
        The genes to return; by default all.
    library_size
        The total count that each spot is scaled to; `"observed"` gives expected counts.

    Returns
    -------
    The posterior means, spots × genes.
    """
    expression, positions = read_expression(adata, layer), np.arange(adata.n_vars)
    if gene_list is not None:
        positions = positions_of(gene_list, gene_identifiers(adata.var), "the data's genes")
    table = empty_table(adata.n_obs, len(positions))
    expression.check()
    counts, genes, sizes = (
        expression.columns(positions),
        adata.var_names[positions],
        expression.totals,
    )
    scale = library_sizes(library_size, sizes)
    counts.toarray(out=table)
    shape, mean = _fit_priors(counts.tocsc(), sizes)
    step = max(100_000 // len(genes), 1)
    for start in range(0, len(table), step):
        rows = slice(start, start + step)
        table[rows] += shape
        table[rows] *= scale[rows, None] * mean / (shape + sizes[rows, None] * mean)
    return pd.DataFrame(table, index=adata.obs_names, columns=genes, copy=False)
