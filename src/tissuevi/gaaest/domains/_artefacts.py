"""Find domains that may be artefacts, and say so in plain words."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.optimize import nnls

from tissuevi.data import Groups, Tissue, members, membership
from tissuevi.spatial import among, neighbor_mean, with_halo

COLUMNS = {"domain": str, "check": str, "value": float, "message": str}
# The chance that a spot of the domain lies above, or below, another spot of its section.
FOLLOWS = 0.9
# A domain with less than this typical log fold change over any mix of the others has no genes of
# its own.
OWN_GENES = 0.12
IN_ONE_PATIENT, MAX_PATIENT_SHARE = 0.95, 0.7
_MIN_SPOTS, _N_EDGE_STEPS = 10, 8
_MITOCHONDRIAL = r"(?i)^mt[-.:]"
_FOLLOWED = {
    "depth": ("low sequencing depth", "high sequencing depth"),
    "mitochondria": ("a low mitochondrial share", "a high mitochondrial share"),
    "edge": (None, "the tissue's edge"),
}


def _nearness_to_edge(
    coordinates: np.ndarray, graph: sparse.csr_array, spots: np.ndarray
) -> np.ndarray:
    """How far smoothing draws the `spots` inwards, in steps between their neighbours."""
    reached = with_halo(graph, spots, _N_EDGE_STEPS)
    step, coordinates = neighbor_mean(among(graph, reached)), coordinates[reached]
    moved = coordinates
    rows = np.repeat(np.arange(len(coordinates)), np.diff(step.indptr))
    lengths = np.linalg.norm(coordinates[rows] - coordinates[step.indices], axis=1)
    for _ in range(_N_EDGE_STEPS):
        moved = step @ moved
    steps = np.bincount(rows, step.data * lengths, len(reached)) + 1e-12
    return (np.linalg.norm(moved - coordinates, axis=1) / steps)[np.searchsorted(reached, spots)]


def _chance_above(values: np.ndarray, labels: np.ndarray, sections: np.ndarray) -> np.ndarray:
    """For each domain, the chance that a spot of it has more than another of its section."""
    wins, n_pairs = np.zeros((2, labels.max() + 1))
    for spots in members(sections):
        sizes = np.bincount(labels[spots], minlength=len(wins))
        wins += np.bincount(labels[spots], stats.rankdata(values[spots]), len(wins))
        wins -= sizes * (sizes + 1) / 2
        n_pairs += sizes * (len(spots) - sizes)
    return (wins + _MIN_SPOTS) / (n_pairs + 2 * _MIN_SPOTS)


def _own_change(sums: np.ndarray, domain: int) -> float:
    """The typical log fold change of a domain's counts over the nearest mix of the others'."""
    totals, level = sums.sum(axis=1).clip(min=1), sums.sum(axis=0) / max(sums.sum(), 1) + 1e-12
    profiles = sums / totals[:, None] / np.sqrt(level)
    others = np.arange(len(sums)) != domain
    weights, distance = nnls(profiles[others].T, profiles[domain])
    noise = (sums / totals[:, None] ** 2 / level).sum(axis=1)
    return float(np.sqrt(max(distance**2 - noise[domain] - weights**2 @ noise[others], 0)))


def followed(
    tissue: Tissue, graph: sparse.csr_array, sample: np.ndarray, labels: pd.Categorical
) -> Iterator[tuple]:
    """The domains that follow a technical measure, judged on a `sample` of the spots."""
    expression, codes = tissue.modalities[0], labels.codes[sample].astype(np.intp)
    if expression.data_type == "normalized" or len(np.unique(codes)) < 2:
        return
    counts = expression.rows(sample)
    is_mitochondrial = expression.var.index.astype(str).str.contains(_MITOCHONDRIAL)
    depth = counts.sum(axis=1)
    measures = {
        "depth": depth,
        "mitochondria": counts @ is_mitochondrial.astype(np.float32) / (depth + 1e-9),
        "edge": _nearness_to_edge(tissue.coordinates, graph, sample),
    }
    sums = (membership(codes) @ counts).toarray()[:, ~is_mitochondrial].astype(float)
    for check, values in measures.items():
        for domain, chance in enumerate(
            _chance_above(values, codes, tissue.sections.codes[sample])
        ):
            strength, what = max(chance, 1 - chance), _FOLLOWED[check][int(chance > 0.5)]
            if what and strength >= FOLLOWS and _own_change(sums, domain) < OWN_GENES:
                name = labels.categories[domain]
                yield name, check, strength, f"Domain {name!r} follows {what} and little else."


def confined(labels: pd.Categorical, units: Groups, kind: str) -> Iterator[tuple]:
    """The domains that lie in one of the `units`, which are patients or sections by `kind`."""
    unit_shares = np.bincount(units.codes) / len(units.codes)
    # Two sections are mostly a case and its control, and meant to differ.
    if kind == "section" and len(units.names) < 3:
        return
    for spots in members(labels.codes):
        shares = np.bincount(units.codes[spots]) / len(spots)
        if shares.max() >= IN_ONE_PATIENT and unit_shares[shares.argmax()] <= MAX_PATIENT_SHARE:
            name, unit = labels[spots[0]], units.names[shares.argmax()]
            yield name, kind, shares.max(), f"Domain {name!r} lies in one {kind} only: {unit!r}."


def findings(*rows: tuple) -> pd.DataFrame:
    """The table of what the checks have found."""
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)
