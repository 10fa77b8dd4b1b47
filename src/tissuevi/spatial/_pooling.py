"""Sum very shallow spots into pools that are deep enough to be told apart."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from tissuevi.data import Expression, Groups, Tissue, bin_positions, members, membership, n_threads


@dataclass
class Pools:
    """The pool of each spot, and the pools' centres."""

    of_spot: np.ndarray
    centres: np.ndarray
    samples: np.ndarray

    @classmethod
    def of(cls, tissue: Tissue, size: int) -> Self:
        """Square bins of about `size` spots, each within one section and one batch."""
        bins = np.empty(tissue.n_spots, np.int64)
        for spots in members(tissue.sections.codes):
            positions = bin_positions(tissue.coordinates[spots], size)
            bins[spots] = np.ravel_multi_index(positions.T, positions.max(axis=0) + 1)
        labels = tissue.sections.codes, (tissue.batches or tissue.sections).codes, bins
        keys = np.ravel_multi_index(labels, [each.max() + 1 for each in labels])
        _, first, of_spot = np.unique(keys, return_index=True, return_inverse=True)
        centres = membership(of_spot) @ tissue.coordinates / np.bincount(of_spot)[:, None]
        return cls(of_spot, centres, tissue.sections.codes[first])

    def _pooled(self, expression: Expression) -> Expression:
        if expression.data_type != "normalized":
            return expression.grouped(self.of_spot)
        means = expression.summed(self.of_spot)
        means.data /= np.repeat(np.bincount(self.of_spot), np.diff(means.indptr))
        return replace(expression, matrix=means)

    def tissue(self, tissue: Tissue) -> Tissue:
        """The tissue whose spots are the pools."""
        spots = self.central_spots(tissue)
        sections, batches = (
            groups and Groups(groups.codes[spots], groups.names)
            for groups in (tissue.sections, tissue.batches)
        )
        assert sections is not None
        return Tissue(list(map(self._pooled, tissue.modalities)), self.centres, sections, batches)

    def central_spots(self, tissue: Tissue) -> np.ndarray:
        """The spot that lies nearest to the centre of each pool."""
        distances = np.linalg.norm(tissue.coordinates - self.centres[self.of_spot], axis=1)
        order = np.lexsort([distances, self.of_spot])
        return order[np.searchsorted(self.of_spot[order], np.arange(len(self.centres)))]

    def interpolation(self, tissue: Tissue, n_pools: int) -> sparse.csr_array:
        """Spots × pools: weights that sum to one and change smoothly between the centres."""
        pools = np.empty((tissue.n_spots, n_pools), np.int32)
        weights = np.empty(pools.shape, np.float32)
        for spots, own in zip(members(tissue.sections.codes), members(self.samples), strict=True):
            tree = KDTree(self.centres[own])
            distances, found = tree.query(
                tissue.coordinates[spots], n_pools + 1, workers=n_threads()
            )
            nearness = 1 / (distances + 1e-9 * (np.ptp(tissue.coordinates[spots]) or 1))
            # Shepard's weights, which reach zero at the first centre left out.
            shares = (nearness[:, :-1] - nearness[:, -1:]) ** 2 + 1e-9 * nearness[:, :-1] ** 2
            weights[spots] = shares / shares.sum(axis=1, keepdims=True)
            pools[spots] = own[found[:, :-1].clip(max=len(own) - 1)]
        pointers = np.arange(0, pools.size + 1, n_pools)
        shape = tissue.n_spots, len(self.centres)
        return sparse.csr_array((weights.ravel(), pools.ravel(), pointers), shape)
