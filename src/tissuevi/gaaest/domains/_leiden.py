"""Leiden communities, with the resolution searched to reach a given number."""

import random
from types import ModuleType

import numpy as np
from sklearn.neighbors import kneighbors_graph

N_NEIGHBORS = 15
RESOLUTION_RANGE = (1e-4, 1e2)
N_TRIALS = 40


def import_igraph() -> ModuleType:
    """igraph, or an error that says how to install it."""
    try:
        import igraph
    except ImportError as error:
        raise ImportError(
            "method='leiden' needs igraph: pip install '.[leiden]' in the tissuevi folder."
        ) from error
    return igraph


def leiden_labels(points: np.ndarray, n_clusters: int, seed: int) -> np.ndarray:
    """Exactly `n_clusters` communities of the nearest-neighbour graph of `points`."""
    igraph = import_igraph()
    nearest = kneighbors_graph(points, min(N_NEIGHBORS, len(points) - 1))
    graph = igraph.Graph(len(points), np.column_stack(nearest.nonzero())).simplify()
    low, high = RESOLUTION_RANGE
    reached = set()
    igraph.set_random_number_generator(random.Random(seed))
    try:
        for _ in range(N_TRIALS):
            resolution = (low * high) ** 0.5
            communities = graph.community_leiden("modularity", resolution=resolution)
            if len(communities) == n_clusters:
                return np.array(communities.membership)
            reached.add(len(communities))
            # The count is noisy in the resolution, so the bracket never closes completely.
            if len(communities) < n_clusters:
                low = resolution / 1.05
            else:
                high = resolution * 1.05
    finally:
        igraph.set_random_number_generator(random)
    nearest_count = min(reached, key=lambda count: abs(count - n_clusters))
    raise ValueError(
        f"No Leiden resolution gives n_domains={n_clusters}; the nearest count was "
        f"{nearest_count}. Ask for that, or use method='consensus'."
    )
