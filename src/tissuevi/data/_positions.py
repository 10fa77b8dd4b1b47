"""Where the spots lie."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.spatial import KDTree

from tissuevi.data import keys

from ._checks import check_key, preview

_COORDINATE_COLUMN = r"(?i)(?:^|[_.])[xy](?:$|[_.])|centroid|center|row|col$|pxl|coord"


def read_coordinates(adata: AnnData, spatial_key: str) -> np.ndarray:
    """The positions of the spots, as float64 in two or three columns."""
    if spatial_key not in adata.obsm:
        likely = adata.obs.columns[adata.obs.columns.astype(str).str.contains(_COORDINATE_COLUMN)]
        if len(likely) >= 2:
            raise KeyError(
                f"spatial_key={spatial_key!r} is not in adata.obsm. The obs columns "
                f"{preview(likely)} look like coordinates: store the right ones with "
                f"adata.obsm[{spatial_key!r}] = adata.obs[[x, y]].to_numpy()."
            )
    check_key("spatial_key", spatial_key, adata.obsm, "adata.obsm")
    where = f"adata.obsm[{spatial_key!r}]"
    try:
        coordinates = np.array(adata.obsm[spatial_key], dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where} must hold numbers only: {error}") from None
    if coordinates.ndim != 2 or coordinates.shape[1] not in (2, 3):
        raise ValueError(f"{where} has shape {coordinates.shape}. Keep 2 or 3 coordinate columns.")
    if not np.isfinite(coordinates).all():
        unplaced = adata.obs_names[~np.isfinite(coordinates).all(axis=1)]
        raise ValueError(
            f"{where} is NaN or infinite for {preview(unplaced, 3)}. Remove those spots or give "
            "them positions."
        )
    varies = [column.min() < column.max() for column in coordinates.T]
    if not any(varies):
        raise ValueError(f"{where} puts every spot at the same position. Pass real coordinates.")
    # Some readers give flat sections a constant depth.
    return coordinates if varies[-1] else coordinates[:, :2]


def read_array_indices(obs: pd.DataFrame) -> np.ndarray | None:
    """Each spot's row and column, if `obs` places all of them on an array."""
    if not set(keys.ARRAY_POSITION) <= set(obs):
        return None
    columns = [pd.to_numeric(obs[key].to_numpy(), errors="coerce") for key in keys.ARRAY_POSITION]
    indices = np.column_stack(columns).astype(float)
    return indices.astype(np.int64) if (indices == np.rint(indices)).all() else None


def off_tissue(obs: pd.DataFrame) -> np.ndarray:
    """Which spots Space Ranger marked as lying beside the tissue."""
    if keys.IN_TISSUE not in obs:
        return np.zeros(len(obs), dtype=bool)
    codes, values = pd.factorize(obs[keys.IN_TISSUE], use_na_sentinel=False)
    spellings = ("0", "0.0", "false", "f", "no", "n")
    return np.array([str(value).strip().lower() in spellings for value in values], bool)[codes]


def bin_positions(points: np.ndarray, per_bin: float, side: float | None = None) -> np.ndarray:
    """The square or cubic bin of each point; unless `side` is given, a bin holds `per_bin`."""
    if side is None:
        # Within this many neighbours, a disc on a square grid holds as many as its area says.
        n_near, is_flat = min(12, len(points) - 1), points.shape[1] == 2
        tree = KDTree(points, balanced_tree=False, compact_nodes=False)
        radius = np.median(tree.query(points[:: max(1, len(points) // 5000)], [n_near + 1])[0])
        room = np.pi * radius**2 if is_flat else 4 / 3 * np.pi * radius**3
        side = (per_bin * room / max(n_near, 1)) ** (1 / points.shape[1])
        side = side or np.ptp(points) / 50 or 1.0
    # The nudge keeps spots that lie exactly on a bin's edge in one bin, whatever the units.
    return np.floor((points - points.min(axis=0)) / side + 1e-4).astype(np.int64)
