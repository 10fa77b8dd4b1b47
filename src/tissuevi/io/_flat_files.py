"""CosMx, MERSCOPE and Stereo-seq, whose counts come as tables of text."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from tissuevi.data import keys, membership, preview

from ._folder import Folder, numbers_in, read_table, rows_for

_ROWS_PER_CHUNK = 5000
# Stereo-seq's coordinates count spots that lie this many microns apart.
_STEREO_PITCH, _STEREO_BIN_SIZE = 0.5, 25
_COSMX_KEYS = ["fov", "cell_ID"]


def _read_counts(path: Path, labels: Sequence[str]) -> AnnData:
    """A row per cell, a chunk at a time so that it is never dense. `labels` are no genes."""
    names, blocks = [], []
    for chunk in pd.read_csv(path, chunksize=_ROWS_PER_CHUNK, dtype=dict.fromkeys(labels, str)):
        chunk = chunk.dropna(how="all")
        names.append(chunk[chunk.columns.intersection(labels)])
        counts = chunk.drop(columns=names[-1].columns)
        is_numeric = all(dtype.kind in "fiu" for dtype in counts.dtypes) and counts.notna().all(
            axis=None
        )
        values = counts.to_numpy() if is_numeric else numbers_in(counts, path)
        blocks.append(sparse.csr_matrix(values, dtype=np.float32))
    obs = pd.concat(names).rename(index=str)
    return AnnData(sparse.vstack(blocks, format="csr"), obs, pd.DataFrame(index=counts.columns))


def read_cosmx(folder: Folder, matrix: Path, table: Path) -> AnnData:
    """CosMx's flat files, at the cells' positions on the slide in pixels."""
    axes = ["CenterX_global_px", "CenterY_global_px"]
    cells = read_table(table, [*_COSMX_KEYS, *axes], dtype=dict.fromkeys(_COSMX_KEYS, str))
    read_table(matrix, _COSMX_KEYS, nrows=1)
    adata = _read_counts(matrix, [*_COSMX_KEYS, "cell", "cell_id"])
    # Cell 0 of each field holds the transcripts that lie in no cell.
    adata = adata[adata.obs["cell_ID"] != "0"].copy()
    adata.obs_names, cells.index = (
        pd.Index(t["cell_ID"] + "_" + t["fov"]) for t in (adata.obs, cells)
    )
    cells = rows_for(adata.obs_names, cells, table)
    adata.obs = cells.drop(columns=keys.CELL_ID, errors="ignore").astype({"fov": "category"})
    adata.obsm[keys.SPATIAL] = numbers_in(cells[axes], table)
    return adata


def read_merscope(folder: Folder, matrix: Path, table: Path) -> AnnData:
    """MERSCOPE's cells, at their centres in microns. The first column of each file names them."""
    axes, label = ["center_x", "center_y"], read_table(matrix, [], nrows=1).columns[0]
    cells = read_table(table, axes, dtype={0: str}, index_col=0).rename_axis(None)
    adata = _read_counts(matrix, [label])
    adata.obs_names = adata.obs[label].rename(None)
    adata.obs = rows_for(adata.obs_names, cells, table)
    adata.obsm[keys.SPATIAL] = numbers_in(adata.obs[axes], table)
    return adata


def read_gem(folder: Folder, path: Path) -> AnnData:
    """Stereo-seq's molecules, summed in its cells if it names them, and else in square bins."""
    table = pd.read_csv(
        path, sep="\t", comment="#", keep_default_na=False, dtype={"geneID": "category"}
    )
    count = next(
        (name for name in ("MIDCount", "MIDCounts", "UMICount") if name in table), "MIDCount"
    )
    if missing := [name for name in ("geneID", "x", "y", count) if name not in table]:
        raise ValueError(f"{path} lacks the tab-separated columns {preview(missing)}.")
    points, counts = np.hsplit(numbers_in(table[["x", "y", count]], path), [2])
    if "CellID" in table and folder.bin_size is None:
        spots, names = pd.factorize(table["CellID"].astype(str), sort=True)
        centres = membership(spots) @ points / np.bincount(spots)[:, None]
    else:
        if (
            not 0
            < (side := _STEREO_BIN_SIZE if folder.bin_size is None else folder.bin_size)
            < np.inf
        ):
            raise ValueError(f"bin_size must be a positive number of microns, not {side!r}.")
        x, y = (points * _STEREO_PITCH // side).astype(np.int64).T
        spots, bins = pd.factorize((x << 32) + y, sort=True)
        corners = np.column_stack(np.divmod(bins, 1 << 32))
        names, centres = [f"{x}_{y}" for x, y in corners], (corners + 0.5) * side / _STEREO_PITCH
    genes = table["geneID"].cat
    matrix = sparse.csr_matrix((counts[:, 0], (spots, genes.codes)), dtype=np.float32)
    var = pd.DataFrame(index=genes.categories.astype(str))
    if "geneName" in table:
        symbols = table["geneName"].groupby(genes.codes).first().astype(str).to_numpy()
        var = pd.DataFrame({keys.GENE_IDS[0]: var.index}, index=symbols)
    adata = AnnData(
        matrix, pd.DataFrame(index=names), var, obsm={keys.SPATIAL: centres * _STEREO_PITCH}
    )
    # Cell 0 is what lies between the cells.
    return adata[adata.obs_names != "0"].copy()
