"""All that a model needs from an AnnData or a MuData."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from anndata import AnnData
from scipy import sparse

from tissuevi import _constants as keys
from tissuevi._checks import check_key

from ._expression import DataType, Expression, as_csr, checksum, read_expression, value_problem
from ._modalities import Data, modalities_of, per_modality, spot_table
from ._positions import off_tissue, read_array_indices
from ._sections import Groups, read_groups, read_layout


@dataclass
class Tissue:
    """One or more sections.

    `modalities` has the leading one first. `batches` is `None` if no effect is to be removed,
    `graph` is the user's own, and `array_indices` are an array's rows and columns.
    """

    modalities: list[Expression]
    coordinates: np.ndarray
    sections: Groups
    batches: Groups | None = None
    graph: sparse.csr_array | None = None
    array_indices: np.ndarray | None = None

    @property
    def n_spots(self) -> int:
        """The number of spots in all sections."""
        return len(self.coordinates)

    def fingerprint(self) -> tuple:
        """Differs if anything that a model reads has changed."""
        batches = self.batches or self.sections
        arrays = [self.coordinates, self.sections.codes, batches.codes]
        if self.graph is not None:
            arrays += [self.graph.indices, self.graph.indptr]
        return checksum(*arrays), batches.names, *(each.fingerprint() for each in self.modalities)


def read_tissue(
    data: Data,
    *,
    layer: str | Mapping[str, str | None] | None,
    spatial_key: str,
    sample_key: str | None,
    batch_key: str | None = None,
    connectivity_key: str | None = None,
    data_type: DataType | Mapping[str, DataType] = "counts",
    modalities: Sequence[str] | None = None,
) -> Tissue:
    """The tissue, or an error that names what is wrong."""
    parts, table = modalities_of(data, modalities), spot_table(data)
    for name, part in parts.items():
        if part.n_obs < 2 or part.n_vars < 1:
            raise ValueError(f"{name} has {part.n_obs} spots and {part.n_vars} genes: too few.")
    if n_outside := off_tissue(table.obs).sum():
        raise ValueError(
            f"{n_outside} spots have adata.obs[{keys.IN_TISSUE!r}] == 0. Remove them with "
            f"adata = adata[adata.obs[{keys.IN_TISSUE!r}] == 1].copy()."
        )
    layers = per_modality(layer, None, modalities or ["adata"])
    data_types: list[DataType] = per_modality(data_type, "counts", modalities or ["adata"])
    return Tissue(
        list(map(read_expression, parts.values(), layers, data_types, parts)),
        *read_layout(table, spatial_key, sample_key, batch_key),
        batches=None if batch_key is None else read_groups(table.obs, "batch_key", batch_key),
        graph=None if connectivity_key is None else _read_graph(table, connectivity_key),
        array_indices=read_array_indices(table.obs),
    )


def _read_graph(adata: AnnData, connectivity_key: str) -> sparse.csr_array:
    check_key("connectivity_key", connectivity_key, adata.obsp, "adata.obsp")
    graph = as_csr(adata.obsp[connectivity_key])
    where = f"adata.obsp[{connectivity_key!r}]"
    if value_problem(graph.data, "intensities"):
        raise ValueError(f"{where} has negative, NaN or infinite weights. Pass a neighbour graph.")
    if graph.nnz == np.count_nonzero(graph.diagonal()):
        raise ValueError(
            f"{where} has no edges. Build it with a larger radius, or leave connectivity_key out."
        )
    return graph
