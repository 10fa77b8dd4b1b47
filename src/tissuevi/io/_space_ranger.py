"""Space Ranger's output: versions 1 and 2, and Visium HD."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.image import imread

from tissuevi.data import keys, preview

DEFAULT_BIN_SIZE = 8
_PIXELS = ["pxl_col_in_fullres", "pxl_row_in_fullres"]
_COLUMNS = ["barcode", keys.IN_TISSUE, *keys.ARRAY_POSITION, *_PIXELS[::-1]]


def bin_sizes(folder: Path) -> dict[int, Path]:
    """Visium HD's folder for each bin size in microns; nothing for other data."""
    found = (
        path
        for place in ("", "binned_outputs/", "outs/binned_outputs/")
        for path in folder.glob(f"{place}square_*um")
    )
    return {int(size[1]): path for path in found if (size := re.search(r"_(\d+)um$", path.name))}


def _only(folder: Path, *patterns: str) -> Path | None:
    """The file that fits the first of `patterns` that any does. Archives put a prefix on names."""
    for pattern in patterns:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            raise ValueError(
                f"{folder} holds {preview(path.name for path in found)}. Give each section its own "
                "folder."
            )
        if found:
            return found[0]
    return None


def _read_mtx(folder: Path) -> AnnData:
    # scanpy 1.11's reader of these folders insists on gzip, which users often undo.
    import scanpy as sc

    matrix, barcodes, features = (
        _only(folder, f"*{name}", f"*{name}.gz")
        for name in ("matrix.mtx", "barcodes.tsv", "features.tsv")
    )
    if matrix is None or barcodes is None or features is None:
        raise ValueError(f"{folder} lacks one of matrix.mtx, barcodes.tsv and features.tsv.")
    table = {"sep": "\t", "header": None, "dtype": str, "keep_default_na": False}
    names = [keys.GENE_IDS[0], "name", "feature_types"]
    var = pd.read_csv(features, names=names, usecols=range(3), index_col=1, **table).rename_axis(
        None
    )
    obs = pd.read_csv(barcodes, index_col=0, **table).rename_axis(None)
    adata = AnnData(sc.read_mtx(matrix).X.T.tocsr(), obs.set_axis([], axis=1), var)
    return adata[:, (var["feature_types"] == "Gene Expression").to_numpy()].copy()


def _read_positions(path: Path) -> pd.DataFrame:
    if path.suffix == ".parquet":
        table = pd.read_parquet(path)
    else:
        try:
            # Semicolons are not guessed at: a spreadsheet that writes them may write 4690 as 4.690.
            cells = pd.read_csv(path, header=None, dtype=str, skipinitialspace=True)
        except ValueError as error:
            raise ValueError(f"{path} is not a table of positions: {error}") from error
        table = cells.dropna(how="all").dropna(how="all", axis=1)
        first = table.iloc[0].str.strip().str.lower().tolist()
        if set(_COLUMNS) <= set(first):
            table = table.iloc[1:].set_axis(first, axis=1)
        elif len(first) == len(_COLUMNS):  # Version 1 has no header.
            table = table.set_axis(_COLUMNS, axis=1)
    if not set(_COLUMNS) <= set(table):
        raise ValueError(f"{path} must have the comma-separated columns {', '.join(_COLUMNS)}.")
    table = table.set_axis(table["barcode"].str.strip().rename(None))[_COLUMNS[1:]]
    numbers = table.apply(pd.to_numeric, errors="coerce").astype(float)
    if (is_bad := ~np.isfinite(numbers).all(axis=1) | table.index.duplicated()).any():
        raise ValueError(
            f"In {path}, the row of {preview(table.index[is_bad], 3)} is repeated or does not hold "
            "five numbers. Use the file as Space Ranger wrote it."
        )
    return numbers


def _library(spatial: Path) -> dict:
    scales = _only(spatial, "*scalefactors_json.json")
    images = {key: _only(spatial, f"*tissue_{key}_image.png") for key in keys.IMAGES}
    return {
        "images": {key: imread(path) for key, path in images.items() if path and path.exists()},
        "scalefactors": {} if scales is None else json.loads(scales.read_text()),
    }


def read_space_ranger(folder: Path, library_id: str, bin_size: float | None) -> AnnData:
    """In squidpy's layout. The filtered matrix goes before the raw one."""
    import scanpy as sc

    if binned := bin_sizes(folder):
        size = bin_size or (DEFAULT_BIN_SIZE if len(binned) > 1 else next(iter(binned)))
        if size not in binned:
            raise ValueError(f"{folder} has no bins of {size:g} µm. Choose from {sorted(binned)}.")
        folder = binned[int(size)]
    elif (folder / "outs").is_dir():
        folder = folder / "outs"
    spatial = folder / "spatial" if (folder / "spatial").is_dir() else folder
    kinds = (
        f"*{kind}_feature_bc_matrix{end}" for kind in ("filtered", "raw") for end in (".h5", "")
    )
    matrix = _only(folder, *kinds)
    table = _only(
        spatial,
        *(f"*tissue_positions{end}" for end in (".parquet", ".csv", "_list.csv", "*.csv.gz")),
    )
    if matrix is None or table is None:
        raise ValueError(
            f"{folder} is neither a zarr store nor the output of Xenium or Space Ranger: it has no "
            f"{'filtered_feature_bc_matrix' if matrix is None else 'spatial/tissue_positions'}."
        )
    adata = _read_mtx(matrix) if matrix.is_dir() else sc.read_10x_h5(matrix)
    positions = _read_positions(table)
    if len(unplaced := adata.obs_names.difference(positions.index)):
        raise ValueError(
            f"{table} has no position for {len(unplaced)} of {adata.n_obs} barcodes, such as "
            f"{preview(unplaced, 3)}. Use the file from the same run as the matrix."
        )
    positions = positions.loc[adata.obs_names]
    adata.obs = positions.drop(columns=_PIXELS).astype(np.int64)
    adata.obsm[keys.SPATIAL] = positions[_PIXELS].to_numpy(float)
    adata.uns[keys.SPATIAL] = {library_id: _library(spatial)}
    return adata
