"""The SpatialConvVAE model class."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData

from tissuevi import _constants as keys
from tissuevi._inputs import Data, Tissue, gene_identifiers, modality_names, read_tissue, spot_table
from tissuevi._tables import empty_table, library_sizes
from tissuevi.base import run_training
from tissuevi.pp._shared_genes import shared_genes

from . import _patterns as patterns
from ._data import HELD_OUT_SHARE, GeneDataModule, SplitCountsDataModule, split_counts
from ._grid import Grid, GridKind, check_grid_options, make_grid
from ._histology import image_patches
from ._lattice import Lattice
from ._module import SpatialConvVAEModule
from ._networks import OffsetNetwork
from ._pattern_model import PatternModel
from ._presets import Likelihood, Recipe, make_recipe
from ._spots import Spots
from ._start import start_from_components
from ._training_plan import DenoiserTrainingPlan, SpatialConvVAETrainingPlan

# The trainer's arguments that hold for both stages.
_HARDWARE = ("num_nodes", "strategy", "plugins", "enable_progress_bar")


class SpatialConvVAE(PatternModel):
    """Embeds genes, each seen as an image of counts, to find patterns and modules and to denoise.

    After Abhishek Sarkar's notebook "Convolutional VAE for spatial transcriptomic data". Methods
    that take `adata` also work on other genes, measured on the same spots.

    Parameters
    ----------
    adata
        Data registered with `setup_anndata` or `setup_mudata`.
    preset
        `"default"`, or `"paper"` for the notebook's network.
    seed
        By default `scvi.settings.seed`, or 0 if that is unset.
    n_latent
        The length of a gene's latent: 20, or 4 in the paper preset.
    gene_likelihood
        `"poisson"` (the default), `"nb"`, or `"bernoulli"` for zeros and ones.
    n_mc_samples
        Latents drawn per gene and training step; 1 by default.

    Examples
    --------
    >>> SpatialConvVAE.setup_anndata(adata)
    >>> vae = SpatialConvVAE(adata)
    >>> vae.train()
    >>> adata.var["module"] = vae.find_modules()
    """

    _saved_kinds: ClassVar = {"recipe": Recipe, "spots": Spots, "grid": Grid, "lattice": Lattice}

    def __init__(
        self,
        adata: Data,
        preset: Literal["default", "paper"] = "default",
        seed: int | None = None,
        *,
        n_latent: int | None = None,
        gene_likelihood: Likelihood | None = None,
        n_mc_samples: int | None = None,
    ) -> None:
        super().__init__(adata, seed)
        self.init_params_ = self._get_init_params(locals())
        self.recipe_ = make_recipe(preset, self._chosen_options())
        setup, tissue = self.registry_["setup_args"], self._tissue()
        grid = make_grid(tissue, setup["grid"], setup["bin_size"])

        counts = self._cached(tissue, lambda tissue: grid.pool(tissue.modalities[0]))
        sizes = tissue.modalities[0].totals
        if self.recipe_.gene_likelihood == "bernoulli":
            if counts.max() > 1:
                raise ValueError(
                    "gene_likelihood='bernoulli' needs zeros and ones, with one spot per pixel."
                )
            sizes = np.ones_like(sizes)
        self.spots_ = Spots(adata.obs_names.tolist(), tissue.coordinates, sizes, grid)

        self.patches_: np.ndarray | None = None
        if (image_key := setup["image_key"]) is not None:
            if not self.recipe_.denoiser_steps:
                raise ValueError("image_key needs preset='default' and a count likelihood.")
            self.patches_ = image_patches(spot_table(adata), tissue, grid, image_key)
        self.modules_ = None
        self._initialize_module()

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        layer: str | None = None,
        spatial_key: str = keys.SPATIAL,
        sample_key: str | None = None,
        grid: GridKind = "auto",
        bin_size: float | None = None,
        image_key: str | None = None,
    ) -> None:
        """Check and register the data. Only scvi's `_scvi_*` keys are written, to `uns`.

        Parameters
        ----------
        adata
            Raw counts, spots or cells × genes.
        layer
            The layer to use instead of `X`.
        spatial_key
            Two columns of coordinates in `obsm`.
        sample_key
            The `obs` column that names the sections, if there are several. No kernel crosses
            between them, and a gene's pattern is taken relative to its level in each.
        grid
            `"hex"`, `"square"` or `"bins"`. `"auto"` recognises an array from `obs["array_row"]`
            and `obs["array_col"]` or from the coordinates, and bins anything else.
        bin_size
            The side of a bin in the coordinates' units. By default a bin holds about four cells.
        image_key
            The H&E image in `uns["spatial"]`, such as `"hires"`, to denoise with.
        """
        cls._register(adata, cls._get_setup_method_args(**locals()))

    @classmethod
    def setup_mudata(
        cls,
        mdata: MuData,
        layer: str | None = None,
        spatial_key: str = keys.SPATIAL,
        sample_key: str | None = None,
        grid: GridKind = "auto",
        bin_size: float | None = None,
        image_key: str | None = None,
        modalities: Sequence[str] | Mapping[str, str] | None = None,
    ) -> None:
        """Register one modality of counts: the first of `modalities`, by default `"rna"`.

        Keys are looked up in `mdata` and then in its modalities. The other arguments are those of
        `setup_anndata`.
        """
        modalities = modality_names(mdata, modalities)[:1]
        cls._register(mdata, cls._get_setup_method_args(**locals()))

    @classmethod
    def _read(cls, data: Data, setup_args: Mapping[str, Any]) -> Tissue:
        check_grid_options(setup_args["grid"], setup_args["bin_size"])
        slots = {name: setup_args[name] for name in ("layer", "spatial_key", "sample_key")}
        return read_tissue(data, **slots, modalities=setup_args.get("modalities"))

    def _build_module(self) -> SpatialConvVAEModule:
        patches = None if self.patches_ is None else torch.tensor(self.patches_)
        sizes = torch.tensor(self.spots_.pixel_sizes).float()
        return SpatialConvVAEModule(self.spots_.grid.lattice, sizes, patches, self.recipe_)

    def _check_compatible(self, tissue: Tissue) -> None:
        self.spots_.matched(tissue.modalities[0].source.obs_names, tissue.coordinates)

    def _summary(self) -> str:
        lattice, recipe = self.spots_.grid.lattice, self.recipe_
        return (
            f"{len(lattice)} {lattice.kind} pixels, n_latent {recipe.n_latent}, "
            f"{recipe.gene_likelihood} likelihood"
        )

    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int | None = None,
        validation_size: float = 0.05,
        early_stopping: bool | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = 1,
        plan_kwargs: dict[str, Any] | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        """Train the autoencoder and then its denoiser. Modules found earlier are discarded.

        Parameters
        ----------
        max_epochs
            Passes over the genes, of at most 100 steps in the default preset. By default as
            many as make about 400 steps, or 40 in the paper preset.
        batch_size
            Genes per step (128, or 64); fewer on large grids.
        validation_size
            The share of genes held out, up to 256 of them. `model.validation_indices` has them.
        early_stopping
            Stop when the held-out genes gain no more, and keep the best weights. On in the
            default preset.
        accelerator, devices
            As in scvi-tools. Several devices split the genes between them.
        plan_kwargs
            `lr` and `weight_decay` of the autoencoder.
        **trainer_kwargs
            Passed to `scvi.train.Trainer`, such as `enable_progress_bar=False`.
        """
        recipe, rng = self.recipe_, np.random.default_rng(self.seed_)
        if not 0 <= validation_size < 1:
            raise ValueError(f"validation_size must be from 0 to below 1, not {validation_size!r}.")
        # In name order, so that nothing depends on the order of the columns.
        by_name, tissue = gene_identifiers(self._var(None)).argsort(), self._tissue()
        by_name = by_name[shared_genes(tissue.modalities[0], tissue)[by_name]]
        counts = self._counts(None)[0][by_name]
        if recipe.denoiser_steps:
            counts, held_out = split_counts(counts, HELD_OUT_SHARE, rng)
        genes = rng.permutation(np.flatnonzero(np.diff(counts.indptr)))
        batch_size = recipe.batch_size if batch_size is None else batch_size
        data = GeneDataModule(counts, genes, batch_size, validation_size, recipe.max_steps)
        if max_epochs is None:
            max_epochs = data.epochs_for(recipe.max_epochs)
        stops_early = recipe.early_stopping if early_stopping is None else early_stopping
        patience = trainer_kwargs.pop("early_stopping_patience", max(2, max_epochs // 5))
        plan = SpatialConvVAETrainingPlan(
            self.module, patience if stops_early else None, **(plan_kwargs or {})
        )

        hardware = {"accelerator": accelerator, "devices": devices}
        hardware |= {key: trainer_kwargs.pop(key) for key in _HARDWARE if key in trainer_kwargs}
        trainer_kwargs.setdefault("check_val_every_n_epoch", 1 if len(data.val_idx) else None)
        with self._retraining("modules_"):
            if isinstance(self.module.network, OffsetNetwork) and not self.is_trained_:
                start_from_components(self.module.network, counts[np.sort(data.train_idx)])
            run_training(self, plan, data, max_epochs, **hardware, **trainer_kwargs)
            if recipe.denoiser_steps:
                pairs = SplitCountsDataModule(counts, held_out)
                n_epochs = pairs.epochs_for(recipe.denoiser_steps)
                run_training(self, DenoiserTrainingPlan(self.module), pairs, n_epochs, **hardware)
        self.train_indices, self.validation_indices = by_name[data.train_idx], by_name[data.val_idx]

    def get_latent_representation(
        self,
        adata: Data | None = None,
        indices: Sequence[int] | np.ndarray | None = None,
        *,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """One latent per gene: genes × `n_latent`, which fits `adata.varm`.

        Parameters
        ----------
        adata
            Any genes on the same spots. By default the registered data.
        indices
            The genes to return.
        batch_size
            Genes per pass.
        """
        counts, _ = self._trained_counts(adata)
        counts = counts if indices is None else counts[np.asarray(indices)]
        return patterns.latent_means(self.module, counts, batch_size)

    @torch.no_grad()
    def get_normalized_expression(
        self,
        adata: Data | None = None,
        indices: Sequence[int] | np.ndarray | None = None,
        *,
        gene_list: Sequence[str] | None = None,
        library_size: float | Literal["observed"] = 1e4,
        batch_size: int | None = None,
    ) -> pd.DataFrame:
        """Denoised expression, spots × genes.

        Neighbouring spots share information here, so do not test it for significance.

        Parameters
        ----------
        adata, batch_size
            See `get_latent_representation`.
        indices
            The spots to return.
        gene_list
            The genes to return; by default all.
        library_size
            The total count that each spot is scaled to. `"observed"` gives expected counts, or
            probabilities with the Bernoulli likelihood.
        """
        counts, spots = self._trained_counts(adata)
        genes = self._var(adata).index
        if gene_list is not None:
            positions = self._gene_positions(adata, gene_list)
            counts, genes = counts[positions], genes[positions]
        spots = spots if indices is None else spots[np.asarray(indices)]
        sizes, pixels = library_sizes(library_size, spots.sizes), spots.grid.pixel_of_spot

        table, start = empty_table(len(sizes), len(genes), order="F"), 0
        for rates in patterns.denoised(self.module, counts, batch_size):
            columns = slice(start, start := start + rates.shape[1])
            table.T[columns] = rates.T.contiguous().cpu().numpy().take(pixels, axis=1) * sizes
        return pd.DataFrame(table, index=spots.names, columns=genes, copy=False)
