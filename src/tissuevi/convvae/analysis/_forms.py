"""Name the form of a pattern, wherever it lies and however it is turned."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from tissuevi.convvae.grid import Lattice
from tissuevi.data import membership

FORMS = pd.CategoricalDtype(["focal", "layered", "diffuse"])
# The most of the tissue that a pattern is high in, and that a focus takes, unless it is diffuse.
MAX_SHARE, MAX_FOCUS = 0.3, 0.07
# The length of a layer over its thickness.
MIN_ELONGATION = 3.0


def pattern_forms(log_folds: Iterable[np.ndarray], lattice: Lattice) -> pd.Categorical:
    """The form of each smooth map in `log_folds`, by where it is above half height."""
    adjacency, points, forms = lattice.adjacency(), lattice.centres() @ [1, 1j], []
    for values in log_folds:
        high = np.flatnonzero(values >= np.quantile(values, [0.25, 0.999]).mean())
        pieces = membership(connected_components(adjacency[high][:, high], directed=False)[1])
        areas = pieces.sum(axis=1)
        offsets = points[high] - pieces.T @ (pieces @ points[high] / areas)
        # The variance along a piece's longest axis is a twelfth of its squared length.
        lengths = 6 * (pieces @ np.abs(offsets) ** 2 + np.abs(pieces @ offsets**2)) / areas
        is_long = areas @ (lengths / areas >= MIN_ELONGATION) > len(high) / 2
        form = "layered" if is_long else "focal"
        is_wide = not is_long and areas @ areas / len(high) > MAX_FOCUS * len(values)
        forms.append("diffuse" if is_wide or len(high) > MAX_SHARE * len(values) else form)
    return pd.Categorical(forms, dtype=FORMS)
