"""The GAAEST model class."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from tissuevi import _constants as keys
from tissuevi._checks import check_choice, check_count, positions_of
from tissuevi._inputs import Data, DataType, Tissue, checksum, modality_names
from tissuevi._tables import empty_table
from tissuevi.base import run_training
from tissuevi.cluster import DomainClassifier, Repeats
from tissuevi.pp._batch_biology import Plausibility
from tissuevi.pp._batches import BatchCorrection, Matching
from tissuevi.pp._features import Components, Effects, FeatureMap
from tissuevi.pp._graph import Neighborhoods
from tissuevi.pp._novelty import KnownTissue

from ._data import SpotData, SpotDataModule
from ._domains import DomainModel
from ._module import GAAESTModule
from ._places import Places
from ._preprocessing import Modality, fit_preprocessing
from ._presets import Recipe, make_recipe
from ._training_plan import GAAESTTrainingPlan

Indices = Sequence[int] | np.ndarray | None

SPOTS_PER_DECODING = 4096


class GAAEST(DomainModel):
    """Embeds spots with a graph attention autoencoder, and finds tissue domains among them.

    After Wang et al. 2024, Communications Biology 7:1351. Arguments left as `None` come from
    the preset; the values given here are those of `"default"` and `"paper"`.

    Parameters
    ----------
    adata
        Data registered with `setup_anndata` or `setup_mudata`.
    preset
        `"default"`, or `"paper"` for the published recipe.
    seed
        By default `scvi.settings.seed`, or 0 if that is unset.
    smoothing
        The size of the structures sought, in diffusion steps: 0 keeps layers one spot thick, 10
        or more gives broad regions. The default preset measures it in the data (0 to 12).
        `find_domains` can change it without a new training.
    pool_size
        Sum about this many neighbouring spots before anything else, and interpolate the results
        back to them. The default preset does so for large, very shallow data; 1 turns it off.
    n_top_genes
        Genes used: the 2,000 most spatially autocorrelated (5,000 for pools), or the 3,000 most
        variable.
    n_neighbors
        Neighbours per spot (6, 3), unless a graph was registered.
    n_hidden, n_latent, n_layers, n_heads
        Hidden width (64, 256), width of Z (32, 64), attention layers (1, 2) and heads (1, 1).
    temperature
        τ of the local loss (0.3, 0.5).
    reconstruction_weight, local_weight, global_weight, context_weight
        The weights of the losses (1, 0.6, 0.02, 0.02 and 10, 1, 1, 1).

    Examples
    --------
    >>> GAAEST.setup_anndata(adata)
    >>> model = GAAEST(adata)
    >>> model.train()
    >>> adata.obs["domain"] = model.find_domains(n_domains=7)
    """

    _saved_kinds: ClassVar = {
        "recipe": Recipe,
        "neighborhoods": Neighborhoods,
        "modality": Modality,
        "features": FeatureMap,
        "batch_correction": BatchCorrection,
        "batch_matching": Matching,
        "batch_plausibility": Plausibility,
        "known_tissue": KnownTissue,
        "batch_effects": Effects,
        "components": Components,
        "domain_rule": DomainClassifier,
        "repeats": Repeats,
    }

    def __init__(
        self,
        adata: Data,
        preset: Literal["default", "paper"] = "default",
        seed: int | None = None,
        *,
        smoothing: float | None = None,
        pool_size: int | None = None,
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
        choices, tissue = self._chosen_options(), self._tissue()
        recipe = make_recipe(preset, choices)
        self.recipe_, self.modalities_, places = fit_preprocessing(tissue, recipe, choices)
        self.classifier_ = self.stability_ = None
        self._prepared = tissue.fingerprint(), SpotData.of(places, self.modalities_, self.recipe_)
        self._initialize_module()

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        layer: str | None = None,
        spatial_key: str = keys.SPATIAL,
        sample_key: str | None = None,
        batch_key: str | None = None,
        connectivity_key: str | None = None,
        data_type: DataType = "counts",
    ) -> None:
        """Check and register the data. Only scvi's `_scvi_*` keys are written, to `uns`.

        Parameters
        ----------
        adata
            Spots or cells × genes, in memory or backed by an `.h5ad` file.
        layer
            The layer to use instead of `X`.
        spatial_key
            Two or three columns of coordinates in `obsm`, in any unit.
        sample_key
            The `obs` column that names the sections, if there are several. No edge crosses
            between them.
        batch_key
            The `obs` column of the technical effect to remove, often the sections. It also serves
            as `sample_key` if that is left out. `None` removes nothing.
        connectivity_key
            A graph in `obsp` to use instead of the nearest neighbours, such as squidpy's
            `"spatial_connectivities"`. Its edges are used, not its weights.
        data_type
            `"counts"`; `"intensities"`, non-negative and normalised like counts; or
            `"normalized"`, used as given, such as log values or principal components.
        """
        cls._register(adata, cls._get_setup_method_args(**locals()))

    @classmethod
    def setup_mudata(
        cls,
        mdata: MuData,
        layer: str | Mapping[str, str | None] | None = None,
        spatial_key: str = keys.SPATIAL,
        sample_key: str | None = None,
        batch_key: str | None = None,
        connectivity_key: str | None = None,
        data_type: DataType | Mapping[str, DataType] = "counts",
        modalities: Sequence[str] | Mapping[str, str] | None = None,
    ) -> None:
        """Register modalities on the same spots, to be preprocessed apart and weighed alike.

        Keys are looked up in `mdata` and then in its modalities. The arguments not listed here are
        those of `setup_anndata`.

        Parameters
        ----------
        mdata
            Its modalities must have the same spots, in the same order.
        layer, data_type
            By modality, such as `data_type={"atac": "normalized"}`. The others are counts in `X`.
            A single value is that of the leading modality.
        modalities
            The names of those to use, the leading one first. By default all, led by `"rna"`.
        """
        modalities = modality_names(mdata, modalities)
        cls._register(mdata, cls._get_setup_method_args(**locals()))

    def _build_module(self) -> GAAESTModule:
        recipe, n_genes = self.recipe_, len(self.modalities_[0].features.selected)
        n_inputs = sum(each.n_inputs for each in self.modalities_)
        return GAAESTModule(n_inputs, n_genes if recipe.decodes_counts else None, recipe)

    def _check_compatible(self, tissue: Tissue) -> None:
        for modality, expression in zip(self.modalities_, tissue.modalities, strict=True):
            modality.features.locate(expression.var)

    def _summary(self) -> str:
        recipe, sizes = self.recipe_, [len(each.features.selected) for each in self.modalities_]
        return (
            f"{' + '.join(map(str, sizes))} genes, n_latent {recipe.n_latent}, "
            f"smoothing {recipe.smoothing}, pool_size {recipe.pool_size}"
        )

    def _prepare(self, tissue: Tissue) -> SpotData:
        return SpotData.of(Places(tissue, self.recipe_), self.modalities_, self.recipe_)

    def _spot_data(self, adata: Data | None) -> SpotData:
        return self._cached(self._tissue(adata), self._prepare)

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

        If the training fails or is interrupted, the model and its domains stay as they were.

        Parameters
        ----------
        max_epochs
            An epoch is one pass over the spots, but at most 8 steps. By default as many as make 48
            steps on one section (600 in the paper preset), and up to three times that on large
            data with many patterns or several batches.
        batch_size
            Spots per step, taken as compact tiles; 8,192 by default.
        accelerator, devices
            As in scvi-tools. Several devices split the tiles between them.
        plan_kwargs
            `lr` and `weight_decay`.
        **trainer_kwargs
            Passed to `scvi.train.Trainer`, such as `enable_progress_bar=False`.
        """
        plan = GAAESTTrainingPlan(self.module, **(plan_kwargs or {}))
        data = SpotDataModule(self._spot_data(None), self.recipe_, self.modalities_[0], batch_size)
        max_epochs = data.epochs_for(self.recipe_.n_steps) if max_epochs is None else max_epochs
        hardware = {"accelerator": accelerator, "devices": devices}
        with self._retraining("classifier_", "stability_"):
            if not self.is_trained_ and isinstance(inputs := data.data.features, torch.Tensor):
                counts = data.counts and data.counts.to(self.device)
                self.module.start_from(inputs[data.counted].to(self.device), counts)
            self.module.clusters.centroids = None
            run_training(self, plan, data, max_epochs, **hardware, **trainer_kwargs)

    @torch.no_grad()
    def _latent(self, data: SpotData, batch_size: int | None = None) -> torch.Tensor:
        """The embedding of the places. It is kept until the weights or the data change."""
        self._require_trained()
        weights = (tensor.cpu().numpy() for tensor in self.module.state_dict().values())
        if (
            key := (checksum(*weights), self.device, batch_size, data.self_weight)
        ) not in data.embeddings:
            latent = torch.empty(len(data), self.recipe_.n_latent, device=self.device)
            for tile, reached in data.tiles_with_halo(batch_size, self.recipe_.n_layers):
                embedded = self.module.inference(*data.part(reached, self.device))
                latent[tile] = embedded[np.searchsorted(reached, tile)]
            data.embeddings.clear()
            data.embeddings[key] = latent
        return data.embeddings[key]

    @torch.no_grad()
    def _clustering_space(self, data: SpotData) -> torch.Tensor:
        embedding = self.module.decoder.clustering_space(self._latent(data))
        # The clustering needs double precision, which Apple's GPUs lack.
        return embedding if embedding.is_cuda else embedding.cpu()

    def get_latent_representation(
        self,
        adata: Data | None = None,
        indices: Indices = None,
        *,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """The embedding Z, spots × `n_latent`.

        Parameters
        ----------
        adata
            Other sections, with their genes in any order. By default the registered data.
        indices
            The spots to return. All spots serve as their neighbours regardless.
        batch_size
            Spots per pass; the result does not depend on it.
        """
        data = self._spot_data(adata)
        latent = data.places.at_spots(self._latent(data, batch_size).cpu().numpy())
        return latent.copy() if indices is None else latent[np.asarray(indices)]

    @torch.no_grad()
    def get_reconstructed_expression(
        self,
        adata: Data | None = None,
        indices: Indices = None,
        *,
        gene_list: Sequence[str] | None = None,
        modality: str | None = None,
        batch_size: int | None = None,
    ) -> pd.DataFrame:
        """The reconstruction H in log-normalised units without batch effects, spots × model genes.

        Neighbouring spots share information here, so do not test it for significance. `gene_list`
        picks columns, and `modality` one of a MuData's other than the leading one. The other
        arguments are those of `get_latent_representation`.
        """
        names, number = self.registry_["setup_args"].get("modalities") or [], 0
        if modality is not None:
            check_choice("modality", modality, names)
            number = names.index(modality)
        chosen, first = self.modalities_[number], sum(m.n_inputs for m in self.modalities_[:number])
        features, spots = chosen.features, self._data(adata).obs_names
        spots = spots if indices is None else spots[np.asarray(indices)]
        genes = np.argsort(features.selected)
        if gene_list is not None:
            genes = positions_of(gene_list, features.model_genes, "the model's genes")
        table = empty_table(len(spots), len(genes))
        latent = torch.tensor(self.get_latent_representation(adata, indices, batch_size=batch_size))
        for start in range(0, len(spots), SPOTS_PER_DECODING):
            rows = slice(start, start + SPOTS_PER_DECODING)
            decoded = self.module.generative(latent[rows].to(self.device)).cpu().numpy()
            table[rows] = chosen.restore(decoded[:, first : first + chosen.n_inputs], genes)
        return pd.DataFrame(table, index=spots, columns=features.model_genes[genes], copy=False)

    @torch.no_grad()
    def get_attention(
        self,
        adata: Data | None = None,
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
        attention, entries = data.graph.copy(), data.graph.copy()
        entries.data = np.arange(entries.nnz)
        for tile, reached in data.tiles_with_halo(batch_size, layer + 1):
            features, graph = data.part(reached, self.device)
            shares = graph.to_scipy(encoder.attention(encoder.project(features), graph, layer))
            attention.data[entries[tile].data] = shares[np.searchsorted(reached, tile)].data
        attention = sparse.csr_matrix(data.places.links_at_spots(attention))
        return attention if indices is None else attention[np.asarray(indices)]
