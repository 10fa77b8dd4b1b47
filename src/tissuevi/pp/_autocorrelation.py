"""How much neighbours resemble each other, and over what distance."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from tissuevi._inputs import membership
from tissuevi._threads import in_threads

from ._graph import links, neighbor_mean

MAX_SMOOTHING = 12
# Structures that fade within this many steps between neighbours have no width to spare.
NARROW = 2.5
STEPS_PER_AREA = 3.0
CLEARLY_SPATIAL = 0.4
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


def correlogram(values: np.ndarray, graph: sparse.csr_array, n_lags: int) -> np.ndarray:
    """The correlation of centred `values` between spots that lie 1 to `n_lags` steps apart."""
    probes = slice(None, None, -(-len(values) // _MAX_PROBES))
    itself = sparse.eye_array(len(values), dtype=np.float32, format="csr")
    step, reached, correlations = graph + itself, itself[probes], []
    for _ in range(n_lags):
        inner, reached = reached, links(reached @ step)
        ring = reached - inner
        products = np.sum((ring @ values) * values[probes])
        squares = ring.sum(axis=1) @ np.square(values[probes]).sum(axis=1)
        correlations.append(products / max(squares, 1e-30))
    return np.array(correlations)


def measure_smoothing(
    modalities: Sequence[np.ndarray], graph: sparse.csr_array, sections: np.ndarray
) -> float:
    """The number of diffusion steps that the tissue has room and need for.

    Each modality is given as its principal components. The room is the distance over which
    expression stays alike, and steps spread over its square. The need is the noise beside that.
    Deep spots on thin structures give 0, and noisy single cells in broad regions the maximum.
    """
    leading = [each[:, :_N_PROBED_COMPONENTS].astype(np.float64) for each in modalities]
    leading = [each / np.sqrt(np.linalg.norm(each, axis=0)) for each in leading]
    components = np.hstack([each / np.linalg.norm(each) for each in leading])
    # Differences between sections never fade, and would pass for broad regions.
    summing = membership(sections)
    components -= (summing @ components / summing.sum(axis=1).clip(min=1)[:, None])[sections]
    near, _, far = correlogram(components, graph, 3).clip(min=1e-4)
    fading = np.clip(far / near, 1e-3, 0.95)
    reach, spatial_share = -2 / np.log(fading), min(near / np.sqrt(fading), 0.95)
    steps = STEPS_PER_AREA * max(reach - NARROW, 0) ** 2 * np.sqrt(1 / spatial_share - 1)
    return round(float(MAX_SMOOTHING * steps / (MAX_SMOOTHING + steps)), 2)


def n_spatial_directions(values: np.ndarray, graph: sparse.csr_array) -> int:
    """How many uncorrelated mixtures of the columns have a Moran's I above `CLEARLY_SPATIAL`."""
    centred = values.astype(np.float64) - values.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred)
    varies = variances > 1e-8 * variances[-1]
    whitened = centred @ (axes[:, varies] / np.sqrt(variances[varies]))
    lagged = whitened.T @ (neighbor_mean(graph) @ whitened)
    return int(np.sum(np.linalg.eigvalsh(lagged + lagged.T) / 2 > CLEARLY_SPATIAL))
