"""A weighted logistic regression. scikit-learn's takes as long as all the mixtures."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tissuevi.linalg import principal_axes

PENALTY = 1e-4
# Directions with less than this share of the largest spread are not whitened fully. A rule that
# leans on them fits its own section no better, and new sections worse.
WHITENING_FLOOR = 0.3


def logistic_regression(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The slopes and intercepts of a lightly penalised multinomial fit."""
    mean, axes, spread = principal_axes(features, features.shape[1])
    whitening = axes / spread.hypot(WHITENING_FLOOR * spread[0])
    design = F.pad((features - mean) @ whitening, (0, 1), value=1.0).T.contiguous()
    sizes = labels.bincount()
    # Small domains weigh more per spot, or the penalty would erase them.
    emphasis = (sizes.float().mean() / sizes).sqrt().clamp(min=1)[labels] / len(labels)
    targets = F.one_hot(labels).T * emphasis
    weights = design.new_zeros(len(sizes), len(design))
    optimizer = torch.optim.LBFGS([weights], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        log_odds = (weights @ design).log_softmax(dim=0).clamp(min=-30)
        weights.grad = (log_odds.exp() * emphasis - targets) @ design.T + PENALTY * weights
        return PENALTY / 2 * weights.square().sum() - (targets * log_odds).sum()

    optimizer.step(loss)
    slopes = whitening @ weights[:, :-1].T
    return slopes, weights[:, -1] - mean @ slopes
