"""The base class of both models."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import rich.pretty  # noqa: F401  (scvi's view_anndata_setup uses it without importing it.)
import scvi
import torch
from anndata import AnnData
from scvi.model.base import BaseModelClass
from scvi.module.base import BaseModuleClass

from tissuevi.data import (
    Data,
    Tissue,
    check_count,
    keys,
    modalities_of,
    preview,
    read_data,
    staged,
    write_data,
)

from ._machine import usable_accelerator
from ._manager import SETUP_KEYS, TissueFields, TissueManager, reading_once
from ._storage import Stage, decode_stages, read_model, write_model
from ._training_plan import seeded

MODEL_FILE = "model.pt"
DATA_FILES = {"setup_anndata": "adata.h5ad", "setup_mudata": "mdata.h5mu"}
_DATA_ID = "_scvi_uuid"

Indices = Sequence[int] | np.ndarray | None


def with_choices[Settings: Any](settings: Settings, choices: Mapping[str, Any]) -> Settings:
    """A stage's settings, with those of the user's `choices` that are its own."""
    return replace(settings, **{name: choices[name] for name in choices.keys() & vars(settings)})


def flat_view(*settings: Any) -> SimpleNamespace:
    """The values of several stages side by side; later ones go before."""
    return SimpleNamespace(**{name: value for s in settings for name, value in vars(s).items()})


def _does_not_apply(reason: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"This method of scvi-tools does not apply. {reason}")

    return staticmethod(refuse)


class TissueModel(BaseModelClass):
    """Joins a preprocessor, a module and an analysis, and saves and loads them as plain data.

    Attributes whose names end in an underscore are saved. `_build_module` may read only those,
    because `load` restores them instead of running the constructor on the data again.
    """

    _stages: ClassVar[Mapping[str, Stage]]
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

    @abstractmethod
    def _methods(self) -> str: ...

    def _credit(self) -> str:
        return (
            f"the {self.init_params_['non_kwargs']['preset']} preset of tissuevi, a plugin for "
            "scvi-tools (Gayoso et al. 2022, Nature Biotechnology 40:163)"
        )

    def describe_run(self) -> dict[str, Any]:
        """`methods`, a paragraph for a paper, and the `settings` that were given or measured."""
        given = self.registry_["setup_args"] | self.init_params_["non_kwargs"]
        given |= {"model": type(self).__name__, "seed": self.seed_}
        named = {"model": None} | given
        settings = [
            f"{name} = {preview(value) if isinstance(value, list) else value}"
            for name, value in named.items()
            if value not in (None, [])
        ]
        return {"methods": self._methods(), "settings": [*settings, self._summary()]}

    def _initialize_module(self) -> None:
        preset = self.init_params_["non_kwargs"]["preset"]
        self._model_summary_string = f"{type(self).__name__}, {preset} preset: {self._summary()}"
        with seeded(self.seed_):
            self.module = self._build_module()

    @classmethod
    def _register(cls, data: Data, setup: dict[str, Any], source: dict | None = None) -> None:
        if not isinstance(excluded := setup["setup_args"].get("exclude_genes"), str | None):
            setup["setup_args"]["exclude_genes"] = list(map(str, excluded))
        manager = TissueManager(setup)
        manager.register_fields(data, source)
        cls.register_manager(manager)
        # Plots and tools then know the sections of labels that the user has stored.
        args = setup["setup_args"]
        own = ["spatial_key", *(["layer", "data_type"] if isinstance(data, AnnData) else [])]
        layout = {name: args.get(name) for name in own}
        layout["sample_key"] = args["sample_key"] or args.get("batch_key")
        data.uns[keys.SETUP] = {name: key for name, key in layout.items() if isinstance(key, str)}

    def _data(self, adata: Data | None) -> Data:
        if adata is None and self.adata is None:
            raise ValueError("This model was loaded without data. Pass adata to load() or here.")
        return self.adata if adata is None else adata

    def _modalities(self, adata: Data | None = None) -> list[AnnData]:
        names = self.registry_["setup_args"].get("modalities")
        return list(modalities_of(self._data(adata), names).values())

    def _tissue(self, adata: Data | None = None) -> Tissue:
        """Other data is read through the same fields, but nothing is written to it."""
        if (data := self._data(adata)) is self.adata:
            return self.adata_manager.tissue_fields.read(data)
        return TissueFields.of(self.registry_["setup_args"], data, is_transfer=True).read(data)

    def _validate_anndata(self, adata: Data | None = None, copy_if_view: bool = True) -> Data:
        data = self._data(adata)
        self._check_compatible(self._tissue(data))
        if self.adata_manager is not None:
            return super()._validate_anndata(data, copy_if_view)
        self._register_manager_for_instance(self.transfer_fields(data))
        return data

    def transfer_fields(self, adata: Data, **kwargs: Any) -> TissueManager:
        """A manager for other data, which must fit the model."""
        self._check_compatible(self._tissue(adata))
        manager = TissueManager({key: self.registry_[key] for key in SETUP_KEYS})
        manager.register_fields(adata, self.registry_, **kwargs)
        return manager

    def view_registry(self, hide_state_registries: bool = False) -> None:
        """Print the setup, as `view_anndata_setup` does."""
        self.view_anndata_setup(self._data(None), hide_state_registries)

    def _cached[Prepared](self, tissue: Tissue, prepare: Callable[[Tissue], Prepared]) -> Prepared:
        """`prepare(tissue)`, computed again only if the tissue differs from the last one."""
        if (fingerprint := tissue.fingerprint) != self._prepared[0]:
            self._prepared = None, None  # Frees the memory first.
            self._prepared = fingerprint, prepare(tissue)
        return self._prepared[1]

    @contextmanager
    def _retraining(self, **results: Any) -> Iterator[None]:
        """Reset the attributes `results`. If the block fails, the model is as it was before."""
        names = (*results, "history_", "is_trained_")
        before = {name: copy(getattr(self, name)) for name in names}
        weights = deepcopy(self.module.state_dict())
        self.__dict__.update(results)
        try:
            yield
        except BaseException:
            self.module.load_state_dict(weights)
            self.__dict__.update(before)
            raise
        finally:
            self.module.float().eval()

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
        save_kwargs: dict[str, Any] | None = None,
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
        save_kwargs
            Passed to `torch.save`.
        **anndata_write_kwargs
            Passed to the data's `write`.
        """
        folder = Path(dir_path).expanduser()
        names = MODEL_FILE, DATA_FILES[self.registry_["setup_method_name"]]
        model_file, data_file = (f"{prefix or ''}{name}" for name in names)
        for name in [model_file, data_file] if save_anndata else [model_file]:
            if (folder / name).exists() and not overwrite:
                raise ValueError(f"{folder / name} exists. Pass overwrite=True or another folder.")
        fitted = {name: value for name, value in vars(self).items() if name.endswith("_")}
        var_names = list(self.get_state_registry(scvi.REGISTRY_KEYS.X_KEY)["column_names"])
        with staged(folder) as scratch:
            content = self.module.state_dict(), var_names, fitted
            write_model(scratch / model_file, self._stages, *content, **(save_kwargs or {}))
            if save_anndata:
                write_data(self._data(None), scratch / data_file, **anndata_write_kwargs)

    @classmethod
    @reading_once()
    def load(
        cls,
        dir_path: str | PathLike[str],
        adata: Data | Literal[False] | None = None,
        accelerator: str = "auto",
        device: int | str = "auto",
        prefix: str | None = None,
        backup_url: str | None = None,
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
        backup_url
            Where to download `model.pt` from, if the folder has none.
        """
        model_path = Path(dir_path).expanduser() / f"{prefix or ''}{MODEL_FILE}"
        if backup_url is not None and not model_path.exists():
            model_path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(backup_url, str(model_path), progress=False)
        content = read_model(model_path)
        if (saved_class := content["attr_dict"]["registry_"]["model_name"]) != cls.__name__:
            raise ValueError(f"{model_path} holds a {saved_class}. Use {saved_class}.load.")
        attributes = decode_stages(content, cls._stages)
        registry = attributes.pop("registry_")
        method = registry["setup_method_name"]
        data_path = Path(dir_path).expanduser() / f"{prefix or ''}{DATA_FILES[method]}"

        if adata is None and data_path.exists():
            saved = read_data(data_path)
            # The file may be left over from a model that this one overwrote.
            adata = saved if saved.uns.get(_DATA_ID) == registry[_DATA_ID] else None
        data = None if adata is False else adata
        if data is not None:
            cls._register(data, {key: registry[key] for key in SETUP_KEYS}, registry)
        model = cls.__new__(cls)
        BaseModelClass.__init__(model, data, registry)
        for name, value in attributes.items():
            setattr(model, name, value)
        if data is not None:
            model._check_compatible(model._tissue())
        model._initialize_module()
        model.module.load_state_dict(content["model_state_dict"])
        model.module.eval()
        if usable_accelerator(accelerator) == "cuda":
            model.to_device(torch.device("cuda", 0 if device == "auto" else int(device)))
        return model

    @staticmethod
    def load_registry(dir_path: str | PathLike[str], prefix: str | None = None) -> dict[str, Any]:
        """The registry of a saved model, read without running anything in the file."""
        return read_model(Path(dir_path).expanduser() / f"{prefix or ''}{MODEL_FILE}")["attr_dict"][
            "registry_"
        ]

    @staticmethod
    def view_setup_args(dir_path: str | PathLike[str], prefix: str | None = None) -> None:
        """Print the setup's arguments of a saved model."""
        TissueManager.view_setup_method_args(TissueModel.load_registry(dir_path, prefix))

    update_setup_method_args = _does_not_apply(
        "The preprocessing is fitted to the setup. Set the data up again, and make a new model."
    )
    convert_legacy_save = _does_not_apply("load() opens every file that tissuevi has written.")
    setup_annbatch = _does_not_apply(
        "Batches are tiles of tissue. Pass a backed AnnData to setup_anndata."
    )
    differential_abundance = _does_not_apply(
        "Use tl.domain_composition for the domains of each section."
    )
