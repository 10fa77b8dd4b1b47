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
from ._preprocessing import Modality
from ._presets import Recipe

# Above this many spots, clusters are fitted and their stability is measured on small patches.
MAX_CLUSTERED_SPOTS = 16_000
MAX_PROBED_SPOTS = 8000
PATCH_SIZE = 128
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

    recipe_: Recipe
    modalities_: list[Modality]
    classifier_: DomainClassifier | None
    stability_: pd.DataFrame | None

    @abstractmethod
    def _spot_data(self, adata: Data | None) -> SpotData: ...

    @abstractmethod
    def _clustering_space(self, data: SpotData) -> torch.Tensor: ...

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
        pandas.Series
            Categorical, on `obs_names`. Domains are numbered from `"0"`, largest first.
        """
        method, data = method or self.recipe_.method, self._spot_data(None)
        check_request(n_domains, method, len(data))
        places, embedding = data.places, self._clustering_space(data)
        sample, probes = (
            places.tiling.sample(size, PATCH_SIZE, self.seed_)
            for size in (MAX_CLUSTERED_SPOTS, MAX_PROBED_SPOTS)
        )
        smoothing = self.recipe_.smoothing or 0
        search = DomainSearch(embedding, places.smoothing, sample, probes, smoothing, self.seed_)
        if n_domains is None:
            floor = data.n_spatial_components()
            fitted, self.stability_ = search.fit_stable_count(method, floor)
        else:
            fitted = search.fit(n_domains, method)
        logits = places.at_spots(fitted.logits(embedding, places.smoothing))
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
        data = self._spot_data(adata)
        places = data.places
        logits = places.at_spots(classifier.logits(self._clustering_space(data), places.smoothing))
        if not soft:
            return pd.Series(classifier.labels(logits), index=spots, name=keys.DOMAIN)
        table = classifier.probabilities(logits)
        evidence = places.evidence([each.features.typical_total for each in self.modalities_])
        doubt = self.recipe_.empty_spot_doubt * (1 - evidence[:, np.newaxis])
        return (table * (1 - doubt) + doubt / table.shape[1]).set_axis(spots)
