"""Cut a tissue into compact tiles."""

import numpy as np
from scipy.spatial import cKDTree

MIN_TILE_SIZE = 32
# Small patches are many, so that a rare structure falls into several of them.
PATCH_SIZE = 64


class Tiling:
    """Tiles down to about the `smallest` size, made by halving the longer side repeatedly."""

    def __init__(
        self, coordinates: np.ndarray, samples: np.ndarray, smallest: int = MIN_TILE_SIZE
    ) -> None:
        # A further axis, longer than any other, makes the first cuts run between sections.
        apart = (2 * np.ptp(coordinates) + 1) * samples
        points = np.column_stack([coordinates, apart]) if samples.any() else coordinates
        self._tree = cKDTree(points, leafsize=smallest)

    def _runs(self, size: int) -> list[slice]:
        runs, pending = [], [self._tree.tree]
        while pending:
            node = pending.pop()
            if node.children <= size or node.lesser is None:
                runs.append(slice(node.start_idx, node.end_idx))
            else:
                pending += [node.greater, node.lesser]
        return runs

    def tiles(self, size: int) -> list[np.ndarray]:
        """Groups of at most `size` ascending spots. Neighbours in the list lie close together."""
        return [np.sort(self._tree.indices[run]) for run in self._runs(size)]

    def sample(self, n_spots: int, patch_size: int = PATCH_SIZE, seed: int = 0) -> np.ndarray:
        """About `n_spots` ascending spots, in patches so that they keep their neighbours."""
        if self._tree.n <= n_spots:
            return np.arange(self._tree.n)
        runs = self._runs(patch_size)
        n_chosen = max(len(runs) * n_spots // self._tree.n, 1)
        # One patch from each stretch of the list covers the tissue evenly.
        starts = np.arange(n_chosen + 1) * len(runs) // n_chosen
        chosen = np.random.default_rng(seed).integers(starts[:-1], starts[1:])
        return np.sort(np.concatenate([self._tree.indices[runs[number]] for number in chosen]))
