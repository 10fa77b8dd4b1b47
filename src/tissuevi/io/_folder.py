"""What the readers of vendors' folders share."""

import glob
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from tissuevi.data import keys, preview

# Hidden files, and the copies of its outlines that Space Ranger writes with its own clusters.
_DECOYS = r"^\.|graphclust_annotated_"


@dataclass
class Folder:
    """The files of one sample: those in `path` whose names start with `prefix`."""

    path: Path
    prefix: str = ""
    name: str = ""
    bin_size: float | None = None

    def find(self, *patterns: str) -> Path | None:
        """The file that fits the first of `patterns` that any does.

        Archives put a prefix on names and compress files, so neither counts.
        """
        start = glob.escape(self.prefix)
        for pattern, any_prefix, ending in product(patterns, ("", "*"), ("", ".gz")):
            found = self.path.glob(
                start + any_prefix + pattern.replace("/", f"/{any_prefix}") + ending
            )
            if len(files := sorted(p for p in found if not re.search(_DECOYS, p.name))) > 1:
                raise ValueError(
                    f"{self.path} holds several samples: {preview(p.name for p in files)}. Name "
                    "one of these files instead of the folder."
                )
            if files:
                return files[0]
        return None


def read_table(path: Path, needed: Sequence[str], **options: Any) -> pd.DataFrame:
    """A CSV or Parquet file that must have the `needed` columns."""
    is_parquet = path.suffix == ".parquet"
    table = pd.read_parquet(path) if is_parquet else pd.read_csv(path, **options)
    if missing := [name for name in needed if name not in table]:
        raise ValueError(f"{path} lacks the comma-separated columns {preview(missing)}.")
    return table.dropna(how="all")


def numbers_in(table: pd.DataFrame, path: Path) -> np.ndarray:
    """The values of a table from `path`, all of which must be numbers."""
    numbers = table.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if (is_bad := ~np.isfinite(numbers)).any():
        row, column = np.argwhere(is_bad)[0]
        raise ValueError(
            f"In {path}, {table.columns[column]!r} is not a number in the row of "
            f"{str(table.index[row])!r}. Use the file as the instrument wrote it."
        )
    return numbers


def rows_for(names: pd.Index, table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The rows of a table of positions, in the order of the matrix's `names`."""
    if table.index.has_duplicates:
        raise ValueError(f"{path} repeats {preview(table.index[table.index.duplicated()], 3)}.")
    if len(unplaced := names.difference(table.index)):
        raise ValueError(
            f"{path} has no position for {len(unplaced)} of {len(names)} barcodes, such as "
            f"{preview(unplaced, 3)}. Use the file from the same run as the matrix."
        )
    return table.loc[names]


def placed_only(adata: AnnData) -> AnnData:
    """Without the cells whose outline is empty."""
    if (is_placed := np.isfinite(adata.obsm[keys.SPATIAL]).all(axis=1)).all():
        return adata
    warnings.warn(
        f"{np.sum(~is_placed)} cells have an empty outline and no position, and are left out: "
        f"{preview(adata.obs.get(keys.CELL_ID, adata.obs_names)[~is_placed], 3)}.",
        stacklevel=2,
    )
    return adata[is_placed].copy()
