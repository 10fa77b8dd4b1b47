"""Whether spots are too shallow to stand alone, and how many to pool."""

import numpy as np
from scipy import sparse, stats
from scipy.spatial import KDTree

from tissuevi.data import Groups, Tissue, members, membership
from tissuevi.linalg import SparseMatrix, leading_eigenvectors

from ._pooling import Pools
from ._tiling import Tiling

# In counts per effective gene, of which Visium spots and imaged cells have 0.5 or more: the depth
# below which spots are pooled, and the most that a pool needs.
SHALLOW, DEEP_ENOUGH = 0.125, 2.0
MIN_POOL_SIZE = 4
MIN_POOLS = 2000
_N_JUDGED_POOLS = 1200
_N_GENES, _N_COMPONENTS = 1000, 10
# By distance, the neighbours that lie three to four pools away.
_FAR_RANKS = range(29, 49, 4)


def _components(counts: sparse.csr_array, pools: Pools) -> np.ndarray:
    """Each spot's Pearson residuals along the directions in which the `pools` differ most."""
    totals = counts.sum(axis=0)
    genes = np.argsort(-totals, kind="stable")[: min(_N_GENES, np.count_nonzero(totals))]
    roots = np.sqrt(totals[genes] / totals[genes].sum())
    chosen = counts[:, genes]
    depth, scaled = chosen.sum(axis=1), (chosen / roots).tocsr()
    summing = membership(pools.of_spot)
    pooled = (summing @ scaled) / np.sqrt((summing @ depth).clip(min=1))[:, None]
    matrix = SparseMatrix.from_scipy(pooled.astype(np.float32))
    # The first direction is the mean profile.
    axes = leading_eigenvectors(
        lambda basis: matrix.T @ (matrix @ basis), len(genes), _N_COMPONENTS + 1
    )
    return np.column_stack([depth, scaled @ axes[:, 1:].numpy()])


def _far_correlation(components: np.ndarray, pools: Pools) -> float:
    sums = membership(pools.of_spot) @ components
    values, products, squares = sums[:, 1:] / np.sqrt(sums[:, :1].clip(min=1)), 0.0, 1e-30
    for own in members(pools.samples):
        if len(own) > _FAR_RANKS.stop:
            centred = values[own] - values[own].mean(axis=0)
            far = KDTree(pools.centres[own]).query(pools.centres[own], list(_FAR_RANKS))[1]
            products += np.sum(centred * centred[far].mean(axis=1))
            squares += np.sum(centred**2)
    return products / squares


def pool_size_for(tissue: Tissue) -> int:
    """1 unless the tissue is large and shallow; then the size at which pools best show regions.

    Small pools are noisy, and large ones outgrow the regions. Both lower the correlation between
    pools that lie a few apart.
    """
    leading, largest = tissue.modalities[0], tissue.n_spots // MIN_POOLS
    if leading.data_type != "counts" or tissue.graph is not None or largest < MIN_POOL_SIZE:
        return 1
    counts = leading.rows(np.arange(0, tissue.n_spots, tissue.n_spots // 5000))
    n_effective_genes = np.exp(stats.entropy(counts.sum(axis=0) + 1e-9))
    depth = max(counts.sum() / counts.shape[0], 1e-3) / n_effective_genes
    if depth >= SHALLOW:
        return 1
    largest = min(largest, int(DEEP_ENOUGH / depth))
    spots = Tiling(tissue.coordinates, tissue.sections.codes, 100 * largest).sample(
        _N_JUDGED_POOLS * largest, 200 * largest
    )
    sample = Tissue([], tissue.coordinates[spots], Groups(tissue.sections.codes[spots], []))
    sizes = np.unique(np.geomspace(MIN_POOL_SIZE, largest, 5).round().astype(int))
    pools = [Pools.of(sample, size) for size in sizes]
    components = _components(leading.rows(spots), pools[len(pools) // 2])
    correlations = [_far_correlation(components, each) for each in pools]
    return int(sizes[np.argmax(correlations)])
