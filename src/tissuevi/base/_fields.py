"""The fields of the scvi-tools registry. Each reads and checks one input.

scvi's own fields rewrite the user's matrix, tie a model to one order of the genes and cannot point
into `obsp`.
"""

import warnings
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from rich.table import Table
from rich.text import Text
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.data.fields import BaseAnnDataField

from tissuevi.data import (
    Data,
    DataType,
    ExcludedGenes,
    Expression,
    Groups,
    is_antibody,
    is_excluded,
    is_no_gene,
    one_modality,
    preview,
    read_cell_types,
    read_coordinates,
    read_expression,
    read_graph,
    read_groups,
    spot_table,
)


@dataclass
class TissueField(BaseAnnDataField):
    """An input that lies at `attr_name[attr_key]`, in the modality `mod_key` if there is one."""

    registry_key: str = ""
    attr_name: str = ""
    attr_key: str | None = None
    mod_key: str | None = None

    @classmethod
    def found_in(cls, data: Data, registry_key: str, attr_name: str, attr_key: str | None) -> Self:
        """In a MuData itself or else in the first modality that has the key."""
        holders = {None: data, **getattr(data, "mod", {})}
        found = (name for name, part in holders.items() if attr_key in getattr(part, attr_name))
        return cls(registry_key, attr_name, attr_key, next(found, None))

    @property
    def is_empty(self) -> bool:
        return self.attr_key is None and self.attr_name != "X"

    @abstractmethod
    def read(self, data: Data) -> Any:
        """The input, or an error that names what is wrong with it."""

    def validate_field(self, adata: Data) -> None:
        self.read(adata)

    def register_field(self, adata: Data) -> dict[str, Any]:
        return super().register_field(adata)

    def transfer_field(self, state_registry: dict, adata_target: Data, **kwargs: Any) -> dict:
        return self.register_field(adata_target)

    def get_summary_stats(self, state_registry: dict) -> dict[str, int]:
        return {}

    def view_state_registry(self, state_registry: dict) -> Table | None:
        return None


@dataclass
class ExpressionField(TissueField):
    """`X` or a layer. Other data may have its genes in any order."""

    data_type: DataType = "counts"
    excluded: ExcludedGenes = None
    takes_all: bool = False  # as a model of format 1 did, also columns that are no genes
    is_transfer: bool = False

    def read(self, data: Data) -> Expression:
        name, part = one_modality(data, self.mod_key)
        if part.n_obs < 2 or part.n_vars < 1:
            raise ValueError(f"{name} has {part.n_obs} spots and {part.n_vars} genes: too few.")
        left_out = np.zeros(part.n_vars, dtype=bool)
        if not self.takes_all:
            left_out = is_excluded(part.var, self.excluded, must_exist=not self.is_transfer)
        return read_expression(part, self.attr_key, self.data_type, name, left_out)

    def register_field(self, adata: Data) -> dict[str, Any]:
        var = one_modality(adata, self.mod_key)[1].var
        if not self.is_transfer and (is_other := is_no_gene(var)).any():
            hint = " io.split_modalities makes the antibodies a second modality."
            hint = hint if is_antibody(var[is_other]).any() else ""
            warnings.warn(
                f"{is_other.sum()} columns are antibodies or controls, and are left out: "
                f"{preview(var.index[is_other], 3)}.{hint}",
                stacklevel=2,
            )
        names = var.index.astype(str).tolist()
        return {"n_obs": adata.n_obs, "n_vars": len(names), "column_names": names}

    def get_summary_stats(self, state_registry: dict) -> dict[str, int]:
        if self.registry_key != REGISTRY_KEYS.X_KEY:
            return {f"n_{self.mod_key}_vars": state_registry["n_vars"]}
        return {"n_cells": state_registry["n_obs"], "n_vars": state_registry["n_vars"]}


class CellTypeField(ExpressionField):
    """A column of `obs` in the place of expression."""

    def read(self, data: Data) -> Expression:
        return read_cell_types(data, str(self.attr_key))

    def register_field(self, adata: Data) -> dict[str, Any]:
        names = self.read(adata).var.index[:-1].tolist()
        return {"n_obs": adata.n_obs, "n_vars": len(names), "column_names": names}


class CoordinatesField(TissueField):
    """Two or three columns in `obsm`."""

    def read(self, data: Data) -> np.ndarray:
        return read_coordinates(spot_table(data), str(self.attr_key))


class GroupField(TissueField):
    """The sections or the batches. Other data may have others."""

    def read(self, data: Data) -> Groups:
        return read_groups(spot_table(data).obs, f"{self.registry_key}_key", self.attr_key)

    def register_field(self, adata: Data) -> dict[str, Any]:
        return {"categorical_mapping": self.read(adata).names}

    def get_summary_stats(self, state_registry: dict) -> dict[str, int]:
        return {f"n_{self.registry_key}": len(state_registry.get("categorical_mapping", [""]))}

    def view_state_registry(self, state_registry: dict) -> Table | None:
        table = Table(title=f"{self.registry_key} names", show_header=False)
        for name in state_registry.get("categorical_mapping", []):
            table.add_row(Text(name))
        return None if self.is_empty else table


class GraphField(TissueField):
    """The user's own graph in `obsp`."""

    def read(self, data: Data) -> sparse.csr_array | None:
        return None if self.attr_key is None else read_graph(spot_table(data), self.attr_key)
