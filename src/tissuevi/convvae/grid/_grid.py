"""Put spots on a lattice of pixels: the array's own, or bins."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from tissuevi.data import Expression, Tissue, bin_positions, check_choice, members

from ._lattice import Lattice

GridKind = Literal["auto", "hex", "square", "bins"]

MAX_PIXELS = 512 * 512
# Time grows with pixels × genes, so an automatic grid is coarser where there are many genes.
MAX_AUTOMATIC_ENTRIES = 300_000_000
MIN_AUTOMATIC_BINS, MAX_AUTOMATIC_BINS = 128 * 128, 256 * 256
CELLS_PER_BIN = 4
# How far from its lattice point a spot may lie, in lattice steps.
_MAX_JITTER = 0.35


@dataclass
class Grid:
    """The occupied pixels, and the pixel of each spot. Several spots may share a bin."""

    lattice: Lattice
    pixel_of_spot: np.ndarray

    def pool(self, expression: Expression) -> sparse.csr_array:
        """Sum spots × genes into genes × pixels."""
        return expression.summed(self.pixel_of_spot).T.tocsr()


def _from_array_indices(indices: np.ndarray) -> tuple[str, np.ndarray]:
    row, column = (indices - indices.min(axis=0)).T
    # Visium numbers its columns in half steps, so row plus column is always even or always odd.
    if np.ptp((row + column) % 2) == 0 and np.ptp(row % 2) > 0:
        return "hex", np.column_stack([row, (column - row) // 2])
    steps = np.maximum([np.gcd.reduce(row), np.gcd.reduce(column)], 1)
    return "square", np.column_stack([row, column]) // steps


def _fit_lattice(points: np.ndarray, kind: str) -> np.ndarray | None:
    """Each point's position on a lattice of any rotation and scale, or `None` if there is none."""
    tree = KDTree(points)
    distances, nearest = tree.query(points, [2])
    spacing = np.median(distances)
    if spacing == 0 or np.mean(np.abs(distances / spacing - 1) < _MAX_JITTER) < 0.8:
        return None
    symmetry = 6 if kind == "hex" else 4
    directions = (points[nearest[:, 0]] - points) @ [1, 1j]
    rotation = np.angle(np.exp(1j * symmetry * np.angle(directions)).mean()) / symmetry
    angles = rotation + np.array([2 * np.pi / symmetry, 0])
    basis = spacing * np.column_stack([np.cos(angles), np.sin(angles)])

    origin = points[tree.query(points.mean(axis=0))[1]]
    design = np.column_stack([(points - origin) @ np.linalg.inv(basis), np.ones(len(points))])
    from_origin = np.linalg.norm(points - origin, axis=1) / spacing
    # A small error in the basis adds up over the section, so refit it on ever wider discs.
    correction, radius = np.zeros((3, 2)), 2.5
    while radius < 2 * from_origin.max():
        near = design[from_origin < radius]
        error = np.rint(near[:, :2] + near @ correction) - near[:, :2]
        correction, radius = np.linalg.lstsq(near, error, rcond=1e-2 / radius)[0], 1.5 * radius
    exact = design[:, :2] + design @ correction
    positions = np.rint(exact).astype(np.int64)
    fits = np.mean(np.abs(exact - positions).max(axis=1) < _MAX_JITTER) > 0.98
    return positions if fits and len(np.unique(positions, axis=0)) == len(points) else None


def _array_positions(tissue: Tissue, spots: np.ndarray, kind: str) -> np.ndarray | None:
    if tissue.array_indices is not None:
        found, positions = _from_array_indices(tissue.array_indices[spots])
        return positions if found == kind else None
    return _fit_lattice(tissue.coordinates[spots], kind) if len(spots) > 1 else None


def check_grid_options(grid: str, bin_size: float | None) -> None:
    """Refuse options that contradict each other."""
    check_choice("grid", grid, get_args(GridKind))
    if bin_size is not None and not (grid in ("auto", "bins") and 0 < bin_size < np.inf):
        raise ValueError("bin_size must be a positive length, and goes with grid='auto' or 'bins'.")


def make_grid(tissue: Tissue, grid: GridKind, bin_size: float | None) -> Grid:
    """The lattice that all sections lie on or, failing that, square bins."""
    if tissue.coordinates.shape[1] != 2:
        raise ValueError("SpatialConvVAE needs flat sections. Pass two columns of coordinates.")
    sections, n_spots = members(tissue.sections.codes), tissue.n_spots
    affordable = max(MAX_AUTOMATIC_ENTRIES // tissue.modalities[0].shape[1], MIN_AUTOMATIC_BINS)

    def assemble(kind: str, parts: list[np.ndarray]) -> Grid:
        positions = np.column_stack([tissue.sections.codes, np.empty((n_spots, 2), np.int64)])
        for spots, part in zip(sections, parts, strict=True):
            positions[spots, 1:] = part - part.min(axis=0)
        lattice, pixel_of_spot = Lattice.occupied_by(kind, positions)
        if len(lattice) > MAX_PIXELS:
            raise ValueError(
                f"The grid has {len(lattice):,} pixels, and {MAX_PIXELS:,} is the limit. Leave "
                "grid and bin_size out, or pass a larger bin_size."
            )
        if len(lattice) < 4 or lattice.adjacency().nnz < len(lattice):
            raise ValueError(
                f"The grid has {len(lattice)} pixels, and too few of them touch. Pass a "
                "bin_size, in the units of the coordinates, at which neighbouring bins hold spots."
            )
        return Grid(lattice, pixel_of_spot)

    is_small = n_spots <= MAX_PIXELS and max(map(len, sections)) <= affordable
    may_be_array = grid == "auto" and bin_size is None and is_small
    for kind in ("hex", "square"):
        if may_be_array or grid == kind:
            found = [_array_positions(tissue, spots, kind) for spots in sections]
            parts = [part for part in found if part is not None]
            if len(parts) == len(sections):
                return assemble(kind, parts)
        if grid == kind:
            raise ValueError(f"The spots do not lie on a {kind} grid. Use grid='auto' or 'bins'.")
    per_bin = max(CELLS_PER_BIN, n_spots / min(affordable, MAX_AUTOMATIC_BINS))
    bins = [bin_positions(tissue.coordinates[spots], per_bin, bin_size) for spots in sections]
    return assemble("square", [part[:, ::-1] for part in bins])
