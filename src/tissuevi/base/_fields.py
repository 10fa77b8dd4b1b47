"""The entries of the scvi-tools registry."""

from typing import Any

from anndata import AnnData
from scvi import REGISTRY_KEYS
from scvi.data.fields import BaseAnnDataField


class LocationField(BaseAnnDataField):
    """Records where in an AnnData an input lies.

    scvi's own fields rewrite the user's matrix, tie a model to one gene order and cannot point
    into `obsp`. These leave all checks to `read_tissue`, which sees the inputs together.
    """

    def __init__(self, registry_key: str, attr_name: str, attr_key: str | None) -> None:
        super().__init__()
        self._location = registry_key, attr_name, attr_key

    @property
    def registry_key(self) -> str:
        return self._location[0]

    @property
    def attr_name(self) -> str:
        return self._location[1]

    @property
    def attr_key(self) -> str | None:
        return self._location[2]

    @property
    def is_empty(self) -> bool:
        return self.attr_key is None and self.attr_name != "X"

    def validate_field(self, adata: AnnData) -> None:
        self.get_field_data(adata)

    def register_field(self, adata: AnnData) -> dict[str, Any]:
        return super().register_field(adata)

    def transfer_field(self, state_registry: dict, adata_target: AnnData, **kwargs: Any) -> dict:
        return self.register_field(adata_target)

    def get_summary_stats(self, state_registry: dict) -> dict[str, int]:
        return {}

    def view_state_registry(self, state_registry: dict) -> None:
        return None


class ExpressionField(LocationField):
    """`X` or a layer, with its shape and gene names under scvi's keys."""

    def __init__(self, layer: str | None) -> None:
        super().__init__(REGISTRY_KEYS.X_KEY, "X" if layer is None else "layers", layer)

    def register_field(self, adata: AnnData) -> dict[str, Any]:
        super().register_field(adata)
        names = adata.var_names.astype(str).tolist()
        return {"n_obs": adata.n_obs, "n_vars": adata.n_vars, "column_names": names}

    def get_summary_stats(self, state_registry: dict) -> dict[str, int]:
        return {"n_cells": state_registry["n_obs"], "n_vars": state_registry["n_vars"]}
