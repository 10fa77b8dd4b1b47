"""How much neighbours resemble each other, and over what distance."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from tissuevi._inputs import membership
from tissuevi._threads import in_threads

from ._graph import USUAL, diffusion, neighbor_mean

MAX_SMOOTHING = 7
_SPOTS_PER_BLOCK = 512
_MAX_PROBES = 6000
_N_PROBED_COMPONENTS = 20


def column_moments(values: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of each column."""
    n_rows, n_columns = values.shape
    data = values.data.astype(np.float64)
    mean = np.bincount(values.indices, data, n_columns) / n_rows
    mean_square = np.bincount(values.indices, data**2, n_columns) / n_rows
    return mean, (mean_square - mean**2).clip(min=0)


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


def measure_smoothing(modalities: Sequence[np.ndarray], graph: sparse.csr_array) -> int:
    """How many diffusion steps beyond the nearest neighbours best predict a left-out spot.

    Each modality is given as its principal components. Deep spots on thin structures give 0.
    Noisy single cells in broad regions give the maximum.
    """
    leading = [each[:, :_N_PROBED_COMPONENTS].astype(np.float64) for each in modalities]
    components = np.hstack([each / np.linalg.norm(each) for each in leading])
    step = diffusion(graph, USUAL.diffusion_rate)
    probes = np.arange(0, len(components), -(-len(components) // _MAX_PROBES))
    observed, reach, best = components[probes], step[probes], 0.0
    for n_steps in range(MAX_SMOOTHING + 1):
        own = reach[np.arange(len(probes)), probes][:, None]
        predicted = (reach @ components - own * observed) / (1 - own).clip(min=1e-3)
        # The variance that a regression of each component on its prediction explains.
        covariance, variance = (predicted * observed).sum(axis=0), (predicted**2).sum(axis=0)
        explained = np.sum(covariance.clip(min=0) ** 2 / variance.clip(min=1e-30))
        if explained <= best:
            return max(n_steps - 1, 0)
        best, reach = explained, reach @ step
    return MAX_SMOOTHING
