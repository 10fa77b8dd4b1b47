"""Test whether a group of spots has more of each gene than the other spots of its sections."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse, stats

from tissuevi.data import DataType, membership

# Genes with this many counts on both sides, if there are this many, set the level of "no change".
MIN_GAUGE_COUNTS, MIN_GAUGE_GENES = 10, 20


class Contrast(NamedTuple):
    """Groups × genes, all of which add up over sections.

    `inside` and `outside` are the two sides' sums, each scaled so that both have the mean
    `expected` if the gene does not differ. `variance` and `third` are the cumulants of their
    difference then, and `weight` is how much the comparison can tell.
    """

    inside: np.ndarray
    outside: np.ndarray
    expected: np.ndarray
    variance: np.ndarray
    third: np.ndarray
    weight: np.ndarray


class Sums(NamedTuple):
    """All that the test needs of some spots. It adds up over any blocks of them.

    `counts` and `n_expressing` are groups × genes, `depths` has each group's sums of the depth's
    powers 0 to 3, and `powers` are each gene's sums of x·d, x·d², x², x²·d and x³.
    """

    counts: np.ndarray
    n_expressing: np.ndarray
    depths: np.ndarray
    powers: np.ndarray

    @classmethod
    def of(
        cls, values: sparse.csr_array, labels: np.ndarray, n_groups: int, data_type: DataType
    ) -> Self:
        """Of one block."""
        x, ones = values.data.astype(float), np.ones(len(labels))
        depth = ones if data_type == "normalized" else values @ np.ones(values.shape[1])

        def summed(weights: list[np.ndarray], entries: np.ndarray) -> np.ndarray:
            return np.array(weights) @ sparse.csr_array(
                (entries, values.indices, values.indptr), values.shape
            )

        cells = np.repeat(labels * values.shape[1], np.diff(values.indptr)) + values.indices
        counts, n_expressing = (
            np.bincount(cells, each, n_groups * values.shape[1]).reshape(n_groups, -1)
            for each in (x, x > 0)
        )
        depths = membership(labels, n_groups) @ np.vander(depth, 4, increasing=True)
        powers = (
            summed([depth, depth**2], x),
            summed([ones, depth], x * x),
            summed([ones], x * x * x),
        )
        return cls(counts, n_expressing, depths, np.vstack(powers))

    def plus(self, other: Self) -> Self:
        """Of the spots of both."""
        return type(self)(*map(np.add, self, other, strict=True))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each gene's summed squared and cubed deviations from a fixed share of the depth."""
        (xd, xdd, xx, xxd, xxx), (_, d, dd, ddd) = self.powers, self.depths.sum(axis=0)
        rate = self.counts.sum(axis=0) / d
        return (
            xx - 2 * rate * xd + rate**2 * dd,
            xxx - 3 * rate * xxd + 3 * rate**2 * xdd - rate**3 * ddd,
        )


def _unchanged_share(sums: np.ndarray, totals: np.ndarray, share: float) -> float:
    """A group's share of a typical gene. Strong markers inflate its `share` of all counts."""
    is_gauge = totals * min(share, 1 - share) >= MIN_GAUGE_COUNTS
    if is_gauge.sum() < MIN_GAUGE_GENES:
        return share
    # Of two readings of "no change", take the one under which less is a marker.
    return max(float(np.median(sums[is_gauge] / totals[is_gauge])), share)


def contrast(found: Sums, data_type: DataType) -> Contrast:
    """Each group against the rest. Noise is Poisson's for counts, plus what a gene shows more."""
    sums, totals, depth = found.counts, found.counts.sum(axis=0), found.depths[:, 1]
    # The groups' shares of the spots' sampling noise, and of the two cumulants beyond it.
    by_power = np.hsplit(found.depths[:, 1:] / found.depths[:, 1:].sum(axis=0), 3)
    share = by_power[0]
    if data_type == "counts":
        pairs = zip(sums, share[:, 0], strict=True)
        share = np.array([[_unchanged_share(own, totals, plain)] for own, plain in pairs])

    def cumulant(order: int, *sources: np.ndarray) -> np.ndarray:
        parts = ((1 - share) ** order * own + (-share) ** order * (1 - own) for own in by_power)
        return np.sum([part * each for part, each in zip(parts, sources, strict=False)], axis=0)

    second, third = found.moments()
    sampling = totals * (data_type == "counts")
    spread = (second - sampling).clip(min=0)
    mixed = 3 * spread * (data_type == "counts")
    weight = share * (1 - share) * depth.sum()
    return Contrast(
        inside=(1 - share) * sums,
        outside=share * (totals - sums),
        expected=weight * totals / depth.sum(),
        variance=cumulant(2, sampling, spread),
        third=cumulant(3, sampling, mixed, (third - sampling - mixed).clip(min=0)),
        weight=weight,
    )


def joined(sections: Iterable[Contrast], data_type: DataType) -> Contrast:
    """The sum. Its variance is at least that between sections, so that one alone proves nothing."""
    total: list = [0.0] * 9
    for each in sections:
        difference = each.inside - each.outside
        size = each.weight if data_type == "normalized" else each.expected
        terms = (*each, difference**2, difference * size, size**2)
        total = [so_far + term for so_far, term in zip(total, terms, strict=True)]
    *fields, squares, products, sizes = map(np.asarray, total)
    whole = Contrast(*fields)
    size = (whole.weight if data_type == "normalized" else whole.expected) + 1e-300
    effect, unevenness = (whole.inside - whole.outside) / size, sizes / (size**2 + 1e-300)
    between = (squares - 2 * effect * products + effect**2 * sizes) / (1 - unevenness).clip(1e-3)
    return whole._replace(variance=np.maximum(whole.variance, between))


def enrichment(found: Contrast, data_type: DataType) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Log2 fold changes, normal scores and one-sided p-values, from a Gamma with the cumulants."""
    difference, deviation = found.inside - found.outside, np.sqrt(found.variance + 1e-100)
    skewness = (found.third / deviation**3).clip(0, 1e3)
    step = 0.5 if data_type == "counts" else 0
    pvalues = stats.pearson3.sf((difference - step) / deviation, skewness)
    pvalues = np.where(found.variance > 0, pvalues, 1)
    plain = np.where(found.variance > 0, difference / deviation, 0)
    scores = np.where(difference > 0, stats.norm.isf(pvalues).clip(0, plain.clip(min=0)), plain)
    if data_type == "normalized":
        return difference / (found.weight + 1e-100) / np.log(2), scores, pvalues
    # Half a count at the gene's own level keeps the ratio finite where one side has none.
    prior = step * found.expected / (found.expected + 1) + 1e-3 * found.expected + 1e-100
    return np.log2((found.inside + prior) / (found.outside + prior)), scores, pvalues
