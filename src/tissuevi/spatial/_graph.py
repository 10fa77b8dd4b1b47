"""The graph that links each spot to its neighbours."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from tissuevi.data import Tissue, check_count, members, n_threads

# No ring of a square or hexagonal grid holds more spots than this, up to 60 neighbours.
MAX_TIES = 12
MAX_WITHIN_RADIUS = 1000


@dataclass(frozen=True)
class Neighborhoods:
    """How spots are linked, and how values pass between them."""

    # Distances this close count as equal, so that units and rounding do not pick the neighbours.
    tie_tolerance: float = 1e-3
    # An edge this many times longer than a section's usual longest one crosses a gap.
    gap_factor: float = 5.0
    # A diffusion step moves a spot this share of the way to the mean of so many neighbours.
    diffusion_rate: float = 0.7
    n_diffused: int = 6
    # The pools from which a spot's result is interpolated.
    n_interpolated: int = 4


USUAL = Neighborhoods()


def _section_distances(
    points: np.ndarray, n_neighbors: int, rules: Neighborhoods
) -> sparse.csr_array:
    tree = KDTree(points, balanced_tree=False, compact_nodes=False)
    last = min(n_neighbors, len(points) - 1)
    # Asked in the tree's own order, which is several times faster than a scattered one.
    pending, reach = tree.indices.astype(np.int32), None
    edges: list[tuple] = []
    # Only spots whose last neighbour ties with the next are asked again, for more.
    for n_found in np.minimum([n_neighbors + 2, n_neighbors + MAX_TIES], len(points)):
        distances, found = tree.query(points[pending], n_found, workers=n_threads())
        if reach is None:
            reach = distances[:, last] * (1 + rules.tie_tolerance)
            if reach.any():
                reach = np.minimum(reach, rules.gap_factor * np.median(reach[reach > 0]))
        linked = distances <= reach[:, None]
        may_have_more = linked[:, -1] & (len(edges) == 0)
        linked &= (found != pending[:, None]) & ~may_have_more[:, None]
        spots = np.repeat(pending, linked.sum(axis=1))
        edges.append((distances[linked], spots, found[linked].astype(np.int32)))
        pending, reach = pending[may_have_more], reach[may_have_more]
    lengths, rows, columns = map(np.concatenate, zip(*edges, strict=True))
    return sparse.csr_array((lengths, (rows, columns)), shape=(len(points), len(points)))


def nearest_distances(
    coordinates: np.ndarray, samples: np.ndarray, n_neighbors: int, rules: Neighborhoods = USUAL
) -> sparse.csr_array:
    """Row `i` holds the distances to the neighbours of spot `i`; zeros are stored."""
    check_count("n_neighbors", n_neighbors)
    if len(samples) > 1 and not samples.any():
        return _section_distances(coordinates, n_neighbors, rules)
    edges = [(np.empty(0), np.empty(0, np.int32), np.empty(0, np.int32))]
    for spots in members(samples):
        if len(spots) > 1:
            own = _section_distances(coordinates[spots], n_neighbors, rules).tocoo()
            edges.append((own.data, *spots.astype(np.int32)[np.stack(own.coords)]))
    lengths, rows, columns = map(np.concatenate, zip(*edges, strict=True))
    return sparse.csr_array((lengths, (rows, columns)), shape=(len(samples), len(samples)))


def pairs_within(coordinates: np.ndarray, samples: np.ndarray, radius: float) -> sparse.csr_array:
    """Link all spots of a section that lie within `radius` of each other."""
    if not 0 < radius < np.inf:
        raise ValueError(f"radius must be a positive distance, not {radius!r}.")
    reach = radius * (1 + USUAL.tie_tolerance)
    # A further axis puts the sections out of each other's reach.
    tree = KDTree(np.column_stack([coordinates, 2 * reach * samples]))
    probes = tree.data[:: max(1, tree.n // 1000)]
    typical = tree.query_ball_point(probes, reach, return_length=True).mean() - 1
    if not 0 < typical <= MAX_WITHIN_RADIUS:
        raise ValueError(
            f"radius={radius} takes in {typical:.0f} neighbours per spot; it must be 1 to "
            f"{MAX_WITHIN_RADIUS}. Give it in the units of the coordinates."
        )
    pairs = tree.query_pairs(reach, output_type="ndarray")
    half = sparse.csr_array((np.ones(len(pairs), np.float32), tuple(pairs.T)), (tree.n, tree.n))
    return (half + half.T).tocsr()


def links(graph: sparse.csr_array) -> sparse.csr_array:
    """The same edges, each with weight one."""
    ones = np.ones(graph.nnz, dtype=np.float32)
    return sparse.csr_array((ones, graph.indices, graph.indptr), shape=graph.shape)


def tissue_graph(
    tissue: Tissue, n_neighbors: int, rules: Neighborhoods, *, symmetric: bool
) -> sparse.csr_array:
    """The user's graph, or else the nearest neighbours: unweighted, within sections, no loops."""
    samples = tissue.sections.codes
    if tissue.graph is None:
        graph = links(nearest_distances(tissue.coordinates, samples, n_neighbors, rules))
    else:
        rows, columns = tissue.graph.nonzero()
        keep = (rows != columns) & (samples[rows] == samples[columns])
        ones = np.ones(keep.sum(), dtype=np.float32)
        graph = sparse.csr_array((ones, (rows[keep], columns[keep])), shape=tissue.graph.shape)
    return graph.maximum(graph.T).tocsr() if symmetric else graph


def neighbor_mean(graph: sparse.csr_array) -> sparse.csr_array:
    """The matrix that averages over neighbours. A spot without any stands in for them."""
    if (is_alone := np.diff(graph.indptr) == 0).any():
        graph = graph + sparse.diags_array(is_alone, dtype=np.float32)
    degree = np.diff(graph.indptr)
    weights = np.repeat((1 / degree).astype(np.float32), degree)
    return sparse.csr_array((weights, graph.indices, graph.indptr), shape=graph.shape)


def connected_pieces(graph: sparse.csr_array, labels: np.ndarray) -> np.ndarray:
    """Each spot's piece, where links count only between spots of one label."""
    rows, columns = links(graph).nonzero()
    is_within = labels[rows] == labels[columns]
    within = sparse.csr_array(
        (is_within[is_within], (rows[is_within], columns[is_within])), graph.shape
    )
    return sparse.csgraph.connected_components(within, directed=False)[1]


def with_halo(graph: sparse.csr_array, spots: np.ndarray, n_hops: int) -> np.ndarray:
    """The ascending spots that lie within `n_hops` of `spots`."""
    is_reached = np.zeros(graph.shape[0], dtype=bool)
    is_reached[spots] = True
    for _ in range(n_hops):
        heard = graph[spots].indices
        spots = np.unique(heard[~is_reached[heard]])
        is_reached[spots] = True
    return np.flatnonzero(is_reached)


def among(graph: sparse.csr_array, spots: np.ndarray) -> sparse.csr_array:
    """The links between the ascending `spots`."""
    return graph if len(spots) == graph.shape[0] else graph[spots][:, spots]
