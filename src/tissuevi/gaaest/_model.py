"""The GAAEST model class."""

import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData
from scipy import sparse
from torch import Tensor

from tissuevi.base import Indices, Split, Stage, TissueModel, flat_view, reading_once, run_training
from tissuevi.data import (
    Data,
    DataType,
    ExcludedGenes,
    Tissue,
    announced,
    check_choice,
    check_count,
    checksum,
    empty_table,
    keys,
    modality_names,
    positions_of,
    read_marks,
    read_names,
    record_run,
    spot_table,
)

from ._annotation import write_domains
from ._data import TileDataModule
from ._module import GAAESTModule, NetworkSettings
from ._presets import make_preset
from ._training_plan import GAAESTTrainingPlan, TrainingSettings
from .domains import DOMAINS_STAGE, DomainAnalysis, Embedded
from .preprocessing import PREPROCESSOR_STAGE, GraphInputs, Preprocessor

SPOTS_PER_DECODING = 4096
MAX_FINDINGS_SHOWN = 5


class GAAEST(TissueModel):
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

    module: GAAESTModule
    _stages: ClassVar = {
        "preprocessor": PREPROCESSOR_STAGE,
        "module": Stage({"network": NetworkSettings, "training": TrainingSettings}),
        "analysis": DOMAINS_STAGE,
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
        chosen, tissue = make_preset(preset, self._chosen_options()), self._tissue()
        with announced("Choosing genes and components"):
            self.preprocessor_, inputs = Preprocessor.fit(tissue, chosen.preprocessing)
        self.network_, self.training_ = chosen.network, chosen.training
        self.domains_ = DomainAnalysis(chosen.domains)
        self._prepared = tissue.fingerprint, inputs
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
        exclude_genes: ExcludedGenes = None,
        cell_type_key: str | None = None,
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
        exclude_genes
            Genes to leave out: their names, or a `var` column of True and False. Antibodies and
            controls are always left out.
        cell_type_key
            An `obs` column of cell types to find niches in, instead of any expression.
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
        exclude_genes: ExcludedGenes = None,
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

    @property
    def recipe_(self) -> SimpleNamespace:
        """The settings of all stages, with `smoothing` and `pool_size` as they were measured."""
        first, last = self.preprocessor_, self.domains_
        return flat_view(first.settings, first.scale, self.network_, self.training_, last.settings)

    @property
    def stability_(self) -> pd.DataFrame | None:
        """The stability of each number of domains, once that has been chosen automatically."""
        return self.domains_.stability

    def _build_module(self) -> GAAESTModule:
        preprocessor = self.preprocessor_
        return GAAESTModule(
            sum(each.n_inputs for each in preprocessor.modalities),
            preprocessor.n_counted,
            self.network_,
            takes_genes=preprocessor.settings.n_components is None,
            smoothing=preprocessor.scale.smoothing,
        )

    def _check_compatible(self, tissue: Tissue) -> None:
        self.preprocessor_.check(tissue)

    def _summary(self) -> str:
        sizes = (str(len(each.scaler.selected)) for each in self.preprocessor_.modalities)
        return (
            f"{' + '.join(sizes)} genes, n_latent {self.network_.n_latent}, "
            f"smoothing {self.recipe_.smoothing}, pool_size {self.recipe_.pool_size}"
        )

    def _methods(self) -> str:
        setup, recipe = self.registry_["setup_args"], self.recipe_
        n_genes = sum(len(each.scaler.selected) for each in self.preprocessor_.modalities)
        measured = "cell types" if setup.get("cell_type_key") else "features"
        sentences = [
            f"Spots were embedded from {n_genes:,} {measured} by a graph attention autoencoder "
            "with contrastive learning (GAAEST; Wang et al. 2024, Communications Biology 7:1351), "
            f"with {self._credit()}.",
            recipe.pool_size > 1 and f"About {recipe.pool_size} neighbouring spots were pooled.",
            setup["batch_key"] and f"Effects of {setup['batch_key']} were removed as batches.",
            *self.domains_.steps,
        ]
        return " ".join(filter(None, sentences))

    def _inputs(self, adata: Data | None) -> GraphInputs:
        return self._cached(self._tissue(adata), self.preprocessor_.transform)

    def _tiles(self, batch_size: int | None, split: Split) -> TileDataModule:
        leading = self.preprocessor_.modalities[0] if self.module.count_decoder else None
        n_hops, max_spots = self.network_.n_layers, self.training_.max_training_spots
        return TileDataModule(self._inputs(None), n_hops, max_spots, leading, batch_size, split)

    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int | None = None,
        train_size: float | None = None,
        validation_size: float | None = None,
        early_stopping: bool = False,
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
            steps on one section (600 in the paper preset), and twice that on a large
            study of several batches.
        batch_size
            Spots per step, taken as compact tiles: all of up to 8,192, or else 4,096.
        train_size, validation_size
            The shares of spots to train on and to hold out for `history["validation_loss"]`. By
            default none is held out, or a tenth with `early_stopping`.
        early_stopping
            Stop when the held-out spots gain no more, and keep the best weights.
        accelerator, devices
            As in scvi-tools. Several devices split the tiles between them.
        plan_kwargs
            `lr` and `weight_decay`.
        **trainer_kwargs
            Passed to `scvi.train.Trainer`, such as `enable_progress_bar=False` or `callbacks`.
        """
        plan = GAAESTTrainingPlan(self.module, self.training_, **(plan_kwargs or {}))
        split = Split.checked(train_size, validation_size, usual=0.1 if early_stopping else 0)
        data = self._tiles(batch_size, split)
        max_epochs = data.epochs_for(self.training_.n_steps) if max_epochs is None else max_epochs
        hardware = {"accelerator": accelerator, "devices": devices}
        with self._retraining(domains_=DomainAnalysis(self.domains_.settings)):
            if not self.is_trained_ and self.preprocessor_.settings.n_components:
                self.module.start_from(*data.starting_sample(self.device))
            self.module.clusters.centroids = None
            run_training(self, plan, data, max_epochs, early_stopping, **hardware, **trainer_kwargs)

    @torch.no_grad()
    def _latent(self, data: GraphInputs, batch_size: int | None = None) -> torch.Tensor:
        """The embedding of the nodes. It is kept until the weights or the data change."""
        self._require_trained()
        weights = (tensor.cpu().numpy() for tensor in self.module.state_dict().values())
        key = checksum(*weights), self.device, batch_size, data.self_weight
        if key not in data.embeddings:
            latent = torch.empty(len(data), self.network_.n_latent, device=self.device)
            for tile, reached in data.tiles_with_halo(batch_size, self.network_.n_layers):
                embedded = self.module.inference(*data.part(reached, self.device))["z"]
                latent[tile] = embedded[np.searchsorted(reached, tile)]
            data.embeddings.clear()
            data.embeddings[key] = latent
        return data.embeddings[key]

    def _embedded(self, adata: Data | None) -> Embedded:
        @torch.no_grad()
        def embed(inputs: GraphInputs) -> Tensor:
            return self.module.decoder.clustering_space(self._latent(inputs))

        axes_of = self.module.clustering_axes
        return Embedded(self._inputs(adata), self.preprocessor_, embed, axes_of, self.seed_)

    def _per_spot(self, values: Any, adata: Data | None, name: str = keys.DOMAIN) -> pd.Series:
        return pd.Series(values, index=self._data(adata).obs_names, name=name)

    @reading_once()
    @announced("Finding the domains")
    def find_domains(
        self,
        n_domains: int | None = None,
        *,
        method: str | None = None,
        smoothing: float | None = None,
    ) -> pd.Series:
        """Cluster the registered spots into domains, and keep the rule for `predict` and `save`.

        Parameters
        ----------
        n_domains
            By default the count at which independent clusterings stop agreeing better, up to 100;
            `model.stability_` keeps the curve. Tissue without spatial structure gets one domain.
            Asking again needs no more training.
        method
            `"consensus"`, an ensemble of spatial mixtures (the default preset's choice); `"gmm"`,
            mclust's model EEE without R (the paper preset's); `"mclust"`, the R package; or
            `"leiden"`. The last two need the extras `r` and `leiden`.
        smoothing
            The size of the structures sought, for this call: 0 keeps layers one spot thick, and 10
            or more gives broad regions. By default the model's.

        Returns
        -------
        pandas.Series
            Categorical, on `obs_names`. Domains are numbered from `"0"`, largest first. A
            warning gives the findings of `check_domains`.
        """
        tissue = self._embedded(None)
        self.domains_.find(tissue, n_domains, method, smoothing)
        found = self.domains_.apply(tissue)
        if len(messages := found.artefacts(spot_table(self.adata).obs, None)["message"]):
            more = " check_domains() has the rest." if len(messages) > MAX_FINDINGS_SHOWN else ""
            warnings.warn(" ".join(messages[:MAX_FINDINGS_SHOWN]) + more, stacklevel=4)
        return self._per_spot(found.labels, None)

    @reading_once()
    def learn_domains(self, labels: str | pd.Series, n_new: int = 0) -> pd.Series:
        """Label all spots from a few that you have marked, and keep the rule for `predict`.

        It needs no more training, so correct the marks and call it again. Marks from several places
        in each domain do far better than one patch. A marked spot may be overruled.

        Parameters
        ----------
        labels
            The name of an `obs` column, or a Series on `obs_names`, with NaN for unmarked spots.
        n_new
            How many further domains to find in tissue that no mark explains: `"new 1"` and so on.
        """
        marks = read_marks(spot_table(self._data(None)).obs, labels)
        self.domains_.learn(self._embedded(None), marks, n_new)
        return self._per_spot(self.domains_.apply(self._embedded(None)).labels, None)

    @reading_once()
    def split_domain(self, domain: str, n_domains: int | None = None) -> pd.Series:
        """Divide one domain by the variation within it, and return the labels of all spots.

        The parts of `"3"` are `"3.0"`, `"3.1"` and so on; the other domains stay as they are.
        Without `n_domains`, their number is chosen as in `find_domains`.
        """
        self.domains_.split(self._embedded(None), str(domain), n_domains)
        return self._per_spot(self.domains_.apply(self._embedded(None)).labels, None)

    def rename_domains(self, names: Mapping[str, str] | str | PathLike[str]) -> None:
        """Rename domains from here on. Those that get the same name are merged.

        `names` takes old names to new ones, or is the file of names that a report downloads.
        """
        if isinstance(names, str | PathLike):
            names = read_names(names, self.domains_.fitted_rule().domains)
        self.domains_.rename(names)

    def predict(self, adata: Data | None = None, *, soft: bool = False) -> pd.Series | pd.DataFrame:
        """The domains of `find_domains`, on the registered data or on other sections.

        Spots that are unlike all of the training tissue get no label, and a warning counts them.

        Returns
        -------
        pandas.Series or pandas.DataFrame
            Categorical labels on `obs_names` or, if `soft`, a spots × domains table. That has the
            chance that a repeat, with new counts and a new model, puts the spot in each domain.
            Those of a spot with hardly any counts are closer to equal, and without a label equal.
        """
        found = self.domains_.apply(self._embedded(adata))
        if soft:
            return found.chances.set_axis(self._data(adata).obs_names)
        return self._per_spot(found.labels, adata)

    def get_novelty(self, adata: Data | None = None) -> pd.Series:
        """How unlike the training tissue each spot's neighbourhood is, from 0 to 1.

        From 0.5 on, `predict` gives no label. The training sections themselves have 0. Depth and
        batch effects do not count.
        """
        if any(each.known is None for each in self.preprocessor_.modalities):
            raise RuntimeError(
                "This model was saved by version 0.1.0, and holds too little of its training "
                "tissue to tell what is new. Make and train a new one."
            )
        inputs = self._inputs(adata)
        return self._per_spot(inputs.nodes.at_spots(inputs.novelty).clip(0, 1), adata, "novelty")

    def get_reproducibility(self) -> pd.Series:
        """For each domain, the share of its spots that a repeat would put in the matching one."""
        return self.domains_.apply(self._embedded(None)).reproducibility()

    def check_domains(
        self, patient_key: str | None = None, adata: Data | None = None
    ) -> pd.DataFrame:
        """Look for domains that may be artefacts.

        Those follow depth, mitochondrial share or the tissue's edge and have no genes of their own,
        or lie in one patient only.

        Parameters
        ----------
        patient_key
            The `obs` column of patients. By default `"patient"` or `"donor"` if there is one, or
            else the sections.
        adata
            By default the registered data.

        Returns
        -------
        pandas.DataFrame
            A row for each finding: the `domain`, the `check`, its `value` from 0 to 1, and a
            `message`.
        """
        obs = spot_table(self._data(adata)).obs
        return self.domains_.apply(self._embedded(adata)).artefacts(obs, patient_key)

    @reading_once()
    def annotate(self, adata: Data | None = None, key_added: str = keys.DOMAIN) -> None:
        """Write the domains together with all that describes them, so that the two agree.

        Call it again after `rename_domains` or another `find_domains`.

        Parameters
        ----------
        adata
            By default the registered data. Gains `obs[key_added]`, its `"_confidence"`,
            `obsm[key_added + "_probabilities"]` and the embedding in `obsm["X_gaaest"]`; if another
            key's run holds that, in `obsm["X_gaaest_" + key_added]`. `uns` gains `key_added` +
            `"_params"`, `"_colors"`, `"_reproducibility"`, `"_checks"` and, after an automatic
            count, `"_stability"`.
        key_added
            The `obs` column for the domains.
        """
        data, setup, curve = self._data(adata), self.registry_["setup_args"], self.stability_
        found, tissue = self.domains_.apply(self._embedded(adata)), self._tissue(adata)
        if curve is not None and curve["chosen"].idxmax() != len(self.domains_.fitted_rule().names):
            curve = None
        slots = {
            "use_rep": write_domains(
                data, key_added, found, self.get_latent_representation(adata), curve
            ),
            "spatial_key": setup["spatial_key"],
            "sample_key": setup["sample_key"] or setup["batch_key"],
        }
        slots |= self.describe_run()
        record_run(data, key_added, **slots)
        for part, values in zip(self._modalities(adata), tissue.modalities, strict=True):
            if values.is_one_hot:
                continue
            own = {"layer": values.layer, "data_type": values.data_type}
            record_run(
                part, key_added, **slots, **own, exclude_genes=setup.get("exclude_genes") or None
            )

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
        data = self._inputs(adata)
        latent = data.nodes.at_spots(self._latent(data, batch_size).cpu().numpy())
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
        modalities = self.preprocessor_.modalities
        chosen, first = modalities[number], sum(each.n_inputs for each in modalities[:number])
        scaler, spots = chosen.scaler, self._data(adata).obs_names
        spots = spots if indices is None else spots[np.asarray(indices)]
        genes = np.argsort(scaler.selected)
        if gene_list is not None:
            genes = positions_of(gene_list, scaler.model_genes, "the model's genes")
        table = empty_table(len(spots), len(genes))
        latent = torch.tensor(self.get_latent_representation(adata, indices, batch_size=batch_size))
        for start in range(0, len(spots), SPOTS_PER_DECODING):
            rows = slice(start, start + SPOTS_PER_DECODING)
            decoded = self.module.generative(latent[rows].to(self.device))["px"].mean.cpu().numpy()
            table[rows] = chosen.restore(decoded[:, first : first + chosen.n_inputs], genes)
        return pd.DataFrame(table, index=spots, columns=scaler.model_genes[genes], copy=False)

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
        check_count("layer", layer, minimum=0, maximum=self.network_.n_layers - 1)
        data, encoder = self._inputs(adata), self.module.encoder
        attention, entries = data.graph.copy(), data.graph.copy()
        entries.data = np.arange(entries.nnz)
        for tile, reached in data.tiles_with_halo(batch_size, layer + 1):
            features, graph = data.part(reached, self.device)
            shares = graph.to_scipy(encoder.attention(encoder.project(features), graph, layer))
            attention.data[entries[tile].data] = shares[np.searchsorted(reached, tile)].data
        attention = sparse.csr_matrix(data.nodes.links_at_spots(attention))
        return attention if indices is None else attention[np.asarray(indices)]

    def get_normalized_expression(self, *args: Any, **kwargs: Any) -> None:
        """Does not apply: GAAEST has no model of each gene's counts."""
        raise NotImplementedError(
            "GAAEST has no model of each gene's counts. Use get_reconstructed_expression(), or "
            "SpatialConvVAE to denoise."
        )
