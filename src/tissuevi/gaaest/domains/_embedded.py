"""A tissue as the earlier stages hand it over, and the search for domains in it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.preprocessing import normalize
from torch import Tensor

from tissuevi.gaaest.preprocessing import GraphInputs, Preprocessor
from tissuevi.linalg import SparseMatrix
from tissuevi.spatial import Tiling

from ._search import DomainSearch

# Above this many spots, clusters are fitted and counted on small patches.
MAX_CLUSTERED_SPOTS, MAX_PROBED_SPOTS = 12_000, 4096
# A domain of average size must hold this many spots for each step of a measured smoothing.
SPOTS_PER_STEP = 40


class Embedded(NamedTuple):
    """A tissue's inputs, and what the earlier stages make of them.

    `embed` gives the space that is clustered, and `axes_of` the metric for some of its points.
    """

    inputs: GraphInputs
    preprocessor: Preprocessor
    embed: Callable[[GraphInputs], Tensor]
    axes_of: Callable[[Tensor], Tensor]
    seed: int

    def _sample(self, size: int, within: np.ndarray | None) -> np.ndarray:
        nodes = self.inputs.nodes
        if within is None:
            return nodes.tiling.sample(size, seed=self.seed)
        tiling = Tiling(nodes.tissue.coordinates[within], nodes.tissue.sections.codes[within])
        return within[tiling.sample(size, seed=self.seed)]

    def search(
        self,
        smoothing: float | None,
        self_weight: float,
        *,
        within: np.ndarray | None = None,
        including: np.ndarray | None = None,
    ) -> DomainSearch:
        """Among all nodes or those `within`. Without a `smoothing`, the measured one is adapted."""
        inputs = self.inputs.with_self_weight(self_weight)

        def scale(n_domains: int) -> float:
            measured, n_nodes = (
                self.preprocessor.scale.smoothing,
                len(inputs if within is None else within),
            )
            room = 1 + measured * SPOTS_PER_STEP * n_domains / n_nodes
            return measured / room if smoothing is None else smoothing

        embedding, sample = self.embed(inputs), self._sample(MAX_CLUSTERED_SPOTS, within)
        sample = sample if including is None else np.union1d(sample, including)
        own = inputs.features if isinstance(inputs.features, Tensor) else embedding
        mixing = SparseMatrix.from_scipy(normalize(inputs.graph[sample], "l1")).to(own.device)
        return DomainSearch(
            embedding,
            self_weight,
            self.axes_of(embedding[sample]),
            inputs.nodes.smoothing,
            sample,
            own[sample],
            mixing @ own,
            self._sample(MAX_PROBED_SPOTS, within),
            scale,
            self.seed,
        )
