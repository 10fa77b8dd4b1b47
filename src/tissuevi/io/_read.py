"""Tell the formats apart, and join several inputs into a study."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from anndata import AnnData

from tissuevi.data import Data, gene_identifiers, keys, off_tissue, preview, read_data

from ._space_ranger import read_space_ranger
from ._spatialdata import read_store, read_xenium

# Names that say nothing about which section a path holds.
_GENERIC_NAME = r"outs|binned_outputs|square_\d+um"


@contextmanager
def _repeated_names_allowed() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Variable|Observation) names are not unique")
        yield


def _section_names(paths: Sequence[Path]) -> list[str]:
    """The last informative part of each path, or as many parts as it takes to tell them apart."""
    parts = [pd.Series(path.absolute().parts[1:]) for path in paths]
    kept = [
        each[~each.str.fullmatch(_GENERIC_NAME)].str.replace(r"\.(h5ad|h5mu|zarr)$", "", regex=True)
        for each in parts
    ]
    for length in range(1, max(map(len, kept)) + 1):
        if len(set(names := ["_".join(each.iloc[-length:]) for each in kept])) == len(paths):
            return names
    raise ValueError(f"Some of the inputs {preview(paths)} are the same section.")


def read(
    path: str | PathLike[str], *, bin_size: float | None = None, table_key: str | None = None
) -> Data:
    """Read one section or one saved study.

    Parameters
    ----------
    path
        An `.h5ad` or `.h5mu` file, an AnnData or SpatialData zarr store, or the output folder of
        Space Ranger or Xenium. SpatialData stores and Xenium need the `spatialdata` extra.
    bin_size
        For Visium HD, the bins to read, in microns; 8 by default.
    table_key
        For a SpatialData store with several tables, the one to read.
    """
    path = Path(path)
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    try:
        with _repeated_names_allowed():
            if path.is_file():
                return read_data(path)
            if (path / "obs").is_dir():
                return ad.read_zarr(path)
            if (path / "tables").is_dir():
                return read_store(path, table_key)
            for folder in (path, path / "outs"):
                if (folder / "experiment.xenium").is_file():
                    return read_xenium(folder)
            return read_space_ranger(path, _section_names([path])[0], bin_size)
    except (OSError, TypeError, KeyError, EOFError) as error:
        kind = ".h5ad or .h5mu file" if path.is_file() else "folder"
        raise ValueError(f"{path} is not a readable {kind}: {error}") from error


def read_study(
    paths: Sequence[str | PathLike[str]] | Mapping[str, str | PathLike[str]],
    *,
    sample_key: str = keys.SECTION,
    bin_size: float | None = None,
    table_key: str | None = None,
) -> AnnData:
    """Read several sections, and join them on the genes and `obs` columns that all have.

    Parameters
    ----------
    paths
        What `read` takes, one per section. A mapping also gives their names.
    sample_key
        The `obs` column that gets the names. Spots are renamed `barcode-section`, and
        `obs["barcode"]` keeps their own names. Each image is stored under its section's name.
    bin_size, table_key
        See `read`.
    """
    if not isinstance(paths, Mapping):
        paths = dict(zip(_section_names([Path(path) for path in paths]), paths, strict=True))
    sections: dict[str, AnnData] = {}
    libraries: dict[str, dict] = {}
    for name, path in paths.items():
        section = read(path, bin_size=bin_size, table_key=table_key)
        if not isinstance(section, AnnData):
            raise ValueError(f"{path} has several modalities. Join such files with mudata.concat.")
        if sample_key in section.obs and section.obs[sample_key].nunique() > 1:
            raise ValueError(
                f"{path} has several values in obs[{sample_key!r}] already. Give one section per "
                "input, or name a new column with sample_key=."
            )
        section.var_names = gene_identifiers(section.var)
        section.obs[keys.BARCODE] = section.obs_names
        stored = section.uns.get(keys.SPATIAL, {})
        own = [entry for entry in stored.values() if isinstance(entry, dict)]
        libraries |= {name: own[0]} if len(own) == 1 else stored
        sections[name] = section
    with _repeated_names_allowed():
        study = ad.concat(sections, label=sample_key, index_unique="-", merge="same")
    if study.n_vars == 0:
        raise ValueError("The inputs have no gene in common. Name the genes alike in all of them.")
    # `concat` drops a column that some sections lack, and this one must not be lost.
    if (outside := np.concatenate([off_tissue(each.obs) for each in sections.values()])).any():
        study.obs[keys.IN_TISSUE] = (~outside).astype(int)
    study.uns[keys.SPATIAL] = libraries
    return study
