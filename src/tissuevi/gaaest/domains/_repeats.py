"""The chance that a repeat of the analysis puts a spot in each domain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

TEMPERATURES = np.geomspace(1, 8, 7)
MAX_SPOTS = 4000


def _matched(labels: Tensor, other: Tensor, n_domains: int) -> Tensor:
    """The `other` labels as one-hot rows, in the one-to-one match that keeps most spots."""
    size = max(n_domains, int(other.max()) + 1)
    table = (other * size + labels).bincount(minlength=size**2).view(size, size)
    match = torch.tensor(linear_sum_assignment(table.cpu(), maximize=True)[1]).to(other)
    return F.one_hot(match[other], size)[:, :n_domains].float()


@dataclass
class Repeats:
    """A repeat shifts the borders, by the `temperature`, and may divide the tissue otherwise.

    Row `i` of `confusion` is where it puts the spots that lie well inside domain `i`.
    """

    temperature: float
    confusion: np.ndarray

    @classmethod
    def by_chance(cls, n_domains: int) -> Self:
        """Where the domains mean nothing."""
        return cls(1.0, np.full((n_domains, n_domains), 1 / n_domains))

    @classmethod
    def fit(cls, logits: Tensor, others: Sequence[Tensor]) -> Self:
        """To the `others`, which are further labellings of the same spots."""
        spots, n_domains = slice(None, None, -(-len(logits) // MAX_SPOTS)), logits.shape[1]
        logits = logits[spots].float()
        labels = logits.argmax(dim=1)
        shares = torch.stack([_matched(labels, each[spots], n_domains) for each in others]).mean(0)
        shares += (1 - shares.sum(dim=1, keepdim=True)) / n_domains
        temperatures = torch.tensor(TEMPERATURES).to(logits)[:, None, None]
        own = (logits / temperatures).softmax(dim=2).clamp(min=1e-12)
        confusion = (torch.eye(n_domains).to(own) + 0.3 / n_domains).expand(len(own), -1, -1)
        for _ in range(15):
            confusion = confusion * (own.mT @ (shares / (own @ confusion))) + 1e-9
            confusion = confusion / confusion.sum(dim=2, keepdim=True)
        best = int((shares * (own @ confusion).log()).sum(dim=(1, 2)).argmax())
        return cls(float(TEMPERATURES[best]), confusion[best].double().cpu().numpy())

    def only(self, classes: np.ndarray) -> Self:
        """With just these domains, in their order."""
        confusion = self.confusion[np.ix_(classes, classes)]
        return type(self)(self.temperature, confusion / confusion.sum(axis=1, keepdims=True))

    def chances(self, logits: np.ndarray) -> np.ndarray:
        """Spots × domains. A spot's own domain stays its likeliest."""
        n_domains, spots = logits.shape[1], np.arange(len(logits))
        chances = torch.tensor(logits / self.temperature).softmax(dim=1).numpy() @ self.confusion
        own = logits.argmax(axis=1)
        lead = np.maximum(chances[spots, own], min(1 / n_domains + 1e-3, 1))
        # The others share the rest, evened out just enough that none overtakes.
        chances[spots, own] = 0
        chances *= ((1 - lead) / (chances.sum(axis=1) + 1e-300))[:, None]
        even, highest = (1 - lead) / max(n_domains - 1, 1), chances.max(axis=1)
        kept = ((lead - 1e-4 - even) / (highest - even + 1e-300)).clip(0, 1)
        chances *= kept[:, None]
        chances += ((1 - kept) * even)[:, None]
        chances[spots, own] = lead
        return chances
