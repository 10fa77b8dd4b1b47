"""Where the spots of a synthetic section lie, and the counts drawn on them."""

from typing import Literal, get_args

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from tissuevi.data import check_choice, check_count, keys

Layout = Literal["hex", "square", "cells"]

SPACING = 100.0


def place_spots(n_spots: int, layout: Layout, rng: np.random.Generator) -> np.ndarray:
    """Coordinates that fill a square, about `SPACING` apart."""
    check_choice("layout", layout, get_args(Layout))
    check_count("n_spots", n_spots, minimum=4)
    side = int(np.ceil(np.sqrt(n_spots)))
    if layout == "cells":
        return rng.uniform(0, side * SPACING, size=(n_spots, 2))
    row, column = np.divmod(np.arange(n_spots), side)
    if layout == "square":
        return SPACING * np.column_stack([column, row])
    return SPACING * np.column_stack([column + row % 2 / 2, row * np.sqrt(3) / 2])


def unit_square(coordinates: np.ndarray) -> np.ndarray:
    """The coordinates scaled to run from 0 to 1."""
    return (coordinates - coordinates.min(axis=0)) / np.ptp(coordinates, axis=0)


def section(counts: np.ndarray | sparse.sparray, coordinates: np.ndarray) -> AnnData:
    """An AnnData with numbered spots and genes."""
    n_spots, n_genes = counts.shape
    return AnnData(
        sparse.csr_matrix(counts, dtype=np.int32),
        obs=pd.DataFrame(index=[f"spot{number}" for number in range(n_spots)]),
        var=pd.DataFrame(index=[f"gene{number}" for number in range(n_genes)]),
        obsm={keys.SPATIAL: coordinates},
    )
