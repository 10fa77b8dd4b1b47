"""Moran's I: as a measure of sparse values, and as a test on counts."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import sparse, stats
from torch import Tensor

from tissuevi.data import in_threads, membership
from tissuevi.linalg import SparseMatrix

from ._graph import neighbor_mean

_SPOTS_PER_BLOCK = 512


def morans_i(
    values: sparse.csr_array, graph: sparse.csr_array, groups: np.ndarray | None = None
) -> np.ndarray:
    """Moran's I of each column, with row-normalised weights; 0 for a constant column.

    Values count from the mean of their own group, so a difference between groups adds nothing.
    """
    weights = neighbor_mean(graph)
    summing = membership(np.zeros(values.shape[0], int) if groups is None else groups).astype(float)
    sums, lagged = ((rows @ values).toarray() for rows in (summing, summing @ weights))
    means = sums / summing.sum(axis=1).clip(min=1)[:, None]

    # In blocks, because the neighbour means are several times denser than the values.
    def block_products(start: int) -> np.ndarray:
        spots = slice(start, start + _SPOTS_PER_BLOCK)
        return (weights[spots] @ values).multiply(values[spots]).sum(axis=0, dtype=np.float64)

    blocks = in_threads(block_products, range(0, values.shape[0], _SPOTS_PER_BLOCK))
    products = sum(blocks) - (means * lagged).sum(axis=0)
    total = np.bincount(values.indices, values.data.astype(np.float64) ** 2, values.shape[1])
    squares = total - (means * sums).sum(axis=0)
    return np.divide(products, squares, out=np.zeros_like(squares), where=squares > 1e-10 * total)


def _residual_moments(counts: Tensor, shares: Tensor, adjacency: SparseMatrix) -> Tensor:
    """Per gene: the neighbours' summed products, and power sums, of the standardised residuals."""
    # Pearson residuals up to a factor per gene; the floor tames a stray count in a tiny pixel.
    residuals = (counts - shares * counts.sum(dim=0)) / (shares + 0.1 * shares.mean()).sqrt()
    residuals -= residuals.mean(dim=0)
    residuals /= residuals.square().sum(dim=0).sqrt().clamp(min=1e-6)
    squares = residuals.square()
    cubes = squares * residuals
    products = residuals * (adjacency @ residuals)
    return torch.stack([term.sum(dim=0) for term in (products, cubes, squares**2, cubes**2)])


def moran_pvalues(
    batches: Iterable[Tensor], sizes: np.ndarray, adjacency: sparse.csr_array
) -> np.ndarray:
    """One-sided p-values of Moran's I on Pearson residuals, against shuffled pixels.

    The `batches` of counts are pixels × genes.

    The null's mean and variance are exact (Cliff and Ord). Its skewness, which is large for rare
    genes, is taken to first order in the density of the graph and matched by a Gamma.
    """
    shares = torch.tensor(sizes / sizes.sum()).float()[:, None]
    graph = SparseMatrix.from_scipy(adjacency)
    moments = torch.cat([_residual_moments(batch, shares, graph) for batch in batches], dim=1)
    statistic, sum3, sum4, sum6 = moments.double().numpy()

    n, degrees = len(sizes), adjacency.sum(axis=1).astype(float)
    n_links, n_paths = degrees.sum(), (degrees * (degrees - 1)).sum()
    n_apart = n_links**2 - 2 * n_links - 4 * n_paths
    n_pairs = n * (n - 1.0)
    mean = -n_links / n_pairs
    variance = (
        2 * n_links * (1 - sum4) / n_pairs
        + 4 * n_paths * (2 * sum4 - 1) / (n_pairs * (n - 2))
        + n_apart * (3 - 6 * sum4) / (n_pairs * (n - 2) * (n - 3))
        - mean**2
    ).clip(min=1e-12)
    density = n_links / n_pairs
    n_triangles = (adjacency @ adjacency).multiply(adjacency).sum() - degrees.mean() ** 3
    third = 4 * n_links * (1 - density) * (1 - 2 * density) * (sum3**2 - sum6) / n_pairs
    third += 8 * n_triangles * (1 - 3 * sum4 + 2 * sum6) / (n_pairs * (n - 2))
    skewness = (third / variance**1.5).clip(min=0)
    return stats.pearson3.sf((statistic - mean) / np.sqrt(variance), skewness)
