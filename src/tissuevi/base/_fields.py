"""The entries of the scvi-tools registry."""

from typing import Any, Self

from anndata import AnnData
from scvi import REGISTRY_KEYS
from scvi.data.fields import BaseAnnDataField

from tissuevi._inputs import Data


class LocationField(BaseAnnDataField):
    """Records where in an AnnData an input lies.

    scvi's own fields rewrite the user's matrix, tie a model to one gene order and cannot point
    into `obsp`. These leave all checks to `read_tissue`, which sees the inputs together.
    """

    def __init__(
        self, registry_key: str, attr_name: str, attr_key: str | None, mod_key: str | None = None
    ) -> None:
        super().__init__()
        self._location = registry_key, attr_name, attr_key, mod_key

    @classmethod
    def found_in(cls, data: Data, registry_key: str, attr_name: str, attr_key: str | None) -> Self:
        """In a MuData itself or else in the first modality that has the key."""
        holders = {None: data, **getattr(data, "mod", {})}
        found = (name for name, part in holders.items() if attr_key in getattr(part, attr_name))
        return cls(registry_key, attr_name, attr_key, next(found, None))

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
    def mod_key(self) -> str | None:
        return self._location[3]

    @property
    def is_empty(self) -> bool:
        return self.attr_key is None and self.attr_name != "X"

    def validate_field(self, adata: AnnData) -> None:
        pass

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

    def __init__(self, registry_key: str, layer: str | None, mod_key: str | None) -> None:
        super().__init__(registry_key, "X" if layer is None else "layers", layer, mod_key)

    def register_field(self, adata: AnnData) -> dict[str, Any]:
        adata = adata if self.mod_key is None else adata.mod[self.mod_key]
        names = adata.var_names.astype(str).tolist()
        return {"n_obs": adata.n_obs, "n_vars": adata.n_vars, "column_names": names}

    def get_summary_stats(self, state_registry: dict) -> dict[str, int]:
        if self.registry_key != REGISTRY_KEYS.X_KEY:
            return {f"n_{self.mod_key}_vars": state_registry["n_vars"]}
        return {"n_cells": state_registry["n_obs"], "n_vars": state_registry["n_vars"]}
