"""GAAEST's methods that find, name and predict domains."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import normalized_mutual_info_score
from sklearn.preprocessing import normalize

from tissuevi import _constants as keys
from tissuevi._inputs import Data, Tissue, read_groups, spot_table
from tissuevi._runs import free_key, record_run
from tissuevi._sparse import SparseMatrix
from tissuevi.base import TissueModel
from tissuevi.cluster import DomainClassifier, DomainSearch, Method, Repeats, check_request
from tissuevi.pp._structure import has_structure

from ._artefacts import find_artefacts
from ._data import SpotData
from ._module import GAAESTModule
from ._preprocessing import Modality
from ._presets import Recipe, check_smoothing

# Above this many spots, clusters are fitted and their stability is measured on small patches.
MAX_CLUSTERED_SPOTS = 16_000
MAX_PROBED_SPOTS = 8000
# Small patches are many, so that a rare structure falls into several of them.
PATCH_SIZE = 64
# A domain of average size must hold this many spots for each step of a measured smoothing.
SPOTS_PER_STEP = 40
MAX_SECTION_INFORMATION = 0.5
# Spots of this novelty or more get no label.
NOVEL = 0.5
MAX_SHOWN = 5
MAX_CHECKED_SPOTS = 8000


def _warn_if_domains_follow_sections(labels: pd.Categorical, tissue: Tissue) -> None:
    if tissue.batches is not None or len(tissue.sections.names) == 1:
        return
    shared = normalized_mutual_info_score(labels.codes, tissue.sections.codes, average_method="min")
    if shared > MAX_SECTION_INFORMATION:
        warnings.warn(
            "The domains mostly follow the sections, as they do under a batch effect. Unless the "
            "sections really hold different tissue, name the batches with batch_key=.",
            stacklevel=3,
        )


def reproducibility(labels: pd.Series, chances: pd.DataFrame) -> pd.Series:
    """The mean confidence of each domain's spots."""
    means = chances.max(axis=1).groupby(labels.array, observed=False).mean()
    return means.set_axis(means.index.astype(str)).rename_axis("domain").rename("reproducibility")


