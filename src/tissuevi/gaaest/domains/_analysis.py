"""Find domains in an embedded tissue, keep them as a rule, and apply that to any tissue."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count, islice

import numpy as np
import pandas as pd
from sklearn.metrics import normalized_mutual_info_score

from tissuevi.base import Stage
from tissuevi.data import Tissue, check_count, check_key
from tissuevi.gaaest.preprocessing import Nodes, check_smoothing
from tissuevi.spatial import has_structure

from ._assignment import Assignment
from ._description import found_by, learned_from
from ._embedded import Embedded
from ._learning import Examples
from ._methods import MAX_DOMAINS, check_request
from ._repeats import Repeats
from ._rule import DomainRule
from ._search import DomainSearch

MAX_SECTION_INFORMATION = 0.5


@dataclass(frozen=True)
class DomainSettings:
    """The defaults are those of the default preset."""

    method: str = "consensus"
    empty_spot_doubt: float = 0.5  # its probabilities are this far on the way to equal ones


def _warn_if_domains_follow_sections(labels: np.ndarray, tissue: Tissue) -> None:
    if tissue.batches is not None or len(tissue.sections.names) == 1:
        return
    shared = normalized_mutual_info_score(labels, tissue.sections.codes, average_method="min")
    if shared > MAX_SECTION_INFORMATION:
        warnings.warn(
            "The domains mostly follow the sections, as they do under a batch effect. Unless the "
            "sections really hold different tissue, name the batches with batch_key=.",
            stacklevel=4,
        )


def _cluster(
    search: DomainSearch, nodes: Nodes, n_domains: int | None, method: str, floor: Callable[[], int]
) -> tuple[DomainRule, pd.DataFrame | None]:
    """The rule and, if the count is chosen here from `floor()` up, each count's stability."""
    if has_structure(nodes.tissue, nodes.smoothing.graph, search.sample):
        if n_domains is None:
            return search.fit_stable_count(method, floor())
        return search.fit(n_domains, method), None
    finding = "No spatial structure was found: spots are no more alike for lying close."
    if n_domains is None:
        warnings.warn(f"{finding} All stay in one domain.", stacklevel=4)
        curve = pd.DataFrame(
            {"stability": [1.0], "chosen": [True]}, pd.Index([1], name="n_domains")
        )
        return DomainRule.undivided(search.embedding.shape[1], search.self_weight), curve
    warnings.warn(f"{finding} The {n_domains} domains are arbitrary.", stacklevel=4)
    rule = search.fit(n_domains, method)
    return replace(rule, repeats=Repeats.by_chance(len(rule.names))), None


def _numbered(
    rule: DomainRule, logits: np.ndarray, n_asked: int | None, prefix: str = ""
) -> DomainRule:
    rule = rule.numbered_by_size(logits, prefix)
    if len(rule.names) < (n_asked or 0):
        warnings.warn(f"Only {len(rule.names)} of {n_asked} domains hold a spot.", stacklevel=4)
    return rule


