"""The base class of both models."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy, deepcopy
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

import rich.pretty  # noqa: F401  (scvi's view_anndata_setup uses it without importing it.)
import scvi
import torch
from anndata import AnnData
from scvi.data import AnnDataManager, AnnDataManagerValidationCheck
from scvi.model.base import BaseModelClass
from scvi.module.base import BaseModuleClass

from tissuevi._checks import check_count
from tissuevi._files import read_data, staged, write_data
from tissuevi._inputs import Data, Tissue, modalities_of, read_tissue, spot_table

from ._fields import ExpressionField, LocationField
from ._storage import Kinds, decode, encode, read_model, write_model
from ._training import seeded

MODEL_FILE = "model.pt"
DATA_FILES = {"setup_anndata": "adata.h5ad", "setup_mudata": "mdata.h5mu"}
_DATA_ID = "_scvi_uuid"

_Prepared = TypeVar("_Prepared")


def _for_other_data(setup_args: Mapping[str, Any], data: Data) -> dict[str, Any]:
    """One new section needs no name, and is its own batch."""
    columns = spot_table(data).obs.columns
    absent = [key for key in ("sample_key", "batch_key") if setup_args.get(key) not in columns]
    return {key: None if key in absent else value for key, value in setup_args.items()}


class TissueModel(BaseModelClass):
    """Registers a tissue, and saves and loads as plain data.

    Attributes whose names end in an underscore are saved. `_build_module` may read only those,
    because `load` restores them instead of running the constructor on the data again.
    """

    _saved_kinds: ClassVar[Kinds]
    _prepared: tuple[tuple | None, Any] = None, None

    def __init__(self, adata: Data, seed: int | None) -> None:
        super().__init__(adata)
        if seed is None:
            seed = scvi.settings.seed or 0
        check_count("seed", seed, minimum=0, maximum=2**32 - 1)
        self.seed_ = int(seed)

    @abstractmethod
    def _build_module(self) -> BaseModuleClass: ...

    @abstractmethod
    def _check_compatible(self, tissue: Tissue) -> None:
        """Raise if the fitted model cannot be applied to `tissue`."""

    @abstractmethod
    def _summary(self) -> str: ...

    def _initialize_module(self) -> None:
        preset = self.init_params_["non_kwargs"]["preset"]
        self._model_summary_string = f"{type(self).__name__}, {preset} preset: {self._summary()}"
        with seeded(self.seed_):
            self.module = self._build_module()

    @classmethod
    def _register(cls, data: Data, setup: dict[str, Any]) -> None:
        args = setup["setup_args"]
        tissue = cls._read(data, args)
        if data.is_view:
            raise ValueError("The data is a view of another object. Pass its .copy().")
        for expression in tissue.modalities:
            expression.check()
        names = args.get("modalities") or [None]
        registry_keys = [scvi.REGISTRY_KEYS.X_KEY, *(f"{name}_X" for name in names[1:])]
        layers = [expression.layer for expression in tissue.modalities]
        fields = [
            *map(ExpressionField, registry_keys, layers, names),
            LocationField.found_in(data, "coordinates", "obsm", args["spatial_key"]),
            LocationField.found_in(data, "sample", "obs", args["sample_key"]),
            LocationField.found_in(data, "batch", "obs", args.get("batch_key")),
            LocationField.found_in(data, "connectivities", "obsp", args.get("connectivity_key")),
        ]
        # Only the modalities in use have to be paired, which reading them has checked.
        checks = AnnDataManagerValidationCheck(check_fully_paired_mudata=False)
        manager = AnnDataManager(fields, setup, checks)
        manager.register_fields(data)
        cls.register_manager(manager)

    @classmethod
    def _read(cls, data: Data, setup_args: Mapping[str, Any]) -> Tissue:
        return read_tissue(data, **setup_args)

    def _data(self, adata: Data | None) -> Data:
        if adata is None and self.adata is None:
            raise ValueError("This model was loaded without data. Pass adata to load() or here.")
        return self.adata if adata is None else adata

    def _modalities(self, adata: Data | None = None) -> list[AnnData]:
        names = self.registry_["setup_args"].get("modalities")
        return list(modalities_of(self._data(adata), names).values())

    def _tissue(self, adata: Data | None = None) -> Tissue:
        """Read afresh each time: scvi would not notice data that was edited after the setup."""
        data, args = self._data(adata), self.registry_["setup_args"]
        if data is not self.adata:
            return self._read(data, _for_other_data(args, data))
        return self._read(data, self.adata_manager.registry["setup_args"])

    def _cached(self, tissue: Tissue, prepare: Callable[[Tissue], _Prepared]) -> _Prepared:
        """`prepare(tissue)`, computed again only if the tissue differs from the last one."""
        if (fingerprint := tissue.fingerprint()) != self._prepared[0]:
            self._prepared = None, None  # Frees the memory first.
            self._prepared = fingerprint, prepare(tissue)
        return self._prepared[1]

    @contextmanager
    def _retraining(self, *results: str) -> Iterator[None]:
        """Discard the attributes `results`. If the block fails, the model is as it was before."""
        names = (*results, "history_", "is_trained_")
        before = {name: copy(getattr(self, name)) for name in names}
        weights = deepcopy(self.module.state_dict())
        self.__dict__.update(dict.fromkeys(results))
        try:
            yield
        except BaseException:
            self.module.load_state_dict(weights)
            self.__dict__.update(before)
            raise
        finally:
            self.module.eval()

    def _require_trained(self) -> None:
        self._check_if_trained(warn=False, message="The model is not trained. Call train() first.")

    def _chosen_options(self) -> dict[str, Any]:
        """The constructor's arguments that override the preset."""
        given = self.init_params_["non_kwargs"]
        options = given.keys() - {"preset", "seed"}
        return {name: given[name] for name in sorted(options) if given[name] is not None}

    def save(
        self,
        dir_path: str | PathLike[str],
        prefix: str | None = None,
        overwrite: bool = False,
        save_anndata: bool = False,
        **anndata_write_kwargs: Any,
    ) -> None:
        """Save the model as plain data. If saving fails, an earlier model there stays whole.

        Parameters
        ----------
        dir_path
            The folder that gets `model.pt`.
        prefix
            Put before the file names.
        overwrite
            Replace a model that is already there.
        save_anndata
            Also write the data, as `adata.h5ad` or `mdata.h5mu`.
        **anndata_write_kwargs
            Passed to the data's `write`.
        """
        folder = Path(dir_path)
        names = MODEL_FILE, DATA_FILES[self.registry_["setup_method_name"]]
        model_file, data_file = (f"{prefix or ''}{name}" for name in names)
        for name in [model_file, data_file] if save_anndata else [model_file]:
            if (folder / name).exists() and not overwrite:
                raise ValueError(f"{folder / name} exists. Pass overwrite=True or another folder.")
        fitted = {name: value for name, value in vars(self).items() if name.endswith("_")}
        attributes = encode(fitted, self._saved_kinds)
        var_names = list(self.get_state_registry(scvi.REGISTRY_KEYS.X_KEY)["column_names"])
        with staged(folder) as scratch:
            write_model(scratch / model_file, self.module.state_dict(), var_names, attributes)
            if save_anndata:
                write_data(self._data(None), scratch / data_file, **anndata_write_kwargs)

    @classmethod
    def load(
        cls,
        dir_path: str | PathLike[str],
        adata: Data | Literal[False] | None = None,
        accelerator: str = "auto",
        device: int | str = "auto",
        prefix: str | None = None,
    ) -> Self:
        """Load a saved model. A file that holds anything but plain data is refused.

        Parameters
        ----------
        dir_path
            The folder given to `save`.
        adata
            The data to attach; it needs no setup. `None` takes the data saved with the model, if
            any, and `False` takes none. Without data, pass `adata` to each method.
        accelerator, device
            Where to put the model, as in scvi-tools.
        prefix
            The prefix given to `save`.
        """
        model_path = Path(dir_path) / f"{prefix or ''}{MODEL_FILE}"
        content = read_model(model_path)
        if (saved_class := content["attr_dict"]["registry_"]["model_name"]) != cls.__name__:
            raise ValueError(f"{model_path} holds a {saved_class}. Use {saved_class}.load.")
        attributes = decode(content["attr_dict"], cls._saved_kinds)
        registry = attributes.pop("registry_")
        method = registry["setup_method_name"]
        data_path = Path(dir_path) / f"{prefix or ''}{DATA_FILES[method]}"

        if adata is None and data_path.exists():
            saved = read_data(data_path)
            # The file may be left over from a model that this one overwrote.
            adata = saved if saved.uns.get(_DATA_ID) == registry[_DATA_ID] else None
        data = None if adata is False else adata
        if data is not None:
            setup = {key: registry[key] for key in ("model_name", "setup_method_name")}
            cls._register(
                data, {**setup, "setup_args": _for_other_data(registry["setup_args"], data)}
            )
        model = cls.__new__(cls)
        BaseModelClass.__init__(model, data, registry)
        for name, value in attributes.items():
            setattr(model, name, value)
        # The keys stay those of the training, also if this data lacks some of them.
        model.registry_ = {**model.registry_, "setup_args": registry["setup_args"]}
        if data is not None:
            model._check_compatible(model._tissue())
        model._initialize_module()
        model.module.load_state_dict(content["model_state_dict"])
        model.module.eval()
        if accelerator == "gpu" or (accelerator == "auto" and torch.cuda.is_available()):
            accelerator = "cuda"
        if accelerator not in ("auto", "cpu"):
            model.to_device(torch.device(accelerator, 0 if device == "auto" else int(device)))
        return model
