"""How much neighbours resemble each other, and over what distance."""

import numpy as np
from scipy import sparse

from ._graph import diffusion, neighbor_mean

MAX_SMOOTHING = 7
_MAX_PROBES = 6000
_N_PROBED_COMPONENTS = 20


def column_moments(values: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of each column."""
    n_rows, n_columns = values.shape
    data = values.data.astype(np.float64)
    mean = np.bincount(values.indices, data, n_columns) / n_rows
    mean_square = np.bincount(values.indices, data**2, n_columns) / n_rows
    return mean, (mean_square - mean**2).clip(min=0)


def morans_i(values: sparse.csr_array, graph: sparse.csr_array) -> np.ndarray:
    """Moran's I of each column, with row-normalised weights; 0 for a constant column."""
    n_spots = values.shape[0]
    mean, variance = column_moments(values)
    weights = neighbor_mean(graph)
    products = np.zeros(values.shape[1])
    # In blocks, because the neighbour means are several times denser than the values.
    for start in range(0, n_spots, 1024):
        spots = slice(start, start + 1024)
        products += (weights[spots] @ values).multiply(values[spots]).sum(axis=0, dtype=np.float64)
    covariance = (products - mean * (weights.sum(axis=0, dtype=np.float64) @ values)) / n_spots
    return np.divide(covariance, variance, out=np.zeros_like(variance), where=variance > 0)


def measure_smoothing(components: np.ndarray, graph: sparse.csr_array) -> int:
    """How many diffusion steps beyond the nearest neighbours best predict a left-out spot.

    Deep spots on thin structures give 0. Noisy single cells in broad regions give the maximum.
    """
    components = components[:, :_N_PROBED_COMPONENTS].astype(np.float64)
    step = diffusion(graph)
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
