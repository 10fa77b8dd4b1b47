"""Diffusion over the graph."""

import numpy as np
from scipy import sparse
from torch import Tensor

from tissuevi.linalg import SparseMatrix

from ._graph import among, neighbor_mean


class Smoothing:
    """Each step moves a spot `rate` of the way to its neighbours' mean in a symmetric `graph`."""

    def __init__(self, graph: sparse.csr_array, rate: float) -> None:
        self.graph, self._rate = graph, rate
        stay = sparse.eye_array(graph.shape[0], dtype=np.float32, format="csr")
        self._step = SparseMatrix.from_scipy(rate * neighbor_mean(graph) + (1 - rate) * stay)

    def __call__(self, values: Tensor, n_steps: float) -> Tensor:
        """Spots × columns after `n_steps` steps; the last one may be a part of a step."""
        self._step = self._step.to(values.device)
        for left in np.arange(n_steps, 0, -1):
            stepped = self._step @ values
            values = stepped if left >= 1 else stepped.lerp_(values, 1 - left)
        return values

    def among(self, spots: np.ndarray) -> Smoothing:
        """The same on the ascending `spots` alone."""
        return Smoothing(among(self.graph, spots), self._rate)