@dataclass
class DomainAnalysis:
    """`stability` is the curve of the last automatic count. `steps` say how the rule came about."""

    settings: DomainSettings
    rule: DomainRule | None = None
    stability: pd.DataFrame | None = None
    steps: list[str] = field(default_factory=list)

    def fitted_rule(self) -> DomainRule:
        """The rule, or an error if there is none yet."""
        if self.rule is None:
            raise RuntimeError("The model has no domains yet. Call find_domains() first.")
        return self.rule

    def find(
        self, tissue: Embedded, n_domains: int | None, method: str | None, smoothing: float | None
    ) -> None:
        """Cluster the tissue."""
        method, preprocessor = method or self.settings.method, tissue.preprocessor
        check_request(n_domains, method, len(tissue.inputs))
        settings, self_weight = preprocessor.settings, preprocessor.scale.self_weight
        if smoothing is not None:
            check_smoothing(smoothing)
            self_weight = settings.self_weight_at(smoothing)
        else:
            smoothing = (
                settings.smoothing if method == "consensus" or settings.follows_smoothing else 0
            )
        search, nodes = tissue.search(smoothing, self_weight), tissue.inputs.nodes
        rule, curve = _cluster(search, nodes, n_domains, method, tissue.inputs.n_patterns)
        logits = nodes.at_spots(rule.logits(search.embedding, nodes.smoothing))
        self.rule = _numbered(rule, logits, n_domains)
        self.steps = [found_by(method, n_domains, len(self.rule.names), smoothing)]
        self.stability = self.stability if curve is None else curve
        _warn_if_domains_follow_sections(logits.argmax(axis=1), nodes.original)

    def learn(self, tissue: Embedded, labels: pd.Categorical, n_new: int) -> None:
        """Take the domains from the `labels` of some spots."""
        check_count("n_new", n_new, minimum=0, maximum=MAX_DOMAINS)
        nodes, preprocessor = tissue.inputs.nodes, tissue.preprocessor
        codes, used = nodes.labels_of(labels.codes), labels.categories.astype(str)
        present = np.unique(codes[codes >= 0])
        if not len(present) or not 2 <= len(present) + n_new <= min(MAX_DOMAINS, len(codes) // 2):
            raise ValueError(
                f"The labels name {len(present)} domains, and n_new is {n_new}. Label at least "
                f"one, and have 2 to {min(MAX_DOMAINS, len(codes) // 2)} in all."
            )
        examples = Examples.among(
            np.where(codes >= 0, np.searchsorted(present, codes), -1), nodes.smoothing.graph
        )
        scale = preprocessor.settings.smoothing, preprocessor.scale.self_weight
        rule = tissue.search(*scale, including=examples.nodes).learn(examples, n_new)
        new = (name for number in count(1) if (name := f"new {number}") not in used)
        self.rule, self.stability = replace(rule, names=[*used[present], *islice(new, n_new)]), None
        self.steps = [learned_from(int(np.sum(labels.codes >= 0)), len(present), n_new)]

    def split(self, tissue: Embedded, domain: str, n_domains: int | None) -> None:
        """Divide one domain by the variation within it."""
        rule, found, nodes = self.fitted_rule(), self.apply(tissue), tissue.inputs.nodes
        check_key("domain", domain, rule.domains, "the model's domains")
        within = np.flatnonzero(found.node_labels == domain)
        check_request(n_domains, "consensus", len(within))
        search = tissue.search(
            tissue.preprocessor.settings.smoothing, rule.self_weight, within=within
        )
        parts, _ = _cluster(search, nodes, n_domains, "consensus", lambda: 2)
        logits = nodes.at_spots(parts.logits(search.embedding, nodes.smoothing))
        parts = _numbered(parts, logits[found.labels == domain], n_domains, f"{domain}.")
        if len(taken := parts.domains.intersection(rule.domains)):
            raise ValueError(f"There is a domain {taken[0]!r} already. Rename it first.")
        if len(parts.names) > 1:
            self.rule, self.stability = rule.split(domain, parts), None
            self.steps = [
                *self.steps,
                f"Domain {domain} was then clustered into {len(parts.names)}.",
            ]

    def rename(self, names: Mapping[str, str]) -> None:
        """Those that get the same name merge."""
        rule, new_names = self.fitted_rule(), {str(old): str(new) for old, new in names.items()}
        for old in new_names:
            check_key("domain", old, rule.domains, "the model's domains")
        self.rule = rule.renamed(new_names)
        if (n_left := len(self.rule.domains)) < len(rule.domains):
            self.steps = [*self.steps, f"The domains were then merged by name into {n_left}."]

    def apply(self, tissue: Embedded) -> Assignment:
        """The stored rule's verdict on any tissue."""
        return Assignment(self.fitted_rule(), tissue, self.settings.empty_spot_doubt)


DOMAINS_STAGE = Stage(
    {
        "domains": DomainAnalysis,
        "domain_settings": DomainSettings,
        "domain_rule": DomainRule,
        "repeats": Repeats,
    }
)
