"""Find domains in an embedded tissue, keep them as a rule, and apply that to any tissue."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import normalized_mutual_info_score
from sklearn.preprocessing import normalize
from torch import Tensor

from tissuevi.base import Stage
from tissuevi.data import Tissue, keys, read_groups
from tissuevi.gaaest.preprocessing import GraphInputs, Preprocessor, check_smoothing
from tissuevi.linalg import SparseMatrix
from tissuevi.spatial import has_structure

from ._artefacts import confined, findings, followed
from ._methods import check_request
from ._repeats import Repeats
from ._rule import DomainRule
from ._search import DomainSearch

# Above this many spots, clusters are fitted, counted and checked on small patches.
MAX_CLUSTERED_SPOTS, MAX_PROBED_SPOTS = 16_000, 8000
# A domain of average size must hold this many spots for each step of a measured smoothing.
SPOTS_PER_STEP = 40
MAX_SECTION_INFORMATION = 0.5
# Spots of this novelty or more get no label.
NOVEL = 0.5


class Embedded(NamedTuple):
    """A tissue's inputs, and what the earlier stages make of them.

    `embed` gives the space that is clustered, and `axes_of` the metric for some of its points.
    """

    inputs: GraphInputs
    preprocessor: Preprocessor
    embed: Callable[[GraphInputs], Tensor]
    axes_of: Callable[[Tensor], Tensor]
    seed: int


@dataclass(frozen=True)
class DomainSettings:
    """The defaults are those of the default preset."""

    method: str = "consensus"
    empty_spot_doubt: float = 0.5  # its probabilities are this far on the way to equal ones


def _warn_if_domains_follow_sections(labels: pd.Categorical, tissue: Tissue) -> None:
    if tissue.batches is not None or len(tissue.sections.names) == 1:
        return
    shared = normalized_mutual_info_score(labels.codes, tissue.sections.codes, average_method="min")
    if shared > MAX_SECTION_INFORMATION:
        warnings.warn(
            "The domains mostly follow the sections, as they do under a batch effect. Unless the "
            "sections really hold different tissue, name the batches with batch_key=.",
            stacklevel=4,
        )


def _search(tissue: Embedded, method: str, smoothing: float | None) -> DomainSearch:
    inputs, settings = tissue.inputs, tissue.preprocessor.settings
    if smoothing is not None:
        check_smoothing(smoothing)
        inputs = inputs.with_self_weight(settings.self_weight_at(smoothing))
    else:
        smoothing = settings.smoothing if method == "consensus" or settings.follows_smoothing else 0

    def scale(n_domains: int) -> float:
        measured = tissue.preprocessor.scale.smoothing
        room = 1 + measured * SPOTS_PER_STEP * n_domains / len(inputs)
        return measured / room if smoothing is None else smoothing

    embedding, nodes = tissue.embed(inputs), inputs.nodes
    sample, probes = (
        nodes.tiling.sample(size, seed=tissue.seed)
        for size in (MAX_CLUSTERED_SPOTS, MAX_PROBED_SPOTS)
    )
    own = inputs.features if isinstance(inputs.features, Tensor) else embedding
    mixing = SparseMatrix.from_scipy(normalize(inputs.graph[sample], "l1")).to(own.device)
    return DomainSearch(
        embedding,
        inputs.self_weight,
        tissue.axes_of(embedding[sample]),
        nodes.smoothing,
        sample,
        own[sample],
        mixing @ own,
        probes,
        scale,
        tissue.seed,
    )


@dataclass
class DomainAnalysis:
    """`stability` is the curve of the last automatic count."""

    settings: DomainSettings
    rule: DomainRule | None = None
    stability: pd.DataFrame | None = None

    def fitted_rule(self) -> DomainRule:
        """The rule, or an error if there is none yet."""
        if self.rule is None:
            raise RuntimeError("The model has no domains yet. Call find_domains() first.")
        return self.rule

    def find(
        self, tissue: Embedded, n_domains: int | None, method: str | None, smoothing: float | None
    ) -> pd.Categorical:
        """Cluster the tissue, keep the rule, and give the labels of its spots."""
        method, nodes = method or self.settings.method, tissue.inputs.nodes
        check_request(n_domains, method, len(tissue.inputs))
        search = _search(tissue, method, smoothing)
        if not has_structure(nodes.tissue, nodes.smoothing.graph, nodes.tiling):
            rule = self._without_structure(search, n_domains, method)
        elif n_domains is None:
            rule, self.stability = search.fit_stable_count(method, tissue.inputs.n_patterns())
        else:
            rule = search.fit(n_domains, method)
        logits = nodes.at_spots(rule.logits(search.embedding, nodes.smoothing))
        self.rule, labels = rule.numbered_by_size(logits)
        if (n_found := len(labels.categories)) < (n_domains or 0):
            warnings.warn(f"Only {n_found} of {n_domains} domains hold a spot.", stacklevel=3)
        _warn_if_domains_follow_sections(labels, nodes.original)
        return labels

    def _without_structure(
        self, search: DomainSearch, n_domains: int | None, method: str
    ) -> DomainRule:
        finding = "No spatial structure was found: spots are no more alike for lying close."
        if n_domains is None:
            warnings.warn(f"{finding} All are in one domain.", stacklevel=4)
            curve = {"stability": [1.0], "chosen": [True]}
            self.stability = pd.DataFrame(curve, pd.Index([1], name="n_domains"))
            return DomainRule.undivided(search.embedding.shape[1], search.self_weight)
        warnings.warn(f"{finding} The {n_domains} domains are arbitrary.", stacklevel=4)
        rule = search.fit(n_domains, method)
        return replace(rule, repeats=Repeats.by_chance(len(rule.names)))

    def apply(self, tissue: Embedded) -> "Assignment":
        """The stored rule's verdict on any tissue."""
        rule, inputs = self.fitted_rule(), tissue.inputs
        embedding = tissue.embed(inputs.with_self_weight(rule.self_weight))
        return Assignment(self, tissue, rule.logits(embedding, inputs.nodes.smoothing))


class Assignment:
    """The domains of one tissue's spots, from the `logits` of its nodes."""

    def __init__(self, analysis: DomainAnalysis, tissue: Embedded, logits: np.ndarray) -> None:
        self._rule, self._settings = analysis.fitted_rule(), analysis.settings
        self._tissue, self._nodes, self._node_logits = tissue, tissue.inputs.nodes, logits
        self._logits = self._nodes.at_spots(logits)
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
        doubt = np.where(self._is_novel, 1, self._settings.empty_spot_doubt * (1 - evidence))
        return table * (1 - doubt[:, None]) + doubt[:, None] / table.shape[1]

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
        sample, labels = nodes.tiling.sample(MAX_PROBED_SPOTS), self._rule.labels(self._node_logits)
        return findings(
            *followed(nodes.tissue, nodes.smoothing.graph, sample, labels),
            *confined(self._rule.labels(self._logits), units, kind),
        )


DOMAINS_STAGE = Stage(
    {
        "domains": DomainAnalysis,
        "domain_settings": DomainSettings,
        "domain_rule": DomainRule,
        "repeats": Repeats,
    }
)
