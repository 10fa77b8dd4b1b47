"""Read and check a user's AnnData. Nothing here changes it."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from tissuevi import _constants as keys
from tissuevi._checks import check_choice, check_key, preview

DataType = Literal["counts", "intensities", "normalized"]

_COORDINATE_COLUMN = r"(?i)(?:^|[_.])[xy](?:$|[_.])|centroid|center|row|col$|pxl|coord"


@dataclass
class Tissue:
    """The checked content of an AnnData: one or more sections.

    `values` is spots × genes, `samples` numbers each spot's section, `graph` is the user's own
    spot graph if one was registered, and `array_indices` are an array's rows and columns.
    """

    values: sparse.csr_array
    coordinates: np.ndarray
    samples: np.ndarray
    graph: sparse.csr_array | None
    array_indices: np.ndarray | None
    var: pd.DataFrame


def read_tissue(
    adata: AnnData,
    *,
    layer: str | None,
    spatial_key: str,
    sample_key: str | None,
    connectivity_key: str | None = None,
    data_type: DataType = "counts",
) -> Tissue:
    """Everything that a model needs from `adata`, or an error that names what is wrong."""
    if adata.n_obs < 2 or adata.n_vars < 1:
        raise ValueError(f"The data has {adata.n_obs} spots and {adata.n_vars} genes: too few.")
    _check_on_tissue(adata)
    return Tissue(
        values=read_values(adata, layer, data_type),
        coordinates=read_coordinates(adata, spatial_key),
        samples=read_samples(adata, sample_key),
        graph=None if connectivity_key is None else _read_graph(adata, connectivity_key),
        array_indices=_read_array_indices(adata),
        var=adata.var,
    )


def _as_csr(matrix: Any) -> sparse.csr_array:
    if not sparse.issparse(matrix):
        matrix = np.asarray(matrix, dtype=np.float32)
    csr = sparse.csr_array(matrix, dtype=np.float32, copy=True)
    csr.sum_duplicates()
    csr.eliminate_zeros()
    return csr


def _problem(values: np.ndarray, data_type: DataType) -> str | None:
    if not np.isfinite(values).all():
        return "NaN or infinite values"
    if data_type != "normalized" and (values < 0).any():
        return "negative values, as scaled data does"
    if data_type == "counts" and (values != np.rint(values)).any():
        return "non-integer values, as normalised data does"
    return None


def _counts_elsewhere(adata: AnnData) -> str:
    for name, matrix in adata.layers.items():
        if name is not None and _problem(_as_csr(matrix).data, "counts") is None:
            return f"adata.layers[{name!r}] looks like counts: pass layer={name!r}"
    return "Name a layer of raw counts with layer="


def read_values(adata: AnnData, layer: str | None, data_type: DataType) -> sparse.csr_array:
    """A float32 copy of `X` or a layer, which must hold what `data_type` says."""
    check_choice("data_type", data_type, get_args(DataType))
    if adata.isbacked:
        raise ValueError("The data is backed by a file. Load it with adata.to_memory().")
    if layer is not None:
        check_key("layer", layer, adata.layers, "adata.layers")
    where = "adata.X" if layer is None else f"adata.layers[{layer!r}]"
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None:
        raise ValueError(f"adata.X is empty. {_counts_elsewhere(adata)}.")

    values = _as_csr(matrix)
    if values.nnz == 0:
        raise ValueError(f"{where} holds only zeros. Pass the measured values.")
    if problem := _problem(values.data, "normalized"):
        raise ValueError(f"{where} holds {problem}. Remove those spots or genes, or fill them in.")
    if problem := _problem(values.data, data_type):
        raise ValueError(
            f"{where} should hold {data_type} but has {problem}. {_counts_elsewhere(adata)}. "
            "GAAEST also takes data_type='normalized' or 'intensities'."
        )
    return values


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
    if (unplaced := ~np.isfinite(coordinates).all(axis=1)).any():
        raise ValueError(
            f"{where} is NaN or infinite for {preview(adata.obs_names[unplaced], 3)}. "
            "Remove those spots or give them positions."
        )
    if (coordinates == coordinates[0]).all():
        raise ValueError(f"{where} puts every spot at the same position. Pass real coordinates.")
    return coordinates


def read_samples(adata: AnnData, sample_key: str | None) -> np.ndarray:
    """The number of each spot's section, from 0 without gaps."""
    if sample_key is None:
        _check_one_section(adata)
        return np.zeros(adata.n_obs, dtype=np.intp)
    check_key("sample_key", sample_key, adata.obs, "adata.obs")
    samples = pd.factorize(adata.obs[sample_key])[0]
    if (samples < 0).any():
        raise ValueError(
            f"adata.obs[{sample_key!r}] has no section for "
            f"{preview(adata.obs_names[samples < 0], 3)}. Label or remove those spots."
        )
    return samples


