"""Moran's I: as a measure of sparse values, and as a test on counts."""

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


class MoranTest:
    """One-sided p-values of Moran's I on Pearson residuals, against shuffled pixels.

    The null's mean and variance are exact (Cliff and Ord). Its skewness, which is large for rare
    genes, is taken to first order in the density of the graph and matched by a Gamma.
    """

    def __init__(self, sizes: np.ndarray, adjacency: sparse.csr_array) -> None:
        self.adjacency, self._graph = adjacency, SparseMatrix.from_scipy(adjacency)
        shares = sizes / sizes.mean()
        # The floor tames a stray count in a tiny pixel.
        damping = 1 / np.sqrt(shares + 0.1)
        flat = shares * damping / len(sizes)
        self._damping = torch.tensor(damping).float()[:, None]
        self._sums = torch.tensor(np.stack([np.ones(len(sizes)), damping])).float()
        self._offsets = torch.tensor(
            np.column_stack([flat - flat.mean(), flat * 0 + 1 / len(flat)])
        ).float()

    def moments(self, counts: Tensor) -> Tensor:
        """What `pvalues` needs of `counts`, pixels × genes; the last row counts occupied pixels."""
        sums = self._sums @ counts
        residuals = (counts * self._damping).addmm_(self._offsets, sums, alpha=-1)
        ones, work = self._sums[0], residuals * residuals
        residuals /= (ones @ work).sqrt().clamp(min=1e-6)
        products = ones @ (self._graph @ residuals).mul_(residuals)
        torch.mul(residuals, residuals, out=work)
        cubes = residuals.mul_(work)
        powers = [ones @ cubes, ones @ work.mul_(work), ones @ cubes.mul_(cubes)]
        return torch.stack([products, *powers, ones @ torch.sign(counts, out=work)])

    def pvalues(self, moments: Tensor) -> np.ndarray:
        """One for each column of `moments`."""
        statistic, sum3, sum4, sum6, n_occupied = moments.double().numpy()
        adjacency = self.adjacency
        n, degrees = adjacency.shape[0], adjacency.sum(axis=1).astype(float)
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
        pvalues = stats.pearson3.sf((statistic - mean) / np.sqrt(variance), skewness)
        # A gene seen in one pixel has no pair of neighbours to compare.
        return np.where(n_occupied > 1, pvalues, 1.0)
