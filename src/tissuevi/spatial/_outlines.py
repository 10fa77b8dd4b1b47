"""The outlines of labelled regions: halfway between spots that differ, and round the tissue."""

import numpy as np
import shapely
from scipy import ndimage
from scipy.spatial import KDTree, Voronoi

from tissuevi.data import n_threads

_MAX_CELLS_ACROSS = 3000
_N_NEAR = 7


def spot_spacing(points: np.ndarray) -> float:
    """The width of a disc that lets the spots of one section just cover the tissue."""
    tree = KDTree(points, balanced_tree=False, compact_nodes=False)
    # The third neighbour: the nearest of scattered cells is much closer than their spacing.
    distances = tree.query(points[:: max(1, len(points) // 2000)], [min(4, len(points))])[0]
    return float(np.median(distances)) or 1.0


def _bare_points(points: np.ndarray, spacing: float) -> np.ndarray:
    """A fence just outside the tissue, and inside its holes."""
    side = max(spacing / 2, np.ptp(points, axis=0).max() / _MAX_CELLS_ACROSS)
    corner = points.min(axis=0) - 8 * side
    cells = np.rint((points - corner) / side).astype(int)
    tissue = np.zeros(cells.max(axis=0) + 9, dtype=bool)
    tissue[*cells.T] = True
    # Gaps between scattered cells are closed first.
    closed = ndimage.distance_transform_edt(ndimage.distance_transform_edt(~tissue) <= 3) > 1.5
    return corner + side * np.argwhere(ndimage.binary_dilation(closed, np.ones((3, 3))) & ~closed)


def _deciding(points: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Few of the points, among which every point's nearest has its own code."""
    nearest = KDTree(points, balanced_tree=False).query(points, _N_NEAR, workers=n_threads())[1]
    differs = codes[nearest] != codes[:, None]
    is_kept = differs.any(axis=1) | (codes < 0)
    is_kept[nearest[differs]] = True
    while True:
        found = KDTree(points[is_kept]).query(points, workers=n_threads())[1]
        if not (is_wrong := codes[is_kept][found] != codes).any():
            return is_kept
        is_kept |= is_wrong


def outlines(points: np.ndarray, codes: np.ndarray) -> dict[int, shapely.MultiPolygon]:
    """For each code of one section's spots but -1, the shape that holds those spots alone."""
    spacing = spot_spacing(points)
    fence = _bare_points(points, spacing)
    points, codes = np.vstack([points, fence]), np.append(codes, np.full(len(fence), -1))
    # On an exact lattice, four regions would meet in a point.
    points += np.random.default_rng(0).normal(0, spacing / 1000, points.shape)
    is_kept = _deciding(points, codes)
    points, codes, centre = points[is_kept], codes[is_kept], points.mean(axis=0)
    cells = Voronoi(points - centre)
    ridges, sides = np.array(cells.ridge_vertices), codes[cells.ridge_points]
    borders = cells.vertices[ridges[(sides[:, 0] != sides[:, 1]) & (ridges >= 0).all(axis=1)]]
    faces = shapely.get_parts(shapely.polygonize(shapely.linestrings(borders + centre)))
    inside = shapely.get_coordinates(shapely.point_on_surface(faces))
    owners = codes[KDTree(points).query(inside)[1]]
    return {
        int(code): shapely.MultiPolygon(faces[owners == code].tolist())
        for code in np.unique(owners[owners >= 0])
    }
