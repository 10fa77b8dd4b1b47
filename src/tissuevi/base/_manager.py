"""The one way from an AnnData or MuData to a `Tissue`: through the registry's fields."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Self

from mudata import MuData
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager, AnnDataManagerValidationCheck

from tissuevi.data import (
    Data,
    Tissue,
    check_not_stacked,
    keys,
    modalities_of,
    off_tissue,
    per_modality,
    read_array_indices,
    spot_table,
)

from ._fields import CellTypeField, CoordinatesField, ExpressionField, GraphField, GroupField

SETUP_KEYS = "model_name", "setup_method_name", "setup_args"

_already_read: ContextVar[dict | None] = ContextVar("already_read", default=None)


@contextmanager
def reading_once() -> Iterator[None]:
    """Within this, no tissue is read twice. Outside, every call notices data edited in place."""
    known = _already_read.get()
    token = _already_read.set({} if known is None else known)
    try:
        yield
    finally:
        _already_read.reset(token)


class TissueFields(NamedTuple):
    """All fields of one setup."""

    modalities: list[ExpressionField]
    coordinates: CoordinatesField
    samples: GroupField
    batches: GroupField
    graph: GraphField

    @classmethod
    def of(cls, args: Mapping[str, Any], data: Data, *, is_transfer: bool) -> Self:
        """On a transfer, one new section needs no name, and is its own batch."""
        names = args.get("modalities")
        modalities_of(data, names)
        layers = per_modality(args["layer"], None, names or ["adata"])
        data_types: list = per_modality(
            args.get("data_type", "counts"), "counts", names or ["adata"]
        )
        mod_keys: list = names if isinstance(data, MuData) and names else [None]
        registry_keys = [REGISTRY_KEYS.X_KEY, *(f"{name}_X" for name in mod_keys[1:])]
        slots = ["X" if layer is None else "layers" for layer in layers]
        groups = {name: args.get(f"{name}_key") for name in ("sample", "batch")}
        if is_transfer:
            columns = spot_table(data).obs.columns
            groups = {name: key if key in columns else None for name, key in groups.items()}
        excluded = per_modality(args.get("exclude_genes"), None, names or ["adata"])
        expression = partial(
            ExpressionField, takes_all="exclude_genes" not in args, is_transfer=is_transfer
        )
        modalities = list(
            map(
                expression,
                registry_keys,
                slots,
                layers,
                mod_keys,
                data_types,
                excluded,
                strict=True,
            )
        )
        if (cell_type_key := args.get("cell_type_key")) is not None:
            modalities = [CellTypeField(REGISTRY_KEYS.X_KEY, "obs", cell_type_key)]
        return cls(
            modalities,
            CoordinatesField.found_in(data, "coordinates", "obsm", args["spatial_key"]),
            GroupField.found_in(data, "sample", "obs", groups["sample"]),
            GroupField.found_in(data, "batch", "obs", groups["batch"]),
            GraphField.found_in(data, "connectivities", "obsp", args.get("connectivity_key")),
        )

    def read(self, data: Data) -> Tissue:
        """The tissue, or an error that names what is wrong."""
        if (known := _already_read.get()) is None:
            return self._read(data)
        if (key := (id(data), repr(self))) not in known:
            known[key] = data, self._read(data)
        return known[key][1]

    def _read(self, data: Data) -> Tissue:
        modalities, table = [each.read(data) for each in self.modalities], spot_table(data)
        if n_outside := off_tissue(table.obs).sum():
            raise ValueError(
                f"{n_outside} spots have adata.obs[{keys.IN_TISSUE!r}] == 0. Remove them with "
                f"adata = adata[adata.obs[{keys.IN_TISSUE!r}] == 1].copy()."
            )
        coordinates, is_named = self.coordinates.read(table), not self.samples.is_empty
        sections = (self.samples if is_named else self.batches).read(table)
        check_not_stacked(table, coordinates, sections, is_named=is_named)
        batches = None if self.batches.is_empty else self.batches.read(table)
        graph, indices = self.graph.read(table), read_array_indices(table.obs)
        return Tissue(modalities, coordinates, sections, batches, graph, indices)


class TissueManager(AnnDataManager):
    """Makes its fields from the setup's arguments, and reads them together.

    It does not keep its data alive, since scvi-tools stores every manager for good.
    """

    def __init__(self, setup_method_args: dict[str, Any], **_: Any) -> None:
        # Only the modalities in use have to be paired, which reading them checks.
        checks = AnnDataManagerValidationCheck(check_fully_paired_mudata=False)
        super().__init__(None, setup_method_args, checks)

    @property
    def adata(self) -> Data | None:
        return self._reference and self._reference()

    @adata.setter
    def adata(self, data: Data | None) -> None:
        self._reference = None if data is None else weakref.ref(data)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reference": self.adata}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.adata = state["_reference"]

    def _get_setup_method_args(self) -> dict[str, Any]:
        return {key: self.registry[key] for key in SETUP_KEYS}

    def register_fields(
        self, adata: Data, source_registry: dict | None = None, **kwargs: Any
    ) -> None:
        """Refuse bad data now, not when it is first needed."""
        args, is_transfer = self.registry["setup_args"], source_registry is not None
        self.tissue_fields = TissueFields.of(args, adata, is_transfer=is_transfer)
        tissue = self.tissue_fields.read(adata)
        if adata.is_view:
            raise ValueError("The data is a view of another object. Pass its .copy().")
        for expression in tissue.modalities:
            expression.check()
        self.fields = [*self.tissue_fields.modalities, *self.tissue_fields[1:]]
        super().register_fields(adata, source_registry, **kwargs)
