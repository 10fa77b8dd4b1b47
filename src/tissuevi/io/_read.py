"""Tell the formats apart, and join several inputs into a study."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import anndata as ad
import h5py
import mudata
import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from tissuevi.data import (
    Data,
    gene_aliases,
    gene_identifiers,
    is_antibody,
    keys,
    match_genes,
    naming_hint,
    off_tissue,
    preview,
    read_data,
)

from ._layouts import read_vendor_output
from ._spatialdata import are_fields, read_store

# Names that say nothing about which section a path holds.
_GENERIC_NAME = r"outs|(binned|segmented)_outputs|square_\d+um"


@contextmanager
def _repeated_names_allowed() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Variable|Observation) names are not unique")
        yield


def _section_names(paths: Sequence[Path]) -> list[str]:
    """The last informative part of each path, or as many parts as it takes to tell them apart."""
    parts = [pd.Series(path.absolute().parts[1:]) for path in paths]
    kept = [
        each[~each.str.fullmatch(_GENERIC_NAME)].str.replace(
            r"\.(h5ad|h5mu|zarr|gem|gem\.gz)$", "", regex=True
        )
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
        An `.h5ad` or `.h5mu` file; an AnnData, MuData or SpatialData zarr store; or the folder that
        Space Ranger, Xenium, CosMx, MERSCOPE or Stereo-seq wrote. Where a folder holds several
        samples, name any file of one. Antibodies and controls are read too; models leave them out.
    bin_size
        The side of the bins in microns: by default 8 for Visium HD, and 25 for Stereo-seq.
    table_key
        For a SpatialData store with several tables, the one to read.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    try:
        with _repeated_names_allowed():
            if path.suffix in (".h5ad", ".h5mu"):
                return read_data(path)
            if (path / "mod").is_dir():
                return mudata.read_zarr(path)
            if (path / "obs").is_dir():
                return ad.read_zarr(path)
            if (path / "tables").is_dir():
                return read_store(path, table_key)
            if path.is_file() and h5py.is_hdf5(path) and "matrix" not in path.name:
                return read_data(path)
            return read_vendor_output(path, _section_names([path])[0], bin_size)
    except (OSError, TypeError, KeyError, EOFError, pd.errors.ParserError) as error:
        kind = ".h5ad or .h5mu file" if path.suffix in (".h5ad", ".h5mu") else "input"
        raise ValueError(f"{path} is not a readable {kind}: {error}") from error


def sections_key(data: Data) -> str | None:
    """The `obs` column in which an aggregate or a SpatialData store names several sections."""
    regions = data.uns.get(keys.SPATIALDATA, {}).get("region_key")
    candidates = [keys.LIBRARY] if are_fields(data.obs, regions) else [regions, keys.LIBRARY]
    return next(
        (key for key in candidates if key in data.obs and data.obs[key].nunique() > 1), None
    )


def split_modalities(adata: AnnData) -> MuData:
    """A copy as `"rna"` and `"protein"`, for a run that measured antibodies beside the genes."""
    if (is_protein := is_antibody(adata.var)).all() or not is_protein.any():
        raise ValueError(
            "The data does not have both genes and antibodies, by var['feature_types']."
        )
    with _repeated_names_allowed():
        return MuData(
            {keys.RNA: adata[:, ~is_protein].copy(), "protein": adata[:, is_protein].copy()}
        )


def _on_common_genes(sections: dict[str, AnnData]) -> dict[str, AnnData]:
    """Under the names that the genes have in the first section."""
    var = next(iter(sections.values())).var
    genes, aliases = gene_identifiers(var), gene_aliases(var)
    rows = {name: match_genes(genes, aliases, each.var) for name, each in sections.items()}
    is_common = np.min(list(rows.values()), axis=0) >= 0
    sizes = [each.n_vars for each in sections.values()]
    if is_common.sum() < max(0.8 * min(sizes), 0.5 * max(sizes)):
        worst = min(rows, key=lambda name: np.sum(rows[name] >= 0))
        finding = (
            f"The inputs have {is_common.sum()} genes in common, of up to {max(sizes)}; {worst!r} "
            f"shares the fewest. {naming_hint(genes, sections[worst].var_names)}"
        )
        if is_common.sum() < 2:
            raise ValueError(finding)
        warnings.warn(finding, stacklevel=3)
    for name, section in sections.items():
        if not np.array_equal(columns := rows[name][is_common], np.arange(section.n_vars)):
            sections[name] = section[:, columns].copy()
        sections[name].var_names = genes[is_common]
    return sections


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
        An earlier column of that name is kept as `sample_key + "_original"`.
    bin_size, table_key
        See `read`.
    """
    if not isinstance(paths, Mapping):
        paths = dict(
            zip(_section_names([Path(path).expanduser() for path in paths]), paths, strict=True)
        )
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
        section.obs = section.obs.rename(columns={sample_key: sample_key + keys.ORIGINAL_SUFFIX})
        section.raw = None
        section.obs[keys.BARCODE] = section.obs_names
        stored = section.uns.get(keys.SPATIAL, {})
        own = [entry for entry in stored.values() if isinstance(entry, dict)]
        libraries |= {name: own[0]} if len(own) == 1 else stored
        sections[name] = section
    with _repeated_names_allowed():
        study = ad.concat(
            _on_common_genes(sections), label=sample_key, index_unique="-", merge="same"
        )
    # `concat` drops a column that some sections lack, and this one must not be lost.
    if (outside := np.concatenate([off_tissue(each.obs) for each in sections.values()])).any():
        study.obs[keys.IN_TISSUE] = (~outside).astype(int)
    study.uns[keys.SPATIAL] = libraries
    return study