def _read_array_indices(adata: AnnData) -> np.ndarray | None:
    if not set(keys.ARRAY_POSITION) <= set(adata.obs):
        return None
    columns = adata.obs[keys.ARRAY_POSITION].astype(object)
    indices = columns.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    return indices.astype(np.int64) if (indices == np.rint(indices)).all() else None


def _check_one_section(adata: AnnData) -> None:
    obs = adata.obs
    identities = {"barcodes": pd.factorize(obs.index)[0]}
    if set(keys.ARRAY_POSITION) <= set(obs):
        identities["array positions"] = obs.groupby(keys.ARRAY_POSITION, observed=True).ngroup()
    for what, identity in identities.items():
        if not pd.Series(identity).dropna().duplicated().any():
            continue
        separating = [
            column
            for column in obs.select_dtypes(exclude="floating")
            if obs[column].nunique() <= len(obs) // 10
            and pd.MultiIndex.from_arrays([identity, obs[column]]).is_unique
        ]
        fix = f"sample_key={separating[0]!r}" if separating else "sample_key="
        raise ValueError(
            f"The {what} repeat, so the data seems to hold several sections on top of each "
            f"other. Name the obs column that tells them apart with {fix}."
        )


def off_tissue(adata: AnnData) -> np.ndarray:
    """Which spots Space Ranger marked as lying beside the tissue."""
    if keys.IN_TISSUE not in adata.obs:
        return np.zeros(adata.n_obs, dtype=bool)
    return adata.obs[keys.IN_TISSUE].astype(str).isin(["0", "0.0", "False"]).to_numpy()


def _check_on_tissue(adata: AnnData) -> None:
    if n_outside := off_tissue(adata).sum():
        raise ValueError(
            f"{n_outside} spots have adata.obs[{keys.IN_TISSUE!r}] == 0. Remove them with "
            f"adata = adata[adata.obs[{keys.IN_TISSUE!r}] == 1].copy()."
        )


def _read_graph(adata: AnnData, connectivity_key: str) -> sparse.csr_array:
    check_key("connectivity_key", connectivity_key, adata.obsp, "adata.obsp")
    graph = _as_csr(adata.obsp[connectivity_key])
    where = f"adata.obsp[{connectivity_key!r}]"
    if _problem(graph.data, "intensities"):
        raise ValueError(f"{where} has negative, NaN or infinite weights. Pass a neighbour graph.")
    if graph.nnz == np.count_nonzero(graph.diagonal()):
        raise ValueError(
            f"{where} has no edges. Build it with a larger radius, or leave connectivity_key out."
        )
    return graph


def gene_identifiers(var: pd.DataFrame) -> pd.Index:
    """A unique name for each gene: its own, followed by its ID where the name repeats."""
    names = var.index.astype(str)
    repeated = names.duplicated(keep=False)
    for column in keys.GENE_IDS:
        if repeated.any() and column in var:
            names = names.where(~repeated, names + "|" + var[column].astype(str).to_numpy())
            break
    if names.has_duplicates:
        raise ValueError(
            f"The gene names {preview(names[names.duplicated()].unique(), 3)} repeat, and no "
            f"var[{keys.GENE_IDS[0]!r}] tells them apart. Call adata.var_names_make_unique()."
        )
    return names
