"""Find the genes that a section never measured, and that joining it to others filled with zeros."""

import warnings

import numpy as np

from ._checks import preview
from ._expression import Expression
from ._genes import gene_identifiers
from ._sections import members
from ._tissue import Tissue

# A gene is lost in a section if it has no count where this many were to be expected.
MIN_EXPECTED = 20
# Among many lost genes, so few expected counts are enough.
UNLIKELY_ZERO = 3
# More lost genes than this share are no biology.
MAX_LOST_SHARE = 0.02
# In another kind of tissue, more genes fall below this share of what was expected than to zero.
FAINT_SHARE = 0.05
MIN_JUDGED_SPOTS = 100
MIN_SHARED_GENES = 20
_N_STRIPS = 3


def _regions(tissue: Tissue) -> np.ndarray:
    """Cut each section into 3 × 3 regions with equally many spots."""
    regions = tissue.sections.codes
    for axis in tissue.coordinates.T[:2]:
        strips = np.empty_like(regions)
        for spots in members(regions):
            strips[spots[axis[spots].argsort()]] = np.arange(len(spots)) * _N_STRIPS // len(spots)
        regions = regions * _N_STRIPS + strips
    return regions


def _has_gaps(totals: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Whether a section lacks more genes than biology explains. Genes run along the last axis."""
    is_expected = expected >= MIN_EXPECTED
    n_lost = (is_expected & (totals == 0)).sum(axis=-1)
    n_faint = (is_expected & (totals > 0) & (totals < FAINT_SHARE * expected)).sum(axis=-1)
    return n_lost > np.maximum(MAX_LOST_SHARE * is_expected.sum(axis=-1), n_faint).clip(min=2)


def padded_genes(totals: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Which genes a new section never measured, from their `totals` in it.

    `lowest` is in proportion to the least that each gene has in any part of the known tissue.
    """
    if not (is_known := (totals > 0) & (lowest > 0)).any():
        return np.zeros(len(totals), dtype=bool)
    expected = lowest * np.median(totals[is_known] / lowest[is_known])
    return (totals == 0) & (expected >= UNLIKELY_ZERO) & _has_gaps(totals, expected)


def shared_genes(expression: Expression, tissue: Tissue) -> np.ndarray:
    """Which genes to use: all, unless the sections were joined on the union of their genes.

    The sign of that is genes seen all over one section and nowhere in another. A tumour's markers
    are absent from a control too, but they are seen in only a part of their own section.
    """
    n_sections, n_genes = len(tissue.sections.names), expression.shape[1]
    if n_sections == 1 or expression.holds_types:
        return np.ones(n_genes, dtype=bool)
    by_region = abs(expression.summed(_regions(tissue)))
    by_region.resize(n_sections * _N_STRIPS**2, n_genes)
    counts = by_region.toarray().reshape(n_sections, -1, n_genes)
    totals = counts.sum(axis=1)
    sizes = totals.sum(axis=1, keepdims=True)
    rates = (totals / sizes.clip(min=1e-9) * counts.all(axis=1)).max(axis=0)
    has_gaps = _has_gaps(totals, rates * sizes)
    has_gaps &= np.bincount(tissue.sections.codes) >= MIN_JUDGED_SPOTS
    is_shared = totals[has_gaps].all(axis=0)
    if has_gaps.any():
        finding = (
            f"{np.sum(~is_shared)} genes, such as "
            f"{preview(gene_identifiers(expression.var)[~is_shared][:3])}, are zero throughout "
            f"one of the sections {preview(np.array(tissue.sections.names)[has_gaps], 3)}, as "
            "after joining sections on the union of their genes."
        )
        if is_shared.sum() < MIN_SHARED_GENES:
            raise ValueError(
                f"{finding} Only {is_shared.sum()} genes are in all sections. Name the genes alike "
                "in every section, or analyse the sections apart."
            )
        warnings.warn(f"{finding} Using the {is_shared.sum()} that all have.", stacklevel=2)
    return is_shared
