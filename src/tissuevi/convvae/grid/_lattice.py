"""The occupied pixels of a square or hexagonal lattice, and who neighbours whom.

Convolutions run on these pixels alone. That is the tissue mask: empty background costs nothing,
and no kernel reaches from one section into another.
"""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from tissuevi.spatial import neighbor_mean

# Kernel offsets. Hexagonal lattices use axial coordinates, in which every pixel has the same six.
TAPS: dict[str, list[tuple[int, ...]]] = {
    "square": list(product((-1, 0, 1), repeat=2)),
    "hex": [(-1, 0), (-1, 1), (0, -1), (0, 0), (0, 1), (1, -1), (1, 0)],
}
_AXIS_BITS = 24


def _keys(positions: np.ndarray) -> np.ndarray:
    section, row, column = positions.T
    return (section << 2 * _AXIS_BITS) + (row << _AXIS_BITS) + column


@dataclass
class Lattice:
    """`positions` has one row per pixel, in reading order: section, row, column."""

    kind: str
    positions: np.ndarray

    @classmethod
    def occupied_by(cls, kind: str, positions: np.ndarray) -> tuple[Self, np.ndarray]:
        """The distinct `positions` as a lattice, and the pixel of each."""
        _, first, pixels = np.unique(_keys(positions), return_index=True, return_inverse=True)
        return cls(kind, positions[first]), pixels

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def n_taps(self) -> int:
        """The size of a kernel: 9 or 7."""
        return len(TAPS[self.kind])

    def centres(self) -> np.ndarray:
        """Each pixel's x and y, in units that give it an area of one."""
        _, row, column = self.positions.T
        if self.kind == "square":
            return np.column_stack([column, row]).astype(float)
        return np.column_stack([column + row / 2, row * 3**0.5 / 2]) / (3**0.5 / 2) ** 0.5

    def windows(self, centres: np.ndarray) -> sparse.csr_array:
        """(taps · centres) × pixels: picks the pixel under each tap, or nothing off the tissue."""
        offsets = np.array([(0, *tap) for tap in TAPS[self.kind]])
        wanted = _keys((offsets[:, None] + centres).reshape(-1, 3))
        pixels = pd.Index(_keys(self.positions)).get_indexer(wanted)
        rows = np.flatnonzero(pixels >= 0)
        ones = np.ones(len(rows), np.float32)
        return sparse.csr_array((ones, (rows, pixels[rows])), shape=(len(wanted), len(self)))

    def adjacency(self) -> sparse.csr_array:
        """Links each pixel to the six or eight around it."""
        taps, neighbors = self.windows(self.positions).nonzero()
        pixels = taps % len(self)
        other = pixels != neighbors
        ones = np.ones(other.sum(), np.float32)
        return sparse.csr_array((ones, (pixels[other], neighbors[other])), (len(self), len(self)))

    def blur(self) -> sparse.csr_array:
        """Averages each pixel with those around it; its own weight is a quarter."""
        around = neighbor_mean(self.adjacency())
        return ((3 * around + sparse.eye_array(len(self))) / 4).astype(np.float32)

    def halved(self) -> tuple[Self, sparse.csr_array]:
        """The lattice at stride two, and the matrix that sums the pixels into it."""
        section, row, column = self.positions.T
        if self.kind == "hex":
            # A pixel with two odd coordinates does not touch the centre that flooring gives it.
            row = row + (row & column & 1)
        coarse, parents = self.occupied_by(
            self.kind, np.column_stack([section, row // 2, column // 2])
        )
        ones = np.ones(len(self), np.float32)
        return coarse, sparse.csr_array((ones, (parents, np.arange(len(self)))))

    def strided_windows(self) -> tuple[Self, sparse.csr_array]:
        """The lattice at stride two, and its windows on this one."""
        coarse, _ = self.halved()
        return coarse, self.windows(coarse.positions * [1, 2, 2])