class DomainModel(TissueModel):
    """Clusters an embedding of the spots, and keeps the result as a classifier."""

    module: GAAESTModule
    recipe_: Recipe
    modalities_: list[Modality]
    classifier_: DomainClassifier | None
    stability_: pd.DataFrame | None

    @abstractmethod
    def _spot_data(self, adata: Data | None) -> SpotData: ...

    @abstractmethod
    def get_latent_representation(self, adata: Data | None = None) -> np.ndarray: ...

    @abstractmethod
    def _clustering_space(self, data: SpotData) -> torch.Tensor: ...

    def _search(self, data: SpotData, method: Method, smoothing: float | None) -> DomainSearch:
        recipe, places = self.recipe_, data.places
        if smoothing is not None:
            check_smoothing(smoothing)
            recipe = recipe.at_scale(smoothing)
        elif method != "consensus" and not recipe.follows_smoothing:
            smoothing = 0
        else:
            smoothing = self._chosen_options().get("smoothing")

        def scale(n_domains: int) -> float:
            if smoothing is not None:
                return smoothing
            measured = recipe.smoothing or 0
            return measured / (1 + measured * SPOTS_PER_STEP * n_domains / len(data))

        data = data.with_self_weight(recipe.self_weight)
        embedding = self._clustering_space(data)
        sample, probes = (
            places.tiling.sample(size, PATCH_SIZE, self.seed_)
            for size in (MAX_CLUSTERED_SPOTS, MAX_PROBED_SPOTS)
        )
        own = data.features if isinstance(data.features, torch.Tensor) else embedding
        axes = self.module.clustering_axes(embedding[sample])
        return DomainSearch(
            embedding,
            recipe.self_weight,
            axes,
            places.smoothing,
            sample,
            own[sample],
            SparseMatrix.from_scipy(normalize(data.graph[sample], "l1")).to(own.device) @ own,
            probes,
            scale,
            self.seed_,
        )

    def find_domains(
        self,
        n_domains: int | None = None,
        *,
        method: Method | None = None,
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
        method, data = method or self.recipe_.method, self._spot_data(None)
        check_request(n_domains, method, len(data))
        search, places = self._search(data, method, smoothing), data.places
        if has_structure(places.tissue, places.smoothing.graph, places.tiling):
            if n_domains is None:
                fitted, self.stability_ = search.fit_stable_count(method, data.n_patterns())
            else:
                fitted = search.fit(n_domains, method)
        else:
            fitted = self._without_structure(search, n_domains, method)
        logits = fitted.logits(search.embedding, places.smoothing)
        self.classifier_, labels = fitted.numbered_by_size(places.at_spots(logits))
        if (n_found := len(labels.categories)) < (n_domains or 0):
            warnings.warn(f"Only {n_found} of {n_domains} domains hold a spot.", stacklevel=2)
        _warn_if_domains_follow_sections(labels, places.original)
        if len(findings := self.check_domains()["message"]):
            more = " check_domains() has the rest." if len(findings) > MAX_SHOWN else ""
            warnings.warn(" ".join(findings[:MAX_SHOWN]) + more, stacklevel=2)
        return pd.Series(labels, index=self._data(None).obs_names, name=keys.DOMAIN)

    def _without_structure(
        self, search: DomainSearch, n_domains: int | None, method: Method
    ) -> DomainClassifier:
        finding = "No spatial structure was found: spots are no more alike for lying close."
        if n_domains is None:
            warnings.warn(f"{finding} All are in one domain.", stacklevel=3)
            curve = {"stability": [1.0], "chosen": [True]}
            self.stability_ = pd.DataFrame(curve, pd.Index([1], name="n_domains"))
            return DomainClassifier.undivided(search.embedding.shape[1], search.self_weight)
        warnings.warn(f"{finding} The {n_domains} domains are arbitrary.", stacklevel=3)
        fitted = search.fit(n_domains, method)
        return replace(fitted, repeats=Repeats.by_chance(len(fitted.names)))

    def _fitted_classifier(self) -> DomainClassifier:
        if self.classifier_ is None:
            raise RuntimeError("The model has no domains yet. Call find_domains() first.")
        return self.classifier_

    def rename_domains(self, names: Mapping[str, str]) -> None:
        """Rename domains from here on. Those that get the same name are merged."""
        self.classifier_ = self._fitted_classifier().renamed(names)

    def _logits(self, data: SpotData) -> np.ndarray:
        classifier = self._fitted_classifier()
        embedding = self._clustering_space(data.with_self_weight(classifier.self_weight))
        return classifier.logits(embedding, data.places.smoothing)

    def get_novelty(self, adata: Data | None = None) -> pd.Series:
        """How unlike the training tissue each spot's neighbourhood is, from 0 to 1.

        From 0.5 on, `predict` gives no label. The training sections themselves have 0. Depth and
        batch effects do not count.
        """
        if any(each.known is None for each in self.modalities_):
            raise RuntimeError(
                "This model was saved by version 0.1.0, and holds too little of its training "
                "tissue to tell what is new. Make and train a new one."
            )
        data = self._spot_data(adata)
        novelty = data.places.at_spots(data.novelty).clip(0, 1)
        return pd.Series(novelty, index=self._data(adata).obs_names, name="novelty")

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
        classifier, spots = self._fitted_classifier(), self._data(adata).obs_names
        data = self._spot_data(adata)
        places = data.places
        logits, is_novel = (
            places.at_spots(self._logits(data)),
            places.at_spots(data.novelty) >= NOVEL,
        )
        if is_novel.any():
            warnings.warn(
                f"{is_novel.sum()} of {len(spots)} spots are unlike the training tissue, and get "
                "no label. get_novelty() shows where.",
                stacklevel=2,
            )
        if not soft:
            return pd.Series(classifier.labels(logits), index=spots, name=keys.DOMAIN).mask(
                is_novel
            )
        table = classifier.probabilities(logits)
        evidence = places.evidence([each.features.typical_total for each in self.modalities_])
        doubt = np.where(is_novel, 1, self.recipe_.empty_spot_doubt * (1 - evidence))[:, np.newaxis]
        return (table * (1 - doubt) + doubt / table.shape[1]).set_axis(spots)

    def get_reproducibility(self) -> pd.Series:
        """For each domain, the share of its spots that a repeat would put in the matching one."""
        return reproducibility(self.predict(), self.predict(soft=True))

    def check_domains(self, patient_key: str | None = None) -> pd.DataFrame:
        """Look for domains that may be artefacts.

        Those follow depth, mitochondrial share or the tissue's edge and have no genes of their own,
        or lie in one patient only.

        Parameters
        ----------
        patient_key
            The `obs` column of patients. By default `"patient"` or `"donor"` if there is one, or
            else the sections.

        Returns
        -------
        pandas.DataFrame
            A row for each finding: the `domain`, the `check`, its `value` from 0 to 1, and a
            `message`.
        """
        classifier, data = self._fitted_classifier(), self._spot_data(None)
        places, logits, obs = data.places, self._logits(data), spot_table(self._data(None)).obs
        usual = (key for key in keys.PATIENTS if key in obs and obs[key].notna().all())
        units, kind = places.original.sections, "section"
        if patient_key := patient_key or next(usual, None):
            units, kind = read_groups(obs, "patient_key", patient_key), "patient"
        labels = classifier.labels(logits), classifier.labels(places.at_spots(logits))
        sample = places.tiling.sample(MAX_CHECKED_SPOTS, PATCH_SIZE)
        return find_artefacts(places.tissue, places.smoothing.graph, sample, *labels, units, kind)

    def annotate(self, adata: Data | None = None, key_added: str = keys.DOMAIN) -> None:
        """Write the domains together with all that describes them, so that the two agree.

        Call it again after `rename_domains` or another `find_domains`.

        Parameters
        ----------
        adata
            By default the registered data. Gains `obs[key_added]`, its `"_confidence"`,
            `obsm[key_added + "_probabilities"]` and the embedding in `obsm["X_gaaest"]`; if another
            key's run holds that, in `obsm["X_gaaest_" + key_added]`. `uns` gains `key_added` +
            `"_params"`, `"_reproducibility"` and, for the registered data, `"_checks"` and the
            `"_stability"` of an automatic count.
        key_added
            The `obs` column for the domains.
        """
        self._annotate(self._data(adata), adata, key_added)

    def _annotate(self, target: Data, adata: Data | None, key: str) -> None:
        labels, chances = self.predict(adata), self.predict(adata, soft=True)
        latent, tissue = self.get_latent_representation(adata), self._tissue(adata)
        records = {keys.REPRODUCIBILITY_SUFFIX: reproducibility(labels, chances).reset_index()}
        if self._data(adata) is self.adata:
            records[keys.CHECKS_SUFFIX] = self.check_domains()
            curve = self.stability_
            if curve is not None and curve.index[curve["chosen"]][0] == len(
                self._fitted_classifier().names
            ):
                records[keys.STABILITY_SUFFIX] = curve.reset_index().to_dict("list")

        latent_key = free_key(target, key, keys.SPOT_LATENT, keys.CONFIDENCE_SUFFIX, target.obs)
        target.obs[key] = labels.array
        confidence = chances.max(axis=1).where(labels.notna().to_numpy())
        target.obs[key + keys.CONFIDENCE_SUFFIX] = confidence.to_numpy()
        target.obsm[key + keys.PROBABILITIES_SUFFIX] = chances.to_numpy(np.float32)
        target.obsm[latent_key] = latent
        # Colours or a curve left by an earlier run would describe other domains.
        for suffix in (keys.COLORS_SUFFIX, keys.STABILITY_SUFFIX, keys.CHECKS_SUFFIX):
            target.uns.pop(key + suffix, None)
        target.uns.update({key + suffix: record for suffix, record in records.items()})
        setup = self.registry_["setup_args"]
        slots = {
            "spatial_key": setup["spatial_key"],
            "sample_key": setup["sample_key"] or setup["batch_key"],
            "use_rep": latent_key,
        }
        record_run(target, key, **slots)
        for part, expression in zip(self._modalities(target), tissue.modalities, strict=True):
            record_run(part, key, **slots, layer=expression.layer, data_type=expression.data_type)
