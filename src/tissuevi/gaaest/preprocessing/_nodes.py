"""The nodes of the graph: the spots themselves, or pools of shallow ones."""

from functools import cached_property

import numpy as np
from scipy import sparse

from tissuevi.data import Tissue
from tissuevi.spatial import Pools, Smoothing, Tiling, tissue_graph

from ._settings import PreprocessingSettings


class Nodes:
    """`tissue` and `graph` are those of the nodes; `original` is the tissue that the user gave."""

    def __init__(self, original: Tissue, settings: PreprocessingSettings, size: int) -> None:
        if size > 1 and original.graph is not None:
            raise ValueError("Pools have their own graph. Leave out pool_size or connectivity_key.")
        self.original, self._settings = original, settings
        self._pools = Pools.of(original, size) if size > 1 else None
        self.tissue = original if self._pools is None else self._pools.tissue(original)
        self.graph = tissue_graph(
            self.tissue,
            settings.n_neighbors,
            settings.neighborhoods,
            symmetric=settings.symmetric_graph,
        )

    @cached_property
    def tiling(self) -> Tiling:
        """The tiles of the nodes."""
        return Tiling(self.tissue.coordinates, self.tissue.sections.codes)

    @cached_property
    def smoothing(self) -> Smoothing:
        """How the clustering diffuses the embedding."""
        settings, rules, graph = self._settings, self._settings.neighborhoods, self.graph
        if not settings.symmetric_graph or settings.n_neighbors != rules.n_diffused:
            graph = tissue_graph(self.tissue, rules.n_diffused, rules, symmetric=True)
        return Smoothing(graph, rules.diffusion_rate)

    @cached_property
    def _interpolation(self) -> sparse.csr_array | None:
        n_pools = self._settings.neighborhoods.n_interpolated
        return self._pools and self._pools.interpolation(self.original, n_pools)

    def at_spots(self, values: np.ndarray) -> np.ndarray:
        """Nodes × columns as spots × columns."""
        return values if self._interpolation is None else self._interpolation @ values

    def spots_of(self, nodes: np.ndarray) -> np.ndarray:
        """The spots that the `nodes` stand for."""
        return nodes if self._pools is None else np.flatnonzero(np.isin(self._pools.of_spot, nodes))

    def labels_of(self, codes: np.ndarray) -> np.ndarray:
        """Each node's commonest label among its spots' `codes`, where -1 is none."""
        if self._pools is None or not len(spots := np.flatnonzero(codes >= 0)):
            return codes.astype(np.intp)
        shape = self.tissue.n_spots, int(codes.max()) + 1
        votes = sparse.csr_array(
            (np.ones(len(spots)), (self._pools.of_spot[spots], codes[spots])), shape
        )
        return np.where(np.diff(votes.indptr) > 0, votes.argmax(axis=1), -1)

    def links_at_spots(self, links: sparse.csr_array) -> sparse.csr_array:
        """Nodes × nodes as spots × spots. A pool is heard through its central spot."""
        if self._pools is None:
            return links
        rows, centres = links[self._pools.of_spot], self._pools.central_spots(self.original)
        return sparse.csr_array(
            (rows.data, centres[rows.indices], rows.indptr), (rows.shape[0],) * 2
        )
