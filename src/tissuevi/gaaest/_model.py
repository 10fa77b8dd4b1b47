"""The GAAEST model class."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy import sparse

from tissuevi import _constants as keys
from tissuevi._checks import check_count, positions_of
from tissuevi._inputs import DataType
from tissuevi.base import TissueModel, run_training
from tissuevi.cluster import DomainClassifier, DomainSearch, Method, check_request
from tissuevi.pp._autocorrelation import measure_smoothing
from tissuevi.pp._features import Components, FeatureMap
from tissuevi.pp._graph import diffusion, tissue_graph

from ._data import SpotData, SpotDataModule, message_graph
from ._module import GAAESTModule
from ._presets import FINE_STRUCTURE, Recipe, make_recipe
from ._training_plan import GAAESTTrainingPlan

Indices = Sequence[int] | np.ndarray | None


class GAAEST(TissueModel):
    """Embeds spots with a graph attention autoencoder, and finds tissue domains among them.

    After Wang et al. 2024, Communications Biology 7:1351. Arguments left as `None` come from
    the preset; the values given here are those of `"default"` and `"paper"`.

    Parameters
    ----------
    adata
        Data registered with `setup_anndata`.
    preset
        `"default"`, or `"paper"` for the published recipe.
    seed
        By default `scvi.settings.seed`, or 0 if that is unset.
    smoothing
        The size of the structures sought, in diffusion steps: 0 keeps layers one spot thick, 10
        or more gives broad regions. The default preset measures it in the data (0 to 7).
    n_top_genes
        Genes used: the 2,000 most spatially autocorrelated, or the 3,000 most variable.
    n_neighbors
        Neighbours per spot (6, 3), unless a graph was registered.
    n_hidden, n_latent, n_layers, n_heads
        Hidden width (128, 256), width of Z (32, 64), attention layers (1, 2) and heads (1, 1).
    temperature
        τ of the local loss (0.3, 0.5).
    reconstruction_weight, local_weight, global_weight, context_weight
        The weights of the losses (1, 1, 0.02, 0.02 and 10, 1, 1, 1).

    Examples
    --------
    >>> GAAEST.setup_anndata(adata)
    >>> model = GAAEST(adata)
    >>> model.train()
    >>> adata.obs["domain"] = model.find_domains(n_domains=7)
    """

    _saved_classes = (Recipe, FeatureMap, Components, DomainClassifier)
    module: GAAESTModule

    def __init__(
        self,
        adata: AnnData,
        preset: Literal["default", "paper"] = "default",
        seed: int | None = None,
        *,
        smoothing: int | None = None,
        n_top_genes: int | None = None,
        n_neighbors: int | None = None,
        n_hidden: int | None = None,
        n_latent: int | None = None,
        n_layers: int | None = None,
        n_heads: int | None = None,
        temperature: float | None = None,
        reconstruction_weight: float | None = None,
        local_weight: float | None = None,
        global_weight: float | None = None,
        context_weight: float | None = None,
    ) -> None:
        super().__init__(adata, seed)
        self.init_params_ = self._get_init_params(locals())
        choices = self._chosen_options()
        recipe = make_recipe(preset, choices)

        tissue = self._tissue()
        graph = tissue_graph(tissue, recipe.n_neighbors, symmetric=recipe.symmetric_graph)
        self.features_ = FeatureMap.fit(
            tissue,
            self.get_setup_arg("data_type"),
            graph,
            n_top_genes=recipe.n_top_genes,
            selection=recipe.gene_selection,
            target_sum=recipe.target_sum,
        )
        self.components_: Components | None = None
        if recipe.n_components is not None:
            genes, _ = self.features_.transform(tissue)
            components = Components.fit(genes, recipe.n_components)
            scores = components.transform(genes)
            if recipe.smoothing is None:
                recipe = replace(recipe, smoothing=measure_smoothing(scores.numpy(), graph))
            if recipe.smoothing == 0:
                recipe = replace(recipe, **{**FINE_STRUCTURE, **choices})
            self.components_ = components.rescaled(scores, recipe.whitening)

        self.recipe_ = recipe
        self.classifier_: DomainClassifier | None = None
        self.stability_: pd.DataFrame | None = None
        self._initialize_module()

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        layer: str | None = None,
        spatial_key: str = keys.SPATIAL,
        sample_key: str | None = None,
        *,
        connectivity_key: str | None = None,
        data_type: DataType = "counts",
    ) -> None:
        """Check and register the data. Only scvi's `_scvi_*` keys are written, to `uns`.

        Parameters
        ----------
        adata
            Spots or cells × genes.
        layer
            The layer to use instead of `X`.
        spatial_key
            Two or three columns of coordinates in `obsm`, in any unit.
        sample_key
            The `obs` column that names the sections, if there are several. No edge crosses
            between them. Batch effects are not removed.
        connectivity_key
            A graph in `obsp` to use instead of the nearest neighbours, such as squidpy's
            `"spatial_connectivities"`. Its edges are used, not its weights.
        data_type
            `"counts"`; `"intensities"`, non-negative and normalised like counts; or
            `"normalized"`, used as given, such as log values or principal components.
        """
        cls._register(adata, cls._get_setup_method_args(**locals()))

    def _build_module(self) -> GAAESTModule:
        inputs = self.features_.selected if self.components_ is None else self.components_.unit
        return GAAESTModule(len(inputs), self.recipe_)

    def _check_compatible(self, adata: AnnData) -> None:
        self.features_.locate(adata.var)

    def _summary(self) -> str:
        recipe = self.recipe_
        return (
            f"{len(self.features_.selected)} genes, n_latent {recipe.n_latent}, "
            f"smoothing {recipe.smoothing}"
        )

    def _spot_data(self, adata: AnnData | None) -> SpotData:
        recipe, tissue = self.recipe_, self._tissue(adata)
        genes, depth = self.features_.transform(tissue)
        features = genes if self.components_ is None else self.components_.transform(genes)
        graph = tissue_graph(tissue, recipe.n_neighbors, symmetric=recipe.symmetric_graph)
        return SpotData(tissue, features, message_graph(graph, depth, recipe))

    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = 1,
        plan_kwargs: dict[str, Any] | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        """Train the network, or go on training it. Domains found earlier are discarded.

        Parameters
        ----------
        max_epochs
            60 in the default preset and 600 in the paper's.
        batch_size
            Spots per step, taken as compact tiles. By default all at once.
        accelerator, devices
            As in scvi-tools.
        plan_kwargs
            `lr` and `weight_decay`.
        **trainer_kwargs
            Passed to `scvi.train.Trainer`, such as `enable_progress_bar=False`.
        """
        plan = GAAESTTrainingPlan(self.module, **(plan_kwargs or {}))
        data = SpotDataModule(self._spot_data(None), batch_size)
        max_epochs = self.recipe_.max_epochs if max_epochs is None else max_epochs
        self.classifier_ = self.stability_ = self.module.clusters.centroids = None
        run_training(
            self,
            plan,
            data,
            max_epochs,
            accelerator=accelerator,
            devices=devices,
            **trainer_kwargs,
        )

    @torch.no_grad()
    def _latent(self, data: SpotData, batch_size: int | None) -> torch.Tensor:
        self._require_trained()
        latent = torch.empty(data.graph.shape[0], self.recipe_.n_latent, device=self.device)
        for tile, reached in data.tiles_with_halo(batch_size, self.recipe_.n_layers):
            embedded = self.module.inference(*data.part(reached, self.device))
            latent[tile] = embedded[np.searchsorted(reached, tile)]
        return latent

    def get_latent_representation(
        self,
        adata: AnnData | None = None,
        indices: Indices = None,
        *,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """The embedding Z, spots × `n_latent`.

        Parameters
        ----------
        adata
            Another section, with its genes in any order. By default the registered data.
        indices
            The spots to return. All spots serve as their neighbours regardless.
        batch_size
            Spots per pass; the result does not depend on it.
        """
        latent = self._latent(self._spot_data(adata), batch_size).cpu().numpy()
        return latent if indices is None else latent[np.asarray(indices)]

    @torch.no_grad()
    def get_reconstructed_expression(
        self,
        adata: AnnData | None = None,
        indices: Indices = None,
        *,
        gene_list: Sequence[str] | None = None,
        batch_size: int | None = None,
    ) -> pd.DataFrame:
        """The reconstruction H in log-normalised units, spots × the model's genes.

        Neighbouring spots share information here, so do not test it for significance. Arguments
        are those of `get_latent_representation`; `gene_list` picks columns.
        """
        features, spots = self.features_, self._data(adata).obs_names
        genes = np.argsort(features.selected)
        if gene_list is not None:
            genes = positions_of(gene_list, features.model_genes, "the model's genes")
        latent = torch.tensor(self.get_latent_representation(adata, indices, batch_size=batch_size))

        blocks = []
        for block in latent.split(batch_size or 4096):
            decoded = self.module.generative(block.to(self.device)).cpu().numpy()
            if self.components_ is None:
                blocks.append(decoded[:, genes])
            else:
                blocks.append(self.components_.restore(decoded, genes))
        return pd.DataFrame(
            np.concatenate(blocks) * features.scale[genes] + features.mean[genes],
            index=spots if indices is None else spots[np.asarray(indices)],
            columns=features.model_genes[genes],
        )

    @torch.no_grad()
    def get_attention(
        self,
        adata: AnnData | None = None,
        indices: Indices = None,
        *,
        layer: int = 0,
        batch_size: int | None = None,
    ) -> sparse.csr_matrix:
        """Spots × spots: row `i` is how spot `i` divides its attention, and sums to one.

        Heads are averaged, and `layer` counts from 0. The other arguments are those of
        `get_latent_representation`.
        """
        self._require_trained()
        check_count("layer", layer, minimum=0, maximum=self.recipe_.n_layers - 1)
        data, encoder = self._spot_data(adata), self.module.encoder
        attention = sparse.csr_matrix(data.graph, copy=True)
        receivers = attention.tocoo().row
        for tile, reached in data.tiles_with_halo(batch_size, layer + 1):
            features, graph = data.part(reached, self.device)
            shares = graph.to_scipy(encoder.attention(encoder.project(features), graph, layer))
            attention.data[np.isin(receivers, tile)] = shares[np.searchsorted(reached, tile)].data
        return attention if indices is None else attention[np.asarray(indices)]

    @torch.no_grad()
    def _clustering_input(self, data: SpotData) -> tuple[np.ndarray, sparse.csr_array]:
        embedding = self.module.decoder.clustering_space(self._latent(data, None))
        return embedding.cpu().numpy(), data.smoothing_graph()

    def find_domains(
        self, n_domains: int | None = None, *, method: Method | None = None
    ) -> pd.Series:
        """Cluster the registered spots into domains, and keep the rule for `predict` and `save`.

        Parameters
        ----------
        n_domains
            By default the count from 2 to 15 at which stability levels off; `model.stability_`
            keeps the curve. Asking again with another count needs no more training.
        method
            `"consensus"`, an ensemble of spatial mixtures (the default preset's choice); `"gmm"`,
            mclust's model EEE without R (the paper preset's); `"mclust"`, the R package; or
            `"leiden"`. The last two need the extras `r` and `leiden`.

        Returns
        -------
        A categorical Series on `obs_names`. Domains are numbered from `"0"`, largest first.
        """
        method = method or self.recipe_.method
        check_request(n_domains, method, self._data(None).n_obs)
        data = self._spot_data(None)
        embedding, graph = self._clustering_input(data)
        sample = data.sample_in_patches(self.seed_)
        search = DomainSearch(embedding, graph, sample, self.recipe_.smoothing or 0, self.seed_)
        if n_domains is None:
            self.classifier_, self.stability_ = search.fit_stable_count(
                method, data.n_spatial_components(graph)
            )
        else:
            self.classifier_ = search.fit(n_domains, method)
            if (n_found := len(self.classifier_.names)) < n_domains:
                warnings.warn(f"Only {n_found} of {n_domains} domains hold a spot.", stacklevel=2)
        labels, _ = self.classifier_.classify(embedding, diffusion(graph))
        return pd.Series(labels, index=self._data(None).obs_names, name=keys.DOMAIN)

    def _fitted_classifier(self) -> DomainClassifier:
        if self.classifier_ is None:
            raise RuntimeError("The model has no domains yet. Call find_domains() first.")
        return self.classifier_

    def rename_domains(self, names: Mapping[str, str]) -> None:
        """Rename domains from here on. Those that get the same name are merged."""
        self.classifier_ = self._fitted_classifier().renamed(names)

    def predict(
        self, adata: AnnData | None = None, *, soft: bool = False
    ) -> pd.Series | pd.DataFrame:
        """The domains of `find_domains`, on the registered data or on another section.

        Returns
        -------
        A categorical Series on `obs_names` or, if `soft`, a spots × domains table of
        probabilities.
        """
        classifier, spots = self._fitted_classifier(), self._data(adata).obs_names
        embedding, graph = self._clustering_input(self._spot_data(adata))
        labels, probabilities = classifier.classify(embedding, diffusion(graph))
        if soft:
            return pd.DataFrame(probabilities, index=spots, columns=labels.categories)
        return pd.Series(labels, index=spots, name=keys.DOMAIN)
