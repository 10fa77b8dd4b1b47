"""The domains of one tissue's spots, and how far to trust them."""

import warnings
from functools import cached_property

import numpy as np
import pandas as pd

from tissuevi.data import keys, read_groups

from ._artefacts import confined, findings, followed
from ._embedded import Embedded
from ._rule import DomainRule

# Spots of this novelty or more get no label.
NOVEL = 0.5
MAX_CHECKED_SPOTS = 8000


class Assignment:
    """A rule's verdict on a tissue."""

    def __init__(self, rule: DomainRule, tissue: Embedded, empty_spot_doubt: float) -> None:
        self._rule, self._tissue, self._nodes = rule, tissue, tissue.inputs.nodes
        self._empty_spot_doubt = empty_spot_doubt
        embedding = tissue.embed(tissue.inputs.with_self_weight(rule.self_weight))
        logits = rule.logits(embedding, self._nodes.smoothing)
        self.node_labels, self._logits = rule.labels(logits), self._nodes.at_spots(logits)
        self._is_novel = self._nodes.at_spots(tissue.inputs.novelty) >= NOVEL
        if self._is_novel.any():
            warnings.warn(
                f"{self._is_novel.sum()} of {len(self._logits)} spots are unlike the training "
                "tissue, and get no label. get_novelty() shows where.",
                stacklevel=4,
            )

    @cached_property
    def labels(self) -> pd.Categorical:
        """Missing where a spot is novel."""
        labels = self._rule.labels(self._logits)
        labels[self._is_novel] = np.nan
        return labels

    @cached_property
    def chances(self) -> pd.DataFrame:
        """Spots × domains."""
        table = self._rule.probabilities(self._logits)
        evidence = self._tissue.preprocessor.evidence(self._nodes.original)
        doubt = np.where(self._is_novel, 1, self._empty_spot_doubt * (1 - evidence))
        chances = table.to_numpy() * (1 - doubt[:, None])
        chances += doubt[:, None] / table.shape[1]
        return pd.DataFrame(chances, columns=table.columns, copy=False)

    @cached_property
    def confidence(self) -> np.ndarray:
        """The chance of each spot's own domain."""
        own = self.chances.to_numpy()[np.arange(len(self.labels)), self.labels.codes]
        return np.where(self._is_novel, np.nan, own)

    def reproducibility(self) -> pd.Series:
        """The mean confidence of each domain's spots."""
        means = pd.Series(self.confidence).groupby(self.labels, observed=False).mean()
        return means.set_axis(pd.Index(means.index, str, name="domain")).rename("reproducibility")

    def artefacts(self, obs: pd.DataFrame, patient_key: str | None) -> pd.DataFrame:
        """A row for each domain that may be one, and why."""
        nodes, units, kind = self._nodes, self._nodes.original.sections, "section"
        usual = (key for key in keys.PATIENTS if key in obs and obs[key].notna().all())
        if patient_key := patient_key or next(usual, None):
            units, kind = read_groups(obs, "patient_key", patient_key), "patient"
        sample = nodes.tiling.sample(MAX_CHECKED_SPOTS)
        return findings(
            *followed(nodes.tissue, nodes.smoothing.graph, sample, self.node_labels),
            *confined(self._rule.labels(self._logits), units, kind),
        )
