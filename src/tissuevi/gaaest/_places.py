"""What the network takes as its spots: the spots themselves, or pools of shallow ones."""

from functools import cached_property

import numpy as np
from scipy import sparse

from tissuevi._inputs import Tissue
from tissuevi.pp._graph import Smoothing, tissue_graph
from tissuevi.pp._pooling import Pools
from tissuevi.pp._tiling import Tiling

from ._presets import Recipe


class Places:
    """`tissue` and `graph` are those of the places; `original` is the tissue that the user gave."""

    def __init__(self, original: Tissue, recipe: Recipe) -> None:
        size = recipe.pool_size or 1
        if size > 1 and original.graph is not None:
            raise ValueError("Pools have their own graph. Leave out pool_size or connectivity_key.")
        self.original, self._recipe = original, recipe
        self._pools = Pools.of(original, size) if size > 1 else None
        self.tissue = original if self._pools is None else self._pools.tissue(original)
        self.graph = tissue_graph(
            self.tissue, recipe.n_neighbors, recipe.neighborhoods, symmetric=recipe.symmetric_graph
        )

    @cached_property
    def tiling(self) -> Tiling:
        """The tiles of the places."""
        return Tiling(self.tissue.coordinates, self.tissue.sections.codes)

    @cached_property
    def smoothing(self) -> Smoothing:
        """How the clustering diffuses the embedding."""
        recipe, rules, graph = self._recipe, self._recipe.neighborhoods, self.graph
        if not recipe.symmetric_graph or recipe.n_neighbors != rules.n_diffused:
            graph = tissue_graph(self.tissue, rules.n_diffused, rules, symmetric=True)
        return Smoothing(graph, rules.diffusion_rate)

    @cached_property
    def _interpolation(self) -> sparse.csr_array | None:
        n_pools = self._recipe.neighborhoods.n_interpolated
        return self._pools and self._pools.interpolation(self.original, n_pools)

    def at_spots(self, values: np.ndarray) -> np.ndarray:
        """Places × columns as spots × columns."""
        return values if self._interpolation is None else self._interpolation @ values

    def links_at_spots(self, links: sparse.csr_array) -> sparse.csr_array:
        """Places × places as spots × spots. A pool is heard through its central spot."""
        if self._pools is None:
            return links
        rows, centres = links[self._pools.of_spot], self._pools.central_spots(self.original)
        return sparse.csr_array(
            (rows.data, centres[rows.indices], rows.indptr), (rows.shape[0],) * 2
        )

    def evidence(self, typical_totals: list[float]) -> np.ndarray:
        """From 0 for a spot that is empty in every modality to 1 for one with enough counts."""
        shares = []
        for expression, typical in zip(self.original.modalities, typical_totals, strict=True):
            if expression.data_type == "normalized":
                return np.ones(self.original.n_spots)
            enough = self._recipe.enough_share * typical / (self._recipe.pool_size or 1)
            if expression.data_type == "counts":
                enough = max(enough, self._recipe.enough_counts)
            shares.append(expression.totals / enough)
        return np.max(shares, axis=0).clip(max=1)
