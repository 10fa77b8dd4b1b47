"""Group genes by the shape of their pattern."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import normalize

MAX_AUTOMATIC_MODULES = 15
_MAX_SCORED_GENES = 2000


def pattern_directions(latent: np.ndarray, examples: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Unit vectors whose dot products are the correlations between the genes' maps.

    Latent dimensions differ in how much of a pattern they carry, so the latent is put in the
    metric of the centred, weighted `maps` (pixels × genes) of the genes in `examples`.
    """
    design = np.column_stack([latent, np.ones(len(latent))]).astype(np.float64)
    to_maps = np.linalg.lstsq(design[examples], maps.T)[0]
    return normalize(design @ np.linalg.qr(to_maps.T).R.T)


def cluster_genes(directions: np.ndarray, n_modules: int | None, seed: int) -> np.ndarray:
    """k-means labels, numbered by size. Without a count, the one with the best silhouette."""

    def fit(count: int, n_starts: int) -> np.ndarray:
        return KMeans(count, n_init=n_starts, random_state=seed).fit_predict(directions)

    def silhouette(count: int) -> float:
        labels = fit(count, 3)
        return silhouette_score(
            directions, labels, sample_size=_MAX_SCORED_GENES, random_state=seed
        )

    if n_modules is None:
        counts = range(2, min(MAX_AUTOMATIC_MODULES, len(directions) // 3) + 1)
        n_modules = max(counts, key=silhouette, default=1)
    labels = fit(n_modules, 10)
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
