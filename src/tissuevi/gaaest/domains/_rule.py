"""The stored rule that turns an embedding into domains."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from tissuevi.spatial import Smoothing

from ._repeats import Repeats


@dataclass
class DomainRule:
    """A linear classifier over the embedding at several smoothing scales.

    The embedding is that in which a spot has `self_weight` beside each neighbour's 1.
    `names` has one entry per class. Classes with the same name form one domain. Without
    `repeats`, the probabilities are those of the classifier itself. A class that was split has a
    rule of its own among the `children`, and its name no longer counts.
    """

    self_weight: float
    steps: list[float]
    slopes: np.ndarray
    intercepts: np.ndarray
    names: list[str]
    repeats: Repeats | None
    children: list[DomainRule | None]

    @classmethod
    def undivided(cls, n_dimensions: int, self_weight: float) -> Self:
        """With one domain for all."""
        return cls(self_weight, [0], np.zeros((n_dimensions, 1)), np.zeros(1), ["0"], None, [None])

    def _own_logits(self, embedding: Tensor, smoothing: Smoothing) -> np.ndarray:
        per_scale = torch.tensor(self.slopes).to(embedding).split(embedding.shape[1])
        logits = embedding.new_zeros(len(embedding), len(self.names))
        # Horner's rule: the few classes are diffused instead of the wider embedding.
        for slopes, n_steps in zip(per_scale[::-1], np.diff([0, *self.steps])[::-1], strict=True):
            logits = smoothing(logits.addmm_(embedding, slopes), n_steps)
        return logits.cpu().numpy() + self.intercepts

    def _tree(self) -> list[DomainRule]:
        return [self, *(rule for child in filter(None, self.children) for rule in child._tree())]

    def logits(self, embedding: Tensor, smoothing: Smoothing) -> np.ndarray:
        """Spots × classes, those of the children after the rule's own."""
        return np.hstack([rule._own_logits(embedding, smoothing) for rule in self._tree()])

    def _branches(self, logits: np.ndarray) -> Iterator[tuple[DomainRule | None, np.ndarray]]:
        """Each class's child, and the logits from that child's on."""
        start = len(self.names)
        for child in self.children:
            yield child, logits[:, start:]
            start += sum(len(rule.names) for rule in child._tree()) if child else 0

    def _leaves(self) -> list[str]:
        pairs = zip(self.names, self.children, strict=True)
        return [leaf for name, child in pairs for leaf in (child._leaves() if child else [name])]

    @property
    def domains(self) -> pd.Index:
        """The names that spots can get."""
        return pd.Index(self._leaves()).unique()

    def _leaf_chances(self, logits: np.ndarray) -> np.ndarray:
        own = logits[:, : len(self.names)]
        chances = self.repeats.chances(own) if self.repeats else special.softmax(own, axis=1)
        if not any(self.children):
            return chances
        within = (
            child._leaf_chances(rest) if child else 1 for child, rest in self._branches(logits)
        )
        return np.hstack(
            list(map(np.multiply, np.hsplit(chances, len(self.names)), within, strict=True))
        )

    def _leaf(self, logits: np.ndarray) -> np.ndarray:
        classes = logits[:, : len(self.names)].argmax(axis=1)
        sizes = [len(child._leaves()) if child else 1 for child in self.children]
        leaves = np.cumsum([0, *sizes])[classes]
        for number, (child, rest) in enumerate(self._branches(logits)):
            if child is not None:
                leaves[classes == number] += child._leaf(rest[classes == number])
        return leaves

    def probabilities(self, logits: np.ndarray) -> pd.DataFrame:
        """Spots × domains."""
        merging = np.eye(len(self.domains))[self.domains.get_indexer(self._leaves())]
        return pd.DataFrame(self._leaf_chances(logits) @ merging, columns=self.domains, copy=False)

    def labels(self, logits: np.ndarray) -> pd.Categorical:
        """By the likeliest class at each level, so that no merge or split moves a border."""
        domain_of = self.domains.get_indexer(self._leaves())
        return pd.Categorical.from_codes(domain_of[self._leaf(logits)], self.domains)

    def numbered_by_size(self, logits: np.ndarray, prefix: str = "") -> Self:
        """A rule without children, with the classes that win a spot numbered from the largest."""
        sizes = np.bincount(logits.argmax(axis=1))
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        return replace(
            self,
            slopes=self.slopes[:, order],
            intercepts=self.intercepts[order],
            names=[f"{prefix}{number}" for number in range(len(order))],
            repeats=self.repeats and self.repeats.only(order),
            children=[None] * len(order),
        )

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With domains renamed; those that get the same name merge."""
        children = [child and child.renamed(names) for child in self.children]
        return replace(
            self, names=[names.get(name, name) for name in self.names], children=children
        )

    def split(self, domain: str, rule: DomainRule) -> Self:
        """With `rule` dividing the `domain`."""
        children = [
            child.split(domain, rule) if child else rule if name == domain else None
            for name, child in zip(self.names, self.children, strict=True)
        ]
        return replace(self, children=children)
