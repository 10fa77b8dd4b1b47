"""The vendors' folders that can be read. To add one, write its reader and give it a row."""

import re
from collections.abc import Callable, Sequence
from itertools import product
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from anndata import AnnData

from tissuevi.data import preview

from ._flat_files import read_cosmx, read_gem, read_merscope
from ._folder import Folder
from ._tenx import read_aggregate, read_segmented, read_spots, read_xenium

DEFAULT_BIN_SIZE = 8
_INNER_FOLDERS = ("", "outs", "segmented_outputs", "outs/segmented_outputs")


class Layout(NamedTuple):
    """`read` gets the folder, and one file for each entry of `files`: the first that is there."""

    name: str
    read: Callable[..., AnnData]
    files: Sequence[Sequence[str]]


def _matrices(*names: str) -> list[str]:
    return [name + ending for name in names for ending in (".h5", "/matrix.mtx")]


_SPOT_MATRIX = [*_matrices("filtered_feature_bc_matrix", "raw_feature_bc_matrix"), "matrix.mtx"]
_POSITIONS = [f"tissue_positions{ending}" for ending in (".parquet", ".csv", "_list.csv")]
LAYOUTS = [
    Layout(
        "spaceranger aggr",
        read_aggregate,
        [_SPOT_MATRIX, ["aggr_tissue_positions*.csv"], ["aggregation.csv"]],
    ),
    Layout(
        "Space Ranger",
        read_spots,
        [_SPOT_MATRIX, [*(f"spatial/{name}" for name in _POSITIONS), *_POSITIONS]],
    ),
    Layout(
        "Space Ranger's segmented cells",
        read_segmented,
        [
            _matrices("filtered_feature_cell_matrix", "raw_feature_cell_matrix"),
            ["cell_segmentations.geojson"],
        ],
    ),
    Layout(
        "Xenium",
        read_xenium,
        [[*_matrices("cell_feature_matrix"), "matrix.mtx"], ["cells.parquet", "cells.csv"]],
    ),
    Layout("CosMx", read_cosmx, [["exprMat_file.csv"], ["metadata_file.csv"]]),
    Layout("MERSCOPE", read_merscope, [["cell_by_gene*.csv"], ["cell_metadata*.csv"]]),
    Layout("Stereo-seq", read_gem, [[".gem", ".gem.tsv", ".gem.txt"]]),
]


def _bin_folders(folder: Path) -> dict[int, Path]:
    """Visium HD's folder for each bin size in microns; nothing for other data."""
    places = ("", "binned_outputs/", "outs/binned_outputs/")
    found = (path for place in places for path in folder.glob(f"{place}square_*um"))
    return {int(size[1]): path for path in found if (size := re.search(r"_(\d+)um$", path.name))}


def has_bins(path: str | PathLike[str]) -> bool:
    """Whether `read` has a use for `bin_size` here: Visium HD and Stereo-seq do."""
    path = Path(path).expanduser()
    files = [path] if path.is_file() else path.glob("*")
    return bool(_bin_folders(path)) or any(".gem" in each.suffixes for each in files)


def _sample_prefix(file: Path) -> str | None:
    """What an archive has put before the name of one of a sample's files."""
    names = {name.split("/")[-1] for each in LAYOUTS for names in each.files for name in names}
    starts = [file.name.find(name.partition("*")[0]) for name in names]
    return file.name[: min(found)] if (found := [each for each in starts if each >= 0]) else None


def read_vendor_output(path: Path, name: str, bin_size: float | None) -> AnnData:
    """From a folder, or from any file of one sample among several in a folder."""
    prefix = _sample_prefix(path) if path.is_file() else ""
    if prefix is None:
        raise ValueError(f"{path} is not a readable .h5ad or .h5mu file, nor a vendor's file.")
    root = path.parent if path.is_file() else path
    if binned := _bin_folders(path):
        size = bin_size or (DEFAULT_BIN_SIZE if len(binned) > 1 else next(iter(binned)))
        if size not in binned:
            raise ValueError(f"{path} has no bins of {size:g} µm. Choose from {sorted(binned)}.")
        root = binned[int(size)]
    nearest: list[tuple[int, int, str]] = []
    for inner, layout in product(_INNER_FOLDERS, LAYOUTS):
        folder = Folder(root / inner, prefix, name, bin_size)
        if all(found := [folder.find(*patterns) for patterns in layout.files]):
            return layout.read(folder, *found)
        lacking = [names[0] for names, file in zip(layout.files, found, strict=True) if not file]
        if present := [file.name for file in found if file]:
            finding = (
                f"It has {preview(present)} as from {layout.name}, but lacks {preview(lacking)}."
            )
            nearest.append((len(lacking), len(nearest), finding))
    content = preview(sorted(each.name for each in root.iterdir())) or "nothing"
    kinds = ", ".join(layout.name for layout in LAYOUTS[1:] if "'" not in layout.name)
    unknown = f"It holds {content}, and is neither a zarr store nor the output of {kinds}."
    raise ValueError(f"{path} cannot be read. {min(nearest)[2] if nearest else unknown}")
