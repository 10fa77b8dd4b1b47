"""The spots that a model was built on. Other genes can be embedded only on these."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from ._grid import Grid


@dataclass
class Spots:
    """Each spot's name, position and size (its total count in the training data), and pixel."""

    names: list[str] | pd.Index
    coordinates: np.ndarray
    sizes: np.ndarray
    grid: Grid

    @property
    def pixel_sizes(self) -> np.ndarray:
        """The summed size of each pixel's spots."""
        return np.bincount(self.grid.pixel_of_spot, self.sizes)

    def __getitem__(self, rows: np.ndarray) -> Self:
        grid = replace(self.grid, pixel_of_spot=self.grid.pixel_of_spot[rows])
        names = pd.Index(self.names)[rows]
        return type(self)(names, self.coordinates[rows], self.sizes[rows], grid)

    def matched(self, names: pd.Index, coordinates: np.ndarray) -> Self:
        """These spots in the order and under the names of other data, matched by position."""
        if coordinates.shape == self.coordinates.shape:
            rows = np.arange(len(names))
            if names.tolist() != self.names:
                # Names settle which is which where several spots share a position.
                own = np.lexsort([self.names, *self.coordinates.T])
                rows = own[np.lexsort([names.tolist(), *coordinates.T]).argsort()]
            tolerance = 1e-6 * np.abs(self.coordinates).max()
            if np.allclose(self.coordinates[rows], coordinates, rtol=0, atol=tolerance):
                return replace(self[rows], names=names)
        raise ValueError(
            f"These {len(names)} spots do not lie where the model's {len(self.names)} do. A "
            "SpatialConvVAE takes any genes, but only on its own spots; train one for this section."
        )

    def table(self, maps: np.ndarray, columns: pd.Index | list) -> pd.DataFrame:
        """Pixels × maps as a table of spots × maps."""
        return pd.DataFrame(maps[self.grid.pixel_of_spot], index=self.names, columns=columns)
