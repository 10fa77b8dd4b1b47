"""The base class of both models."""

from abc import abstractmethod
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import rich.pretty  # noqa: F401  (scvi's view_anndata_setup uses it without importing it.)
import scvi
import torch
from anndata import AnnData, read_h5ad
from scvi.data import AnnDataManager
from scvi.model.base import BaseModelClass
from scvi.module.base import BaseModuleClass

from tissuevi._checks import check_count
from tissuevi._files import staged, write_h5ad
from tissuevi._inputs import Tissue, read_tissue

from ._fields import ExpressionField, LocationField
from ._storage import decode, read_model, write_model
from ._training import seeded

MODEL_FILE = "model.pt"
DATA_FILE = "adata.h5ad"
_DATA_ID = "_scvi_uuid"


class TissueModel(BaseModelClass):
    """Registers a tissue, and saves and loads as plain data.

    Attributes whose names end in an underscore are saved. `_build_module` may read only those,
    because `load` restores them instead of running the constructor on the data again.
    """

    _saved_classes: ClassVar[tuple[type, ...]]

    def __init__(self, adata: AnnData, seed: int | None) -> None:
        super().__init__(adata)
        if seed is None:
            seed = scvi.settings.seed or 0
        check_count("seed", seed, minimum=0, maximum=2**32 - 1)
        self.seed_ = int(seed)

    @abstractmethod
    def _build_module(self) -> BaseModuleClass: ...

    @abstractmethod
    def _check_compatible(self, adata: AnnData) -> None:
        """Raise if the fitted model cannot be applied to `adata`."""

    @abstractmethod
    def _summary(self) -> str: ...

    def _initialize_module(self) -> None:
        preset = self.init_params_["non_kwargs"]["preset"]
        self._model_summary_string = f"{type(self).__name__}, {preset} preset: {self._summary()}"
        with seeded(self.seed_):
            self.module = self._build_module()

    @classmethod
    def _register(cls, adata: AnnData, setup: dict[str, Any]) -> None:
        if adata.is_view:
            raise ValueError("adata is a view of another AnnData. Pass adata.copy().")
        args = setup["setup_args"]
        cls._read(adata, args)
        fields = [
            ExpressionField(args["layer"]),
            LocationField("coordinates", "obsm", args["spatial_key"]),
            LocationField("sample", "obs", args["sample_key"]),
            LocationField("connectivities", "obsp", args.get("connectivity_key")),
        ]
        manager = AnnDataManager(fields=fields, setup_method_args=setup)
        manager.register_fields(adata)
        cls.register_manager(manager)

    @classmethod
    def _read(cls, adata: AnnData, setup_args: Mapping[str, Any]) -> Tissue:
        return read_tissue(adata, **setup_args)

    def _data(self, adata: AnnData | None) -> AnnData:
        if adata is None and self.adata is None:
            raise ValueError("This model was loaded without data. Pass adata to load() or here.")
        return self.adata if adata is None else adata

    def _tissue(self, adata: AnnData | None = None) -> Tissue:
        """Read afresh each time: scvi would not notice data that was edited after the setup."""
        data, args = self._data(adata), self.registry_["setup_args"]
        if data is not self.adata and args["sample_key"] not in data.obs:
            args = {**args, "sample_key": None}  # One new section needs no name.
        return self._read(data, args)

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
            Also write the data, as `adata.h5ad`.
        **anndata_write_kwargs
            Passed to `AnnData.write_h5ad`.
        """
        folder = Path(dir_path)
        model_file, data_file = (f"{prefix or ''}{name}" for name in (MODEL_FILE, DATA_FILE))
        for name in [model_file, data_file] if save_anndata else [model_file]:
            if (folder / name).exists() and not overwrite:
                raise ValueError(f"{folder / name} exists. Pass overwrite=True or another folder.")
        attributes = {name: value for name, value in vars(self).items() if name.endswith("_")}
        var_names = list(self.get_state_registry(scvi.REGISTRY_KEYS.X_KEY)["column_names"])
        with staged(folder) as scratch:
            write_model(scratch / model_file, self.module.state_dict(), var_names, attributes)
            if save_anndata:
                write_h5ad(self._data(None), scratch / data_file, **anndata_write_kwargs)

    @classmethod
    def load(
        cls,
        dir_path: str | PathLike[str],
        adata: AnnData | Literal[False] | None = None,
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
        model_path, data_path = (
            Path(dir_path) / f"{prefix or ''}{name}" for name in (MODEL_FILE, DATA_FILE)
        )
        content = read_model(model_path)
        if (saved_class := content["attr_dict"]["registry_"]["model_name"]) != cls.__name__:
            raise ValueError(f"{model_path} holds a {saved_class}. Use {saved_class}.load.")
        attributes = decode(content["attr_dict"], cls._saved_classes)
        registry = attributes.pop("registry_")

        if adata is None and data_path.exists():
            saved = read_h5ad(data_path)
            # The file may be left over from a model that this one overwrote.
            adata = saved if saved.uns.get(_DATA_ID) == registry[_DATA_ID] else None
        data = None if adata is False else adata
        if data is not None:
            cls.setup_anndata(data, **registry["setup_args"])
        model = cls.__new__(cls)
        BaseModelClass.__init__(model, data, registry)
        for name, value in attributes.items():
            setattr(model, name, value)
        if data is not None:
            model._check_compatible(data)
        model._initialize_module()
        model.module.load_state_dict(content["model_state_dict"])
        model.module.eval()
        if accelerator == "gpu" or (accelerator == "auto" and torch.cuda.is_available()):
            accelerator = "cuda"
        if accelerator not in ("auto", "cpu"):
            model.to_device(torch.device(accelerator, 0 if device == "auto" else int(device)))
        return model
