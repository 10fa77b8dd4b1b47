"""The output of 10x Genomics' Space Ranger and Xenium."""

import glob
import gzip
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from PIL import Image
from scipy import sparse

from tissuevi.data import keys, preview

from ._folder import Folder, numbers_in, placed_only, read_table, rows_for

_PIXELS = ["pxl_col_in_fullres", "pxl_row_in_fullres"]
_COLUMNS = ["barcode", keys.IN_TISSUE, *keys.ARRAY_POSITION, *_PIXELS[::-1]]


def _read_mtx(matrix: Path) -> AnnData:
    # scanpy's reader must be told whether the files are gzipped, and users unpack some of them.
    from scipy.io import mmread

    files = Folder(matrix.parent, matrix.name.partition("matrix.mtx")[0])
    barcodes, features = files.find("barcodes.tsv"), files.find("features.tsv", "genes.tsv")
    if barcodes is None or features is None:
        raise ValueError(f"{matrix} needs its barcodes.tsv and features.tsv beside it.")
    text = {"sep": "\t", "header": None, "dtype": str, "keep_default_na": False}
    var = pd.read_csv(features, **text).iloc[:, :3]
    var.columns = [keys.GENE_IDS[0], "name", "feature_types"][: var.shape[1]]
    obs = pd.DataFrame(index=pd.read_csv(barcodes, **text)[0].rename(None))
    counts = sparse.csr_matrix(mmread(matrix, spmatrix=False).T, dtype=np.float32)
    return AnnData(counts, obs, var.set_index("name").rename_axis(None))


def _read_matrix(path: Path) -> AnnData:
    """With all its features, also antibodies and controls."""
    import scanpy as sc

    if ".mtx" in path.suffixes:
        return _read_mtx(path)
    if path.suffix != ".gz":
        return sc.io.read_10x_h5(path, gex_only=False)
    with TemporaryDirectory() as folder:
        (plain := Path(folder) / "matrix.h5").write_bytes(gzip.decompress(path.read_bytes()))
        return _read_matrix(plain)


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
    flags = table[keys.IN_TISSUE].astype(str).str.lower().replace({"true": "1", "false": "0"})
    table = table.assign(**{keys.IN_TISSUE: flags})
    numbers = table.apply(pd.to_numeric, errors="coerce").astype(float)
    if (is_bad := ~np.isfinite(numbers).all(axis=1) | table.index.duplicated()).any():
        raise ValueError(
            f"In {path}, the row of {preview(table.index[is_bad], 3)} is repeated or does not hold "
            "five numbers. Use the file as Space Ranger wrote it."
        )
    return numbers


def _unless_damaged(path: Path | None, parse: Callable[[Any], Any]) -> Any:
    """Pictures are not needed for the analysis, so they must not stop it."""
    if path is None:
        return None
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            return parse(file)
    except (OSError, ValueError, EOFError, SyntaxError) as error:
        warnings.warn(f"{path} is damaged, and is left out: {error}", stacklevel=2)
        return None


def _pixels(file: Any) -> np.ndarray:
    return np.asarray(Image.open(file).convert("RGB"), np.float32) / 255


def _library(folder: Folder, inner: str = "spatial") -> dict:
    def find(name: str) -> Path | None:
        return folder.find(f"{glob.escape(inner)}/{name}", name)

    images = {key: _unless_damaged(find(f"tissue_{key}_image.png"), _pixels) for key in keys.IMAGES}
    return {
        "images": {key: image for key, image in images.items() if image is not None},
        "scalefactors": _unless_damaged(find("scalefactors_json.json"), json.load) or {},
    }


def _with_positions(matrix: Path, table: Path) -> AnnData:
    adata = _read_matrix(matrix)
    positions = rows_for(adata.obs_names, _read_positions(table), table)
    adata.obs = positions.drop(columns=_PIXELS).astype(np.int64)
    adata.obsm[keys.SPATIAL] = positions[_PIXELS].to_numpy(float)
    return adata


def read_spots(folder: Folder, matrix: Path, table: Path) -> AnnData:
    """Visium's spots or Visium HD's bins, in squidpy's layout."""
    adata = _with_positions(matrix, table)
    adata.uns[keys.SPATIAL] = {folder.name: _library(folder)}
    return adata


def read_aggregate(folder: Folder, matrix: Path, table: Path, libraries: Path) -> AnnData:
    """`spaceranger aggr`, where a barcode ends in the number of its library."""
    adata = _with_positions(matrix, table)
    names = read_table(libraries, ["library_id"], dtype=str)["library_id"].tolist()
    numbers = adata.obs_names.str.rpartition("-").get_level_values(2).astype(int)
    adata.obs[keys.LIBRARY] = pd.Categorical.from_codes(numbers - 1, names)
    adata.uns[keys.SPATIAL] = {name: _library(folder, f"spatial/{name}") for name in names}
    return adata


def _centre(geometry: dict) -> np.ndarray:
    from shapely.geometry import shape

    outline = shape(geometry)
    return np.full(2, np.nan) if outline.is_empty else np.array(outline.centroid.coords[0])


def read_segmented(folder: Folder, matrix: Path, outlines: Path) -> AnnData:
    """Space Ranger 4's cells, at the centroids of their outlines."""
    adata = _read_matrix(matrix)
    if (cells := _unless_damaged(outlines, json.load)) is None:
        raise ValueError(f"{outlines} is damaged, and the cells have no other positions.")
    centres = {
        f"cellid_{int(cell['properties']['cell_id']):09d}-1": _centre(cell["geometry"])
        for cell in cells["features"]
    }
    table = pd.DataFrame(list(centres.values()), list(centres))
    adata.obsm[keys.SPATIAL] = rows_for(adata.obs_names, table, outlines).to_numpy()
    adata.uns[keys.SPATIAL] = {folder.name: _library(folder)}
    return placed_only(adata)


def read_xenium(folder: Folder, matrix: Path, table: Path) -> AnnData:
    """The cells of a Xenium run, at their centroids in microns."""
    adata, axes = _read_matrix(matrix), ["x_centroid", "y_centroid"]
    cells = read_table(table, [keys.CELL_ID, *axes], dtype={keys.CELL_ID: str})
    # Early versions store the IDs as bytes.
    cells[keys.CELL_ID] = cells[keys.CELL_ID].to_numpy().astype("S").astype(str)
    cells = rows_for(adata.obs_names, cells.set_axis(cells[keys.CELL_ID].rename(None)), table)
    adata.obs, adata.obsm[keys.SPATIAL] = cells.drop(columns=axes), numbers_in(cells[axes], table)
    return adata
