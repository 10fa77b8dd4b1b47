"""All that a model needs from an AnnData or a MuData."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from anndata import AnnData
from scipy import sparse

from ._checks import check_key
from ._expression import Expression, as_csr, checksum, value_problem
from ._sections import Groups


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

    @cached_property
    def fingerprint(self) -> tuple:
        """Differs if anything that a model reads has changed."""
        batches = self.batches or self.sections
        arrays = [self.coordinates, self.sections.codes, batches.codes]
        if self.graph is not None:
            arrays += [self.graph.indices, self.graph.indptr]
        return checksum(*arrays), batches.names, *(each.fingerprint() for each in self.modalities)


def read_graph(adata: AnnData, connectivity_key: str) -> sparse.csr_array:
    """The user's own graph."""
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
