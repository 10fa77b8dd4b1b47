"""GAAEST's methods that find, name and predict domains."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import normalized_mutual_info_score

from tissuevi import _constants as keys
from tissuevi._inputs import Data, Tissue
from tissuevi.base import TissueModel
from tissuevi.cluster import DomainClassifier, DomainSearch, Method, check_request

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

        embedding = self._clustering_space(data.with_self_weight(recipe.self_weight))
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
            `model.stability_` keeps the curve. Asking again needs no more training.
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
            Categorical, on `obs_names`. Domains are numbered from `"0"`, largest first.
        """
        method, data = method or self.recipe_.method, self._spot_data(None)
        check_request(n_domains, method, len(data))
        search, places = self._search(data, method, smoothing), data.places
        if n_domains is None:
            fitted, self.stability_ = search.fit_stable_count(method, data.n_patterns())
        else:
            fitted = search.fit(n_domains, method)
        logits = places.at_spots(fitted.logits(search.embedding, places.smoothing))
        self.classifier_, labels = fitted.numbered_by_size(logits)
        if (n_found := len(labels.categories)) < (n_domains or 0):
            warnings.warn(f"Only {n_found} of {n_domains} domains hold a spot.", stacklevel=2)
        _warn_if_domains_follow_sections(labels, places.original)
        return pd.Series(labels, index=self._data(None).obs_names, name=keys.DOMAIN)

    def _fitted_classifier(self) -> DomainClassifier:
        if self.classifier_ is None:
            raise RuntimeError("The model has no domains yet. Call find_domains() first.")
        return self.classifier_

    def rename_domains(self, names: Mapping[str, str]) -> None:
        """Rename domains from here on. Those that get the same name are merged."""
        self.classifier_ = self._fitted_classifier().renamed(names)

    def predict(self, adata: Data | None = None, *, soft: bool = False) -> pd.Series | pd.DataFrame:
        """The domains of `find_domains`, on the registered data or on other sections.

        Returns
        -------
        pandas.Series or pandas.DataFrame
            Categorical labels on `obs_names` or, if `soft`, a spots × domains table of
            probabilities. Those of a spot with hardly any counts are closer to equal.
        """
        classifier, spots = self._fitted_classifier(), self._data(adata).obs_names
        data = self._spot_data(adata).with_self_weight(classifier.self_weight)
        places = data.places
        logits = places.at_spots(classifier.logits(self._clustering_space(data), places.smoothing))
        if not soft:
            return pd.Series(classifier.labels(logits), index=spots, name=keys.DOMAIN)
        table = classifier.probabilities(logits)
        evidence = places.evidence([each.features.typical_total for each in self.modalities_])
        doubt = self.recipe_.empty_spot_doubt * (1 - evidence[:, np.newaxis])
        return (table * (1 - doubt) + doubt / table.shape[1]).set_axis(spots)
