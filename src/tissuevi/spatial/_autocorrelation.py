"""How much neighbours resemble each other, and over what distance."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from torch import Tensor

from tissuevi.data import membership
from tissuevi.linalg import principal_axes

from ._graph import links, neighbor_mean

MAX_SMOOTHING = 12
# Structures that fade within this many steps between neighbours have no width to spare.
NARROW = 2.5
STEPS_PER_AREA = 3.0
CLEARLY_SPATIAL = 0.4
_MAX_PROBES = 6000
_N_PROBED_COMPONENTS = 20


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


def n_spatial_directions(values: Tensor, graph: sparse.csr_array) -> int:
    """How many uncorrelated mixtures of the columns have a Moran's I above `CLEARLY_SPATIAL`."""
    mean, axes, spread = principal_axes(values, values.shape[1])
    whitened = ((values - mean) @ (axes / spread)).numpy() / np.sqrt(len(values))
    lagged = whitened.T @ (neighbor_mean(graph) @ whitened)
    return int(np.sum(np.linalg.eigvalsh(lagged + lagged.T) / 2 > CLEARLY_SPATIAL))
