"""Tell biology that runs through a whole batch from a technical effect, where the data can.

A batch that shows the same structures as the others is anchored by them. One that does not, such
as a biopsy that is all tumour, could be slid onto any domain.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from tissuevi.data import preview

_N_ABUNDANCE_CLASSES, _GENES_PER_CLASS = 10, 30


@dataclass(frozen=True)
class Plausibility:
    """The limits of what counts as technical."""

    # How alike a batch's variation must be to that of the others, in direction and in strength.
    min_anchor: float = 0.2
    # The standard deviation of the genes' log changes, where no other batches give one.
    usual_spread: float = 0.5
    # That of a new section which is another kind of tissue, with an anchor and without.
    foreign_spread: float = 1.0
    loose_foreign_spread: float = 0.7
    # Changes of so many standard deviations are biology if they hold this share of all change.
    n_deviations: float = 3
    biological_share: float = 0.85
    # A gene's change is judged if its values add up to this much in the batch.
    min_seen: float = 20

    def is_anchored(self, own: np.ndarray, others: np.ndarray) -> bool:
        """Whether a batch varies in space as the `others` do. Both are covariance matrices."""
        return bool(np.sum(own * others) > self.min_anchor * max(np.sum(own**2), np.sum(others**2)))

    def biology(self, change: np.ndarray, usual_spread: float) -> np.ndarray:
        """The part of a batch's `change` that no technical effect explains, or zeros.

        That is a change that lies in few genes, or goes far beyond the `usual_spread`. Genes that
        cannot be judged have NaN.
        """
        if len(judged := change[~np.isnan(change)]) < _GENES_PER_CLASS:
            return np.zeros_like(change)
        spread = min(stats.median_abs_deviation(judged, scale="normal"), usual_spread)
        beyond = np.where(np.abs(change) > self.n_deviations * spread, change, 0)
        return beyond * (beyond @ beyond > self.biological_share * (judged @ judged))


def detrended(changes: np.ndarray, abundance: np.ndarray) -> np.ndarray:
    """Batches × genes, less what genes of like abundance share: that is how depth shows."""
    n_classes = np.clip(len(abundance) // _GENES_PER_CLASS, 1, _N_ABUNDANCE_CLASSES)
    classes = abundance.argsort(kind="stable").argsort() * n_classes // len(abundance)
    return changes - pd.DataFrame(changes.T).groupby(classes).transform("median").to_numpy().T


def warn_of_doubts(names: Sequence[str], is_apart: np.ndarray, is_doubtful: np.ndarray) -> None:
    """Name the batches that were kept apart, and those whose correction may have hidden biology."""
    findings = {
        "differs from the other tissue throughout, unlike a batch effect. The difference is kept": (
            is_apart
        ),
        "differs from the other tissue throughout, and the data cannot tell whether by batch or by "
        "biology, as in a section that is all tumour. The difference is removed, so compare the "
        "counts before you trust its labels": is_doubtful & ~is_apart,
    }
    for finding, applies in findings.items():
        if len(named := np.array(names)[applies]):
            who = "Each of the sections" if len(named) > 1 else "The section"
            who = f"{who} {preview(named)}" if named[0] else who
            warnings.warn(f"{who} {finding}.", stacklevel=2)
