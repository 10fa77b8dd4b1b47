"""Dense spots × genes results."""

from typing import Literal

import numpy as np

MAX_TABLE_GB = 8


def empty_table(n_spots: int, n_genes: int, order: Literal["C", "F"] = "C") -> np.ndarray:
    """A float32 array to fill, or a refusal if it would exhaust a laptop's memory."""
    if (gigabytes := 4e-9 * n_spots * n_genes) > MAX_TABLE_GB:
        raise ValueError(
            f"{n_spots:,} spots × {n_genes:,} genes would take {gigabytes:.1f} GB, and "
            f"{MAX_TABLE_GB} GB is the limit. Ask for fewer genes with gene_list=, or for fewer "
            "spots."
        )
    return np.empty((n_spots, n_genes), np.float32, order)


def library_sizes(library_size: float | str, observed: np.ndarray) -> np.ndarray:
    """The total count that each spot is to be scaled to."""
    if library_size == "observed":
        return observed.astype(np.float32)
    if isinstance(library_size, str) or not 0 < library_size < np.inf:
        raise ValueError(f"library_size must be positive or 'observed', not {library_size!r}.")
    return np.full(len(observed), library_size, np.float32)
