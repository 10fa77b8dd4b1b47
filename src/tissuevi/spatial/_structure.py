"""Whether expression depends on place at all.

Gene selection and training find patterns in noise too, so this test sees neither.
"""

from collections.abc import Iterator
from math import ceil

import numpy as np
import torch
from scipy import sparse

from tissuevi.data import Expression, Tissue, members

from ._tiling import MIN_TILE_SIZE, Tiling

TILES_PER_ROUND = 16
MIN_SPOTS = 8
# In standard errors. Real tissue passes the first limit in its first round, and needs no more.
BEYOND_DOUBT, SIGNIFICANT = 12, 4.5


def _likeness(expression: Expression, spots: np.ndarray) -> np.ndarray:
    """Spots × spots, with a mean of zero if the spots are exchangeable but for their depths."""
    sparse_values = expression.rows(spots)
    values = torch.from_numpy(sparse_values[:, np.unique(sparse_values.indices)].toarray())
    if expression.data_type == "normalized":
        residuals = values - values.mean(dim=0)
    else:
        expected = values.sum(dim=1, keepdim=True) * (values.sum(dim=0) / values.sum())
        residuals = (values - expected) / (expected + 1e-9).sqrt()
        # Or a few highly variable genes would drown the others.
        residuals /= residuals.square().mean(dim=0).sqrt().clamp(min=1)
        residuals -= residuals.mean(dim=0)
    products = (residuals @ residuals.T).double().numpy()
    # Centring has made all products a little negative.
    squares, n = products.diagonal(), len(spots)
    return products + (squares + squares[:, None] - squares.sum() / (n - 1)) / (n - 2)


def _rounds(tissue: Tissue, sample: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Ascending spots and their tiles: a few at a time, from all over one batch."""
    rounds = []
    for rows in members(tissue.batches.codes[sample] if tissue.batches else 0 * sample):
        own = sample[rows]
        tiles = Tiling(tissue.coordinates[own], tissue.sections.codes[own]).tiles(MIN_TILE_SIZE)
        n_rounds = ceil(len(tiles) / TILES_PER_ROUND)
        rounds += [[own[tile] for tile in tiles[first::n_rounds]] for first in range(n_rounds)]
    for number in np.random.default_rng(0).permutation(len(rounds)):
        spots = np.concatenate(rounds[number])
        tile_of = np.repeat(np.arange(len(rounds[number])), list(map(len, rounds[number])))
        if len(spots) >= MIN_SPOTS:
            yield np.sort(spots), tile_of[spots.argsort()]


def has_structure(tissue: Tissue, graph: sparse.csr_array, sample: np.ndarray) -> bool:
    """Whether neighbours, or the spots of a tile, are more alike than the rest of the `sample`."""
    sums, squares = np.zeros((2, len(tissue.modalities), 2))
    score = 0.0
    for spots, tile_of in _rounds(tissue, sample):
        near = graph[spots][:, spots].toarray() > 0, tile_of == tile_of[:, None]
        pairs = [np.triu(each, k=1) for each in near]
        for number, expression in enumerate(tissue.modalities):
            likeness = _likeness(expression, spots)
            sums[number] += [likeness[each].sum() for each in pairs]
            squares[number] += [np.square(likeness[each]).sum() for each in pairs]
        if (score := np.max(sums / np.sqrt(squares + 1e-30))) > BEYOND_DOUBT:
            break
    return bool(score > SIGNIFICANT)
