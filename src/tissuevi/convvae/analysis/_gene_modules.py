"""Group genes by the part of the tissue that they rise in.

One strong contrast, such as grey against white matter, dominates every correlation between genes.
So the patterns that genes share are first turned until each is confined to a part of the tissue,
and a gene then joins the part that it follows best.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from tissuevi.data import membership, split_counts

from ._shared_patterns import Residuals, shared_patterns
from ._significance import FDR

MAX_MODULES, MIN_MODULE_SIZE = 20, 3
# Parts that correlate this well are one.
SAME_PATTERN = 0.9
# A part stays if its genes would fit this much worse without it, summed over sure genes.
MIN_GAIN = 0.2
# A gene whose pattern has this z-score is half sure of its direction.
SURE = 8.0
N_LEADING, N_AVERAGED = 20, 200


class Grouping(NamedTuple):
    """Each gene's module, from 0 by size or -1, and its strength. Each module's reproducibility."""

    codes: np.ndarray
    strengths: np.ndarray
    reproducibility: list[float]


@dataclass
class GeneModules:
    """Each module's genes and their strengths, the strongest first, and its reproducibility.

    Its score is smoothed `n_blurs` times. A model of format 1 has the `genes` alone.
    """

    genes: dict[str, list[str]]
    strengths: dict[str, list[float]] | None
    reproducibility: list[float] | None
    n_blurs: int = 2

    @classmethod
    def of(cls, found: Grouping, names: pd.Index) -> Self:
        """Under the genes' `names`."""
        order = np.argsort(-found.strengths, kind="stable")
        members = {str(n): order[found.codes[order] == n] for n in range(found.codes.max() + 1)}
        genes = {name: names[own].tolist() for name, own in members.items()}
        strengths = {name: found.strengths[own].tolist() for name, own in members.items()}
        return cls(genes, strengths, found.reproducibility)

    def table(self) -> pd.DataFrame:
        """A row for each gene that has a module."""
        rows = [
            (name, gene, self.strengths[name][rank] if self.strengths else np.nan)
            for name, genes in self.genes.items()
            for rank, gene in enumerate(genes)
        ]
        table = pd.DataFrame(rows, columns=["module", "gene", "strength"])
        kinds = {"module": pd.CategoricalDtype(pd.Index(self.genes, dtype=str)), "strength": float}
        return table.astype(kinds)

    def scored(self, name: str, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of a module's genes, with these `totals`, make its score, and their weights."""
        if self.strengths is None:
            ranks = np.linspace(0, len(totals) - 1, min(len(totals), N_AVERAGED)).round()
            return np.argsort(totals, kind="stable")[ranks.astype(int)], np.ones(len(ranks))
        weights = np.array(self.strengths[name][:N_LEADING]) ** 4 + 1e-12
        return np.arange(len(weights)), weights


def _confined_parts(patterns: np.ndarray) -> np.ndarray:
    """Parts × patterns: the rotation of the orthonormal `patterns` that has the highest peaks."""
    patterns = patterns * np.sqrt(len(patterns))
    rotation = np.diag(np.where((patterns**3).sum(axis=0) < 0, -1, 1)).astype(patterns.dtype)
    for _ in range(60):
        left, _, right = np.linalg.svd(patterns.T @ (patterns @ rotation).clip(0, 4) ** 2)
        rotation = left @ right
    return rotation.T


def _sureness(z_scores: np.ndarray) -> np.ndarray:
    squares = np.square(z_scores).sum(axis=1)
    return squares / (squares + SURE**2)


def _pruned(parts: np.ndarray, directions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Without the parts that few genes follow, or that another can stand in for."""
    while len(parts) > 1:
        fits = directions @ parts.T
        labels, (second, best) = fits.argmax(axis=1), np.partition(fits, -2)[:, -2:].T
        gains = np.bincount(labels, weights * (best - second), len(parts))
        sizes, likeness = np.bincount(labels, minlength=len(parts)), np.triu(parts @ parts.T, k=1)
        if sizes.min() < MIN_MODULE_SIZE:
            gone = sizes.argmin()
        elif likeness.max() > SAME_PATTERN:
            gone = min(np.unravel_index(likeness.argmax(), likeness.shape), key=gains.__getitem__)
        elif len(parts) > MAX_MODULES or gains.min() < MIN_GAIN:
            gone = gains.argmin()
        else:
            break
        parts = np.delete(parts, gone, axis=0)
    return parts


def _grouped(
    z_scores: np.ndarray, patterns: np.ndarray, n_modules: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's module, and each module's direction among the `patterns`."""
    directions, weights = normalize(z_scores), _sureness(z_scores) ** 2 + 1e-9

    def centres(labels: np.ndarray) -> np.ndarray:
        return normalize(membership(labels) @ (directions * weights[:, None]))

    if n_modules is not None:
        labels = KMeans(n_modules, n_init=10, random_state=0).fit_predict(directions, None, weights)
        return labels, centres(labels)
    parts = _confined_parts(patterns)
    # Genes may also fall in a part.
    parts = _pruned(np.concatenate([parts, -parts]), directions, weights)
    parts = _pruned(centres((directions @ parts.T).argmax(axis=1)), directions, weights)
    return (directions @ parts.T).argmax(axis=1), parts


def _followers(z_scores: np.ndarray, levels: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """The module of each gene that is too faint for the general test but follows one, or -1."""
    # Where strong genes rise, the share of every flat gene falls. That is no pattern.
    common = np.outer(levels, levels @ z_scores / max(levels @ levels, 1e-9))
    along = np.minimum(z_scores @ parts.T, (z_scores - common) @ parts.T)
    pvalues = (len(parts) * stats.norm.sf(along.max(axis=1))).clip(max=1)
    return np.where(stats.false_discovery_control(pvalues) <= FDR, along.argmax(axis=1), -1)


def _overlaps(labels: np.ndarray, again: np.ndarray, weights: np.ndarray, n: int) -> np.ndarray:
    """Each module's Dice overlap with the module of `again` that is most like it."""
    shared = sparse.coo_array((weights, (labels, again)), (n, again.max() + 1)).toarray()
    return (2 * shared / (shared.sum(axis=1)[:, None] + shared.sum(axis=0) + 1e-12)).max(axis=1)


def group_genes(
    residuals: Residuals, patterned: np.ndarray, others: np.ndarray, n_modules: int | None
) -> Grouping:
    """Group the `patterned` genes, the surest first, and let the `others` join them."""
    codes = np.full(len(residuals), -1)
    if not len(patterned):
        return Grouping(codes, codes * np.nan, [])
    leading = residuals[patterned[: residuals.n_affordable]]
    patterns = shared_patterns(leading, min_patterns=n_modules or 1)
    z_scores = residuals.z_scores(patterns)
    codes[patterned], parts = _grouped(z_scores[patterned], patterns, n_modules)
    if len(others):
        codes[others] = _followers(z_scores[others], residuals.levels()[others], parts)
    fits = (normalize(z_scores) * parts[codes]).sum(axis=1).clip(0, 1)
    strengths = np.where(codes < 0, np.nan, fits * _sureness(z_scores))

    overlaps, tested = [], patterned[: len(leading)]
    for half in split_counts(leading.counts, 0.5, np.random.default_rng(0)):
        own = shared_patterns(part := leading.with_counts(half), n_patterns=patterns.shape[1])
        again, _ = _grouped(part.z_scores(own), own, n_modules and min(n_modules, len(part)))
        overlaps.append(_overlaps(codes[tested], again, strengths[tested] ** 2, len(parts)))
    sizes = np.bincount(codes[codes >= 0], minlength=len(parts))
    order = np.argsort(-sizes, kind="stable")
    kept = np.min(overlaps, axis=0)[order[: np.count_nonzero(sizes)]]
    return Grouping(np.append(np.argsort(order), -1)[codes], strengths, kept.tolist())
