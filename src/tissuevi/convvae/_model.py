"""The SpatialConvVAE model class."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, cast

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData
from scipy import sparse
from torch import Tensor

from tissuevi.base import (
    Indices,
    Split,
    Stage,
    TissueModel,
    flat_view,
    reading_once,
    run_training,
    seeded,
)
from tissuevi.data import (
    Data,
    ExcludedGenes,
    Tissue,
    announced,
    check_count,
    empty_table,
    gene_identifiers,
    keys,
    library_sizes,
    modality_names,
    positions_of,
    shared_genes,
    split_counts,
    spot_table,
)

from . import _readout as readout
from ._data import HELD_OUT_SHARE, GeneDataModule, SplitCountsDataModule
from ._denoiser import Denoiser
from ._module import SpatialConvVAEModule
from ._networks import OffsetNetwork
from ._presets import Likelihood, NetworkSettings, TrainingSettings, make_preset
from ._start import start_from_components
from ._training_plan import DenoiserTrainingPlan, SpatialConvVAETrainingPlan
from .analysis import FDR, GeneModules, Residuals, TestedGenes, group_genes, pattern_forms
from .grid import Grid, GridKind, Lattice, Spots, check_grid_options, image_patches, make_grid

# The trainer's arguments that hold for both stages.
_HARDWARE = ("num_nodes", "strategy", "plugins", "precision", "enable_progress_bar")


class SpatialConvVAE(TissueModel):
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

    module: SpatialConvVAEModule
    modules_: GeneModules | None
    _stages: ClassVar = {
        "preprocessor": Stage({"spots": Spots, "grid": Grid, "lattice": Lattice}),
        "module": Stage({"network": NetworkSettings, "training": TrainingSettings}),
        "analysis": Stage({"gene_modules": GeneModules}),
    }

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
        self.network_, self.training_ = make_preset(preset, self._chosen_options())
        setup, tissue = self.registry_["setup_args"], self._tissue()
        grid = make_grid(tissue, setup["grid"], setup["bin_size"])

        with announced("Summing the counts into pixels"):
            counts, sizes = grid.pool(tissue.modalities[0]), tissue.modalities[0].totals
        if self.network_.gene_likelihood == "bernoulli":
            if counts.max() > 1:
                raise ValueError(
                    "gene_likelihood='bernoulli' needs zeros and ones, with one spot per pixel."
                )
            sizes = np.ones_like(sizes)
        self.spots_ = Spots(adata.obs_names.tolist(), tissue.coordinates, sizes, grid)
        self._prepared = tissue.fingerprint, TestedGenes(counts, self.spots_)

        self.patches_: np.ndarray | None = None
        if (image_key := setup["image_key"]) is not None:
            if not self.training_.denoiser_steps:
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
        exclude_genes: ExcludedGenes = None,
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
            The H&E image in `uns["spatial"]`, such as `"hires"`, as a further input of the
            denoiser. It has made no measurable difference on the tissue that we have.
        exclude_genes
            Genes to leave out: their names, or a `var` column of True and False. Antibodies and
            controls are always left out.
        """
        check_grid_options(grid, bin_size)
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
        exclude_genes: ExcludedGenes = None,
    ) -> None:
        """Register one modality of counts: the first of `modalities`, by default `"rna"`.

        Keys are looked up in `mdata` and then in its modalities. The other arguments are those of
        `setup_anndata`.
        """
        modalities = modality_names(mdata, modalities)[:1]
        check_grid_options(grid, bin_size)
        cls._register(mdata, cls._get_setup_method_args(**locals()))

    @property
    def recipe_(self) -> SimpleNamespace:
        """The settings of the network and of its training."""
        return flat_view(self.network_, self.training_)

    def _build_module(self) -> SpatialConvVAEModule:
        patches = None if self.patches_ is None else torch.tensor(self.patches_)
        sizes = torch.tensor(self.spots_.pixel_sizes).float()
        return SpatialConvVAEModule(self.spots_.grid.lattice, sizes, patches, self.network_)

    def _check_compatible(self, tissue: Tissue) -> None:
        self.spots_.matched(tissue.modalities[0].source.obs_names, tissue.coordinates)

    def _summary(self) -> str:
        lattice, network = self.spots_.grid.lattice, self.network_
        return (
            f"{len(lattice)} {lattice.kind} pixels, n_latent {network.n_latent}, "
            f"{network.gene_likelihood} likelihood"
        )

    def _methods(self) -> str:
        text = (
            f"Each gene was modelled as an image of {len(self.spots_.grid.lattice):,} pixels by a "
            "convolutional variational autoencoder (SpatialConvVAE, after Sarkar's notebook "
            f'"Convolutional VAE for spatial transcriptomic data"), with {self._credit()}. Spatial '
            "patterns were tested on the raw counts by Moran's I (Moran 1950) at several scales."
        )
        if self.modules_ is None or not self.modules_.genes:
            return text
        return (
            f"{text} Genes were grouped into {len(self.modules_.genes)} modules by their patterns."
        )

    def _counts(self, adata: Data | None) -> tuple[sparse.csr_array, Spots]:
        """Genes × pixels, and the model's spots in the order of `adata`."""
        genes, spots = self._genes(adata)
        return genes.counts, spots

    def _genes(self, adata: Data | None) -> tuple[TestedGenes, Spots]:
        def pool(tissue: Tissue) -> TestedGenes:
            return TestedGenes(spots.grid.pool(tissue.modalities[0]), self.spots_)

        tissue = self._tissue(adata)
        spots = self.spots_.matched(self._data(adata).obs_names, tissue.coordinates)
        return self._cached(tissue, pool), spots

    def _var(self, adata: Data | None) -> pd.DataFrame:
        return self._modalities(adata)[0].var

    def _trained_counts(self, adata: Data | None) -> tuple[sparse.csr_array, Spots]:
        self._require_trained()
        return self._counts(adata)

    def _gene_positions(self, adata: Data | None, genes: str | Sequence[str]) -> np.ndarray:
        return positions_of(genes, gene_identifiers(self._var(adata)), "the data's genes")

    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int | None = None,
        train_size: float | None = None,
        validation_size: float | None = None,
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
            Passes over the genes, of at most 16 steps in the default preset. By default as
            many as make about 32 steps, or 40 in the paper preset.
        batch_size
            Genes per step: 64, or fewer on large grids.
        train_size, validation_size
            The shares of genes to train on and to hold out; `model.validation_indices` has those.
            By default 5% are held out. Without a `train_size` they are at most 128.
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
        settings, rng = self.training_, np.random.default_rng(self.seed_)
        split = Split.checked(train_size, validation_size, usual=0.05)
        # In name order, so that nothing depends on the order of the columns.
        by_name, tissue = gene_identifiers(self._var(None)).argsort(), self._tissue()
        by_name = by_name[shared_genes(tissue.modalities[0], tissue)[by_name]]
        counts = self._counts(None)[0][by_name]
        if settings.denoiser_steps:
            counts, held_out = split_counts(counts, HELD_OUT_SHARE, rng)
        genes = rng.permutation(np.flatnonzero(np.diff(counts.indptr)))
        batch_size = settings.batch_size if batch_size is None else batch_size
        data = GeneDataModule(counts, genes, batch_size, split, settings.max_steps)
        if max_epochs is None:
            max_epochs = data.epochs_for(settings.max_epochs)
        stops_early = settings.early_stopping if early_stopping is None else early_stopping
        plan = SpatialConvVAETrainingPlan(self.module, settings, **(plan_kwargs or {}))

        hardware: dict = {"accelerator": accelerator, "devices": devices}
        hardware |= {key: trainer_kwargs.pop(key) for key in _HARDWARE if key in trainer_kwargs}
        with self._retraining(modules_=None):
            if isinstance(self.module.network, OffsetNetwork) and not self.is_trained_:
                start_from_components(self.module.network, counts, np.sort(data.train_idx))
            run_training(self, plan, data, max_epochs, stops_early, **hardware, **trainer_kwargs)
            if settings.denoiser_steps:
                cast(Denoiser, self.module.denoiser).describe_pixels(counts)
                pairs = SplitCountsDataModule(counts, held_out)
                n_epochs = pairs.epochs_for(settings.denoiser_steps)
                run_training(self, DenoiserTrainingPlan(self.module), pairs, n_epochs, **hardware)
        parts = (by_name[each] for each in (data.train_idx, data.val_idx, data.test_idx))
        self.train_indices, self.validation_indices, self.test_indices = parts

    def _chosen_genes(self, adata: Data | None, indices: Indices) -> sparse.csr_array:
        counts, _ = self._trained_counts(adata)
        return counts if indices is None else counts[np.asarray(indices)]

    def get_latent_representation(
        self,
        adata: Data | None = None,
        indices: Indices = None,
        give_mean: bool = True,
        *,
        batch_size: int | None = None,
        return_dist: bool = False,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """One latent per gene: genes × `n_latent`, which fits `adata.varm`.

        Parameters
        ----------
        adata
            Any genes on the same spots. By default the registered data.
        indices
            The genes to return.
        give_mean
            `False` draws from the posterior instead.
        batch_size
            Genes per pass.
        return_dist
            Return the posterior's means and variances.
        """
        mean, scale = readout.posteriors(
            self.module, self._chosen_genes(adata, indices), batch_size
        )
        if return_dist:
            return mean, scale**2
        return mean if give_mean else mean + scale * torch.randn(scale.shape).numpy()

    def _elbo_terms(self, adata: Data | None, indices: Indices, batch_size: int | None) -> Tensor:
        with seeded(self.seed_, self.device):
            return readout.elbo_terms(self.module, self._chosen_genes(adata, indices), batch_size)

    def get_elbo(
        self,
        adata: Data | None = None,
        indices: Indices = None,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
    ) -> Tensor:
        """The ELBO of the genes `indices`, or its mean over them. Higher is better."""
        elbo = -self._elbo_terms(adata, indices, batch_size).sum(dim=0)
        return elbo.mean() if return_mean else elbo

    def get_reconstruction_error(
        self,
        adata: Data | None = None,
        indices: Indices = None,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
    ) -> dict[str, Tensor]:
        """The negative log-likelihood of the genes `indices`, or its mean. Lower is better."""
        error = self._elbo_terms(adata, indices, batch_size)[0]
        return {"reconstruction_loss": error.mean() if return_mean else error}

    @torch.no_grad()
    def get_normalized_expression(
        self,
        adata: Data | None = None,
        indices: Indices = None,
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
        for rates in readout.denoised(self.module, counts, batch_size):
            columns = slice(start, start := start + rates.shape[1])
            table.T[columns] = rates.T.contiguous().cpu().numpy().take(pixels, axis=1) * sizes
        return pd.DataFrame(table, index=spots.names, columns=genes, copy=False)

    @reading_once()
    @announced("Testing and scoring the genes")
    def get_spatial_genes(self, adata: Data | None = None) -> pd.DataFrame:
        """Score and test each gene for a spatial pattern.

        Returns
        -------
        A table on `var_names`. Rank by `score`, an effect size: about the standard deviation of
        the gene's denoised log fold change. `pval` comes from a test on the raw counts, and
        `qval` is its Benjamini–Hochberg false discovery rate. Columns that were left out have NaN.
        """
        self._require_trained()
        genes, spots = self._genes(adata)
        is_denoised = genes.surest(self.network_.max_scored_entries)
        scores = readout.spatial_scores(self.module, genes.counts, spots.grid.lattice, is_denoised)
        columns = {"score": scores, "pval": genes.pvalues, "qval": genes.qvalues}
        left_out = self._tissue(adata).modalities[0].left_out
        table = pd.DataFrame(columns, index=self._var(adata).index)
        table[left_out] = np.nan
        return table

    @reading_once()
    def get_pattern_forms(
        self, gene_list: Sequence[str] | None = None, adata: Data | None = None
    ) -> pd.Series:
        """Whether each gene's pattern is `"focal"`, `"layered"` or `"diffuse"`, wherever it lies.

        By default for the genes with `qval` ≤ 0.05.
        """
        self._require_trained()
        genes, spots = self._genes(adata)
        chosen = (
            np.flatnonzero(genes.qvalues <= FDR)
            if gene_list is None
            else self._gene_positions(adata, gene_list)
        )
        lattice = spots.grid.lattice
        maps = readout.smooth_log_folds(self.module, genes.counts[chosen], lattice)
        return pd.Series(pattern_forms(maps, lattice), self._var(adata).index[chosen], name="form")

    @reading_once()
    @announced("Finding the modules")
    def find_modules(
        self, n_modules: int | None = None, *, gene_list: Sequence[str] | None = None
    ) -> pd.Series:
        """Group the registered genes by where they rise, and keep the groups for the module scores.

        Parameters
        ----------
        n_modules
            By default one for each distinct pattern, and at most 20.
        gene_list
            The genes to group; the others get no module. By default those with `qval` ≤ 0.05, and
            fainter ones that follow a module at the same false discovery rate.

        Returns
        -------
        A categorical Series on `var_names`. Modules are numbered from `"0"`, largest first.
        """
        if n_modules is not None:
            check_count("n_modules", n_modules)
        self._require_trained()
        (genes, _), names = self._genes(None), gene_identifiers(self._var(None))
        is_patterned = genes.qvalues <= FDR
        if gene_list is not None:
            is_patterned = np.isin(np.arange(len(names)), self._gene_positions(None, gene_list))
        if (n_modules or 0) > is_patterned.sum():
            raise ValueError(
                f"n_modules={n_modules}, but only {is_patterned.sum()} genes have a pattern. Ask "
                "for fewer modules, or name the genes to group with gene_list=."
            )
        # Names settle ties, so that nothing depends on the order of the columns.
        order = np.lexsort([names.to_numpy(str), np.log(genes.pvalues + 1e-300).round()])
        may_join = ~is_patterned & (np.diff(genes.counts.indptr) > 1) & (gene_list is None)
        residuals = Residuals(genes.counts, self.spots_.pixel_sizes, self.spots_.grid.lattice)
        found = group_genes(
            residuals, order[is_patterned[order]], order[may_join[order]], n_modules
        )
        self.modules_ = GeneModules.of(found, names)
        labels = pd.Categorical.from_codes(found.codes, pd.Index(self.modules_.genes, dtype=str))
        return pd.Series(labels, index=self._var(None).index, name=keys.MODULE)

    def _modules(self) -> GeneModules:
        if self.modules_ is None:
            raise RuntimeError("The model has no modules yet. Call find_modules() first.")
        return self.modules_

    def get_module_genes(self) -> pd.DataFrame:
        """A row for each `gene` of each `module`, the leading ones first.

        `strength`, from 0 to 1, is how closely and how surely the gene follows its module.
        """
        return self._modules().table()

    def get_module_scores(self, adata: Data | None = None) -> pd.DataFrame:
        """Spots × modules: log2 of the denoised and smoothed fold change of the leading genes."""
        modules, (counts, spots) = self._modules(), self._trained_counts(adata)
        names = gene_identifiers(self._var(adata))
        folds = np.empty((counts.shape[1], len(modules.genes)), np.float32)
        for number, (name, genes) in enumerate(modules.genes.items()):
            members = counts[positions_of(genes, names, "the data's genes")]
            rows, weights = modules.scored(name, members.sum(axis=1))
            folds[:, number] = readout.mean_fold(self.module, members[rows], weights)
        for _ in range(modules.n_blurs):
            folds = spots.grid.lattice.blur() @ folds
        return spots.table(np.log2(folds), list(modules.genes))

    def describe_modules(
        self, scores: pd.DataFrame | None = None, adata: Data | None = None
    ) -> pd.DataFrame:
        """A row for each module: `n_genes`, `reproducibility`, `form` and ten `leading_genes`.

        The reproducibility, from 0 to 1, is the module's overlap with its match when modules are
        found anew in each half of the counts. Pass the `scores` of `adata` if you have them.
        """
        modules, spots = self._modules(), self._counts(adata)[1]
        scores = self.get_module_scores(adata) if scores is None else scores
        maps = scores.to_numpy()[np.unique(spots.grid.pixel_of_spot, return_index=True)[1]]
        columns = {
            "n_genes": np.array([len(genes) for genes in modules.genes.values()], int),
            "reproducibility": modules.reproducibility or np.nan,
            "form": pattern_forms(maps.T, spots.grid.lattice),
            "leading_genes": np.array(
                [", ".join(genes[:10]) for genes in modules.genes.values()], str
            ),
        }
        return pd.DataFrame(columns, pd.Index(modules.genes, dtype=str, name=keys.MODULE))

    def get_similar_genes(
        self, gene: str, n_genes: int = 10, adata: Data | None = None
    ) -> pd.Series:
        """The genes with a significant pattern most like that of `gene`.

        Returns
        -------
        The correlation of the measured maps, each pixel summed with those around it. It is what a
        second measurement would show, so it is low for rare genes.
        """
        check_count("n_genes", n_genes)
        counts, spots = self._trained_counts(adata)
        (query,) = self._gene_positions(adata, gene)
        correlations = readout.map_correlations(self.module, counts, spots.grid.lattice, query)
        similarity = pd.Series(correlations, self._var(adata).index)
        is_candidate = self._genes(adata)[0].qvalues <= FDR
        is_candidate[query] = False
        return similarity[is_candidate].nlargest(n_genes).rename("correlation")

    def get_saliency(
        self, latent_dim: int | None = None, gene: str | None = None, adata: Data | None = None
    ) -> pd.Series:
        """Per spot: how much the latent moves when a share of a gene's counts is added there.

        Parameters
        ----------
        latent_dim
            One dimension of the latent; by default its length.
        gene
            One gene; by default the mean over the 256 most abundant ones.
        adata
            See `get_latent_representation`.
        """
        if latent_dim is not None:
            check_count("latent_dim", latent_dim, minimum=0, maximum=self.network_.n_latent - 1)
        counts, spots = self._trained_counts(adata)
        counts = counts if gene is None else counts[self._gene_positions(adata, gene)]
        values = readout.saliency(self.module, counts, latent_dim)
        return spots.table(values[:, None], ["saliency"])["saliency"]

    def get_latent_traversal(
        self, latent_dim: int, values: Sequence[float] = (-4, -2, 0, 2, 4)
    ) -> pd.DataFrame:
        """Spots × `values`: the decoded fold changes as one latent moves and the rest stay 0."""
        self._require_trained()
        check_count("latent_dim", latent_dim, minimum=0, maximum=self.network_.n_latent - 1)
        latent = torch.zeros(len(values), self.network_.n_latent)
        latent[:, latent_dim] = torch.tensor(values)
        return self.spots_.table(readout.decoded_folds(self.module, latent), list(values))

    def sample_prior(self, n_samples: int = 10, *, seed: int | None = None) -> pd.DataFrame:
        """Spots × samples: the fold changes of imaginary genes, drawn from the prior."""
        self._require_trained()
        check_count("n_samples", n_samples)
        with seeded(self.seed_ if seed is None else seed):
            latent = self.module.prior.sample(n_samples, self.network_.n_latent)
        return self.spots_.table(readout.decoded_folds(self.module, latent), list(range(n_samples)))
