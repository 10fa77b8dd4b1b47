"""The stored rule that turns an embedding into domains."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tissuevi.data import check_key
from tissuevi.spatial import Smoothing

from ._repeats import Repeats


@dataclass
class DomainRule:
    """A linear classifier over the embedding at several smoothing scales.

    The embedding is that in which a spot has `self_weight` beside each neighbour's 1.
    `names` has one entry per class. Classes with the same name form one domain. Without
    `repeats`, the probabilities are those of the classifier itself.
    """

    self_weight: float
    steps: list[float]
    slopes: np.ndarray
    intercepts: np.ndarray
    names: list[str]
    repeats: Repeats | None

    @classmethod
    def undivided(cls, n_dimensions: int, self_weight: float) -> Self:
        """With one domain for all."""
        return cls(self_weight, [0], np.zeros((n_dimensions, 1)), np.zeros(1), ["0"], None)

    def logits(self, embedding: Tensor, smoothing: Smoothing) -> np.ndarray:
        """Spots × classes."""
        per_scale = torch.tensor(self.slopes).to(embedding).split(embedding.shape[1])
        logits = embedding.new_zeros(len(embedding), len(self.names))
        # Horner's rule: the few classes are diffused instead of the wider embedding.
        for slopes, n_steps in zip(per_scale[::-1], np.diff([0, *self.steps])[::-1], strict=True):
            logits = smoothing(logits.addmm_(embedding, slopes), n_steps)
        return logits.cpu().numpy() + self.intercepts

    def probabilities(self, logits: np.ndarray) -> pd.DataFrame:
        """Spots × domains."""
        domain_of, domains = pd.factorize(pd.Index(self.names))
        if self.repeats is None:
            by_class = torch.tensor(logits).softmax(dim=1).numpy()
        else:
            by_class = self.repeats.chances(logits)
        return pd.DataFrame(by_class @ np.eye(len(domains))[domain_of], columns=domains)

    def labels(self, logits: np.ndarray) -> pd.Categorical:
        """Each spot's domain: that of its most likely class, so merging moves no boundary."""
        domain_of, domains = pd.factorize(pd.Index(self.names))
        return pd.Categorical.from_codes(domain_of[logits.argmax(axis=1)], domains)

    def only(self, classes: np.ndarray) -> Self:
        """With just these classes, named 0, 1, … in their order."""
        names = [str(number) for number in range(len(classes))]
        slopes, intercepts = self.slopes[:, classes], self.intercepts[classes]
        repeats = self.repeats and self.repeats.only(classes)
        return replace(self, slopes=slopes, intercepts=intercepts, names=names, repeats=repeats)

    def numbered_by_size(self, logits: np.ndarray) -> tuple[Self, pd.Categorical]:
        """With the classes that win any spot named 0, 1, … from the largest down, and labels."""
        sizes = np.bincount(logits.argmax(axis=1))
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        numbered = self.only(order)
        return numbered, numbered.labels(logits[:, order])

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With domains renamed; those that get the same name merge."""
        new_name = {str(old): str(new) for old, new in names.items()}
        for old in new_name:
            check_key("domain", old, dict.fromkeys(self.names), "the model's domains")
        return replace(self, names=[new_name.get(name, name) for name in self.names])
