"""Group genes by the shape of their pattern."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

N_GROUPS = 24
MIN_MODULE_SIZE = 5
# Groups whose mean maps correlate at least this well are one module.
SAME_PATTERN = 0.7


def pattern_directions(latent: np.ndarray, examples: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Unit vectors whose dot products are the correlations between the genes' maps.

    Latent dimensions differ in how much of a pattern they carry, so the latent is put in the
    metric of the centred, weighted `maps` (pixels × genes) of the genes in `examples`.
    """
    design = np.column_stack([latent, np.ones(len(latent))]).astype(np.float64)
    to_maps = np.linalg.lstsq(design[examples], maps.T)[0]
    return normalize(design @ np.linalg.qr(to_maps.T).R.T)


def _distinct_patterns(directions: np.ndarray, seed: int) -> np.ndarray:
    """Cut the genes into small groups, merge those with like patterns, and return the patterns.

    A silhouette would stop at the two largest patterns of real tissue and miss the small ones.
    """
    n_groups = min(N_GROUPS, max(len(directions) // MIN_MODULE_SIZE, 1))
    groups = KMeans(n_groups, n_init=3, random_state=seed).fit_predict(directions)
    sums, sizes = np.eye(n_groups)[groups].T @ directions, np.bincount(groups, minlength=n_groups)
    while len(sums) > 1:
        likeness = np.triu(cosine_similarity(sums), k=1)
        kept, gone = np.unravel_index(likeness.argmax(), likeness.shape)
        if likeness[kept, gone] < SAME_PATTERN:
            break
        sums[kept] += sums[gone]
        sizes[kept] += sizes[gone]
        sums, sizes = np.delete(sums, gone, axis=0), np.delete(sizes, gone)
    return normalize(sums[sizes >= min(MIN_MODULE_SIZE, sizes.max())])


def cluster_genes(directions: np.ndarray, n_modules: int | None, seed: int) -> np.ndarray:
    """Labels numbered by size: k-means for a given count, or else each distinct pattern."""
    if n_modules is None:
        labels = (directions @ _distinct_patterns(directions, seed).T).argmax(axis=1)
    else:
        labels = KMeans(n_modules, n_init=10, random_state=seed).fit_predict(directions)
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
