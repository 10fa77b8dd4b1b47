"""The stored rule that turns an embedding into domains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from tissuevi._checks import check_key
from tissuevi._sparse import SparseMatrix

from ._kmeans import principal_axes

PENALTY = 1e-4
# Directions with less than this share of the largest spread are not whitened fully.
WHITENING_FLOOR = 0.02


def diffused(embedding: Tensor, diffusion: sparse.csr_array, steps: Sequence[int]) -> list[Tensor]:
    """The embedding after each of the ascending numbers of smoothing `steps`."""
    step, views = SparseMatrix.from_scipy(diffusion), []
    for n_more in np.diff(steps, prepend=0):
        for _ in range(n_more):
            embedding = step @ embedding
        views.append(embedding)
    return views


def logistic_regression(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The slopes and intercepts of a lightly penalised multinomial fit."""
    mean, axes, spread = principal_axes(features, features.shape[1])
    whitening = axes / spread.hypot(WHITENING_FLOOR * spread[0])
    design = F.pad((features - mean) @ whitening, (0, 1), value=1.0).T.contiguous()
    sizes = labels.bincount()
    # Small domains weigh more per spot, or the penalty would erase them.
    emphasis = (sizes.float().mean() / sizes).sqrt().clamp(min=1)[labels] / len(labels)
    targets = F.one_hot(labels).T * emphasis
    weights = torch.zeros(len(sizes), len(design))
    optimizer = torch.optim.LBFGS([weights], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        log_odds = (weights @ design).log_softmax(dim=0).clamp(min=-30)
        weights.grad = (log_odds.exp() * emphasis - targets) @ design.T + PENALTY * weights
        return PENALTY / 2 * weights.square().sum() - (targets * log_odds).sum()

    optimizer.step(loss)
    slopes = whitening @ weights[:, :-1].T
    return slopes, weights[:, -1] - mean @ slopes


@dataclass
class DomainClassifier:
    """A linear classifier over the embedding at several smoothing scales.

    `names` has one entry per class. Classes with the same name form one domain.
    """

    steps: list[int]
    slopes: np.ndarray
    intercepts: np.ndarray
    names: list[str]

    def _class_probabilities(
        self, embedding: np.ndarray, diffusion: sparse.csr_array
    ) -> np.ndarray:
        features = torch.cat(diffused(torch.tensor(embedding), diffusion, self.steps), dim=1)
        logits = features.double() @ torch.tensor(self.slopes) + torch.tensor(self.intercepts)
        return logits.softmax(dim=1).numpy()

    def classify(
        self, embedding: np.ndarray, diffusion: sparse.csr_array
    ) -> tuple[pd.Categorical, np.ndarray]:
        """Each spot's domain, and its probability for each of that result's categories."""
        probabilities = self._class_probabilities(embedding, diffusion)
        domain_of, domains = pd.factorize(pd.Index(self.names))
        labels = pd.Categorical.from_codes(domain_of[probabilities.argmax(axis=1)], domains)
        return labels, probabilities @ np.eye(len(domains))[domain_of]

    def numbered_by_size(self, embedding: np.ndarray, diffusion: sparse.csr_array) -> Self:
        """With the classes that win any spot named 0, 1, … from the largest down."""
        sizes = np.bincount(self._class_probabilities(embedding, diffusion).argmax(axis=1))
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        names = [str(number) for number in range(len(order))]
        return type(self)(self.steps, self.slopes[:, order], self.intercepts[order], names)

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With domains renamed; those that get the same name merge."""
        new_name = {str(old): str(new) for old, new in names.items()}
        for old in new_name:
            check_key("domain", old, dict.fromkeys(self.names), "the model's domains")
        return replace(self, names=[new_name.get(name, name) for name in self.names])
