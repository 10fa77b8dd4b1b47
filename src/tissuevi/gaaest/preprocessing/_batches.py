"""Estimate and remove batch effects, without erasing what only one section has.

Centring each batch would be right if all held the same domains in the same amounts. They do not,
so each batch is then moved until the places that it shares with the others coincide. The whole
batch moves as one, so a domain without a counterpart keeps its distance from the rest.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tissuevi.linalg import ShiftedSparse
from tissuevi.spatial import USUAL, Smoothing, neighbor_mean

from ._batch_biology import Plausibility, detrended, warn_of_doubts
from ._components import Components
from ._genes import Effects, GeneScaler, Logged

N_MATCHED_COMPONENTS = 20
LANDMARKS_PER_PLACE = 3
# The places of all batches together, and the fewest of one.
MAX_PLACES, MIN_PLACES = 16_000, 250
# A batch that is moved by less than this share of the tissue's variance keeps its labels anyway.
MATERIAL_SHARE = 1.0


@dataclass(frozen=True)
class Matching:
    """How a batch is sampled, matched to the landmarks and corrected."""

    max_spots: int = 8000
    patch_size: int = 256
    smoothing: int = 3
    diffusion_rate: float = USUAL.diffusion_rate
    n_places: int = 1000
    n_mutual: int = 5
    max_steps: int = 30
    max_gain: float = 8.0
    # A gene's gain counts in full once the batch would have it in far more spots than this.
    gain_prior: float = 3
    # Patients never coincide, and a slide that gains little only follows their quirks. So the share
    # of it that is taken depends on the gap that it leaves, over that of centring alone.
    trust: Sequence[Sequence[float]] = ((0.65, 0.8), (1, 0))
    plausibility: Plausibility | None = field(default_factory=Plausibility)  # None: no limits

    @classmethod
    def for_study(cls, n_batches: int) -> Self:
        """Each of many batches is matched by fewer places."""
        return cls(n_places=int(np.clip(MAX_PLACES // n_batches, MIN_PLACES, cls.n_places)))

    def change(
        self, scaler: GeneScaler, observed: np.ndarray, wanted: np.ndarray, n_spots: np.ndarray
    ) -> np.ndarray:
        """From each batch's `observed` gene means to the `wanted` ones: a log factor or a shift."""
        if scaler.target_sum is None:
            return (wanted - observed) / scaler.spread
        prior = self.gain_prior / n_spots[:, None]
        return np.log((wanted.clip(min=0) + prior) / (observed + prior))

    def effects(
        self, scaler: GeneScaler, observed: np.ndarray, wanted: np.ndarray, n_spots: np.ndarray
    ) -> Effects:
        """What takes each batch's `observed` gene means to the `wanted` ones."""
        gains = np.ones_like(observed)
        if scaler.target_sum is not None:
            # A rare gene's batch effect is a factor. A factor also leaves the zeros of a gene that
            # is off in some domain at zero, which a shift would not.
            gains = np.exp(self.change(scaler, observed, wanted, n_spots))
            gains = gains.clip(1 / self.max_gain, self.max_gain)
        return Effects(gains.astype(np.float32), (wanted - gains * observed).astype(np.float32))

    def centred(
        self, scaler: GeneScaler, logged: Logged, batches: np.ndarray | None
    ) -> ShiftedSparse:
        """The standardised genes, with each batch taken to the mean of all."""
        if batches is None:
            return scaler.standardize(logged)
        _, groups, sizes = np.unique(batches, return_inverse=True, return_counts=True)
        centring = self.effects(scaler, logged.means(groups), scaler.mean[None], sizes)
        return scaler.standardize(logged, centring, groups)


def _evenly(points: Tensor, count: int) -> Tensor:
    return points[torch.linspace(0, len(points) - 1, min(count, len(points))).round().long()]


def _slide(
    places: Tensor, landmarks: Tensor, offset: Tensor, matching: Matching
) -> tuple[Tensor, float]:
    """Move `places` until their mutual nearest landmarks pull no further. Also gives the misfit."""
    n_near = min(matching.n_mutual, len(places), len(landmarks))
    for _ in range(matching.max_steps):
        distances = torch.cdist(places + offset, landmarks)
        near, found = distances.topk(n_near, dim=1, largest=False)
        near_back = distances.topk(n_near, dim=0, largest=False).values
        is_mutual = near <= near_back[-1][found]
        step = (landmarks[found] - places[:, None])[is_mutual].mean(dim=0) - offset
        offset = offset + 1.5 * step
        if step.norm() < 0.02 * near[is_mutual].mean():
            break
    # Either may hold domains that the other lacks.
    return offset, float(min(near[:, 0].mean(), near_back[0].mean()))


def _gap(places: Tensor, landmarks: Tensor) -> float:
    """How far apart the best matched places remain, along the directions that set tissue apart."""
    weights = places.std(dim=0, correction=0) + landmarks.std(dim=0, correction=0)
    distances = torch.cdist(places * weights, landmarks * weights)
    return float(min(distances.amin(dim=side).quantile(0.25) for side in (0, 1)))


class _Matched(NamedTuple):
    """A batch's smoothed places when it is centred, and the offset that puts them on landmarks.

    `observed` are its gene means, and `covariance` is what its neighbours have in common.
    """

    observed: np.ndarray
    n_spots: int
    places: Tensor
    offset: Tensor
    covariance: np.ndarray


def _without(scaler: GeneScaler, wanted: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The `wanted` gene means, had a part of their `change` not been made."""
    if scaler.target_sum is None:
        return wanted - change * scaler.spread
    return wanted * np.exp(-change)


@dataclass
class BatchCorrection:
    """The effects of the training batches, and the landmarks that new batches are matched to.

    `axes` are the principal components within batches, and `landmarks` are corrected places in
    that space. `sections` has the batch of each training section, under a checksum of it.
    """

    axes: Components
    landmarks: np.ndarray
    names: list[str]
    effects: Effects
    matching: Matching
    sections: dict[int, int]

    @classmethod
    def fit(
        cls,
        scaler: GeneScaler,
        within: Components,
        batches: Iterable[tuple[str, Logged, sparse.csr_array]],
        matching: Matching,
    ) -> Self:
        """Fit to each batch's sample and graph, largest first, in the components `within` them."""
        axes = within.leading(N_MATCHED_COMPONENTS)
        none = Effects.none(len(scaler.mean))
        fitted = cls(axes, np.empty((0, len(axes.unit)), np.float32), [], none, matching, {})
        matched: list[_Matched] = []
        for name, logged, graph in batches:
            matched.append(fitted._match(scaler, logged, graph))
            fitted.names.append(name)
            # A few more among many batches change the landmarks little.
            if len(matched) % max(len(matched) // 10, 1) == 0:
                fitted._place(matched)
        fitted._place(matched)
        if len(matched) == 1:
            return fitted
        _, n_spots, _, offsets, covariances = map(list, zip(*matched, strict=True))
        centre = np.average(offsets, axis=0, weights=n_spots).astype(np.float32)
        fitted.landmarks = fitted.landmarks - centre
        wanted = fitted._gene_means(scaler, np.array(offsets) - centre)
        weighted = np.array(covariances) * np.array(n_spots)[:, None, None]
        others = (weighted.sum(axis=0) - weighted) / (sum(n_spots) - np.array(n_spots))[
            :, None, None
        ]
        fitted.effects, _ = fitted._technical(scaler, fitted.names, matched, wanted, others, None)
        return fitted

    def _place(self, matched: list[_Matched]) -> None:
        placed = torch.cat([each.places + each.offset for each in matched])
        self.landmarks = _evenly(placed, LANDMARKS_PER_PLACE * self.matching.n_places).numpy()

    def _technical(
        self,
        scaler: GeneScaler,
        names: list[str],
        matched: list[_Matched],
        wanted: np.ndarray,
        others: np.ndarray,
        usual: np.ndarray | None,
    ) -> tuple[Effects, np.ndarray]:
        """What takes the batches to the `wanted` means, but for changes that must be biology.

        `others` has, for each, the covariance in the rest of the tissue. `usual` is the change of
        an ordinary batch; by default the anchored ones give it. Also returns how foreign each
        batch is, where 1 is the limit.
        """
        matching, limits = self.matching, self.matching.plausibility
        observed, n_spots = (np.array([each[n] for each in matched]) for n in (0, 1))
        if limits is None:
            return matching.effects(scaler, observed, wanted, n_spots), np.zeros(len(names))
        is_anchored = np.array(
            list(map(limits.is_anchored, (m.covariance for m in matched), others, strict=True))
        )
        ordinary = is_anchored | ~is_anchored.any()
        changes = matching.change(scaler, observed, wanted, n_spots)
        changes -= np.median(changes[ordinary], axis=0) if usual is None else usual
        # A batch that is itself the median of a gene says nothing of its spread.
        changes[changes == 0] = np.nan
        if scaler.target_sum is not None:
            is_seen = np.maximum(observed, wanted) * n_spots[:, None] >= limits.min_seen
            changes = detrended(np.where(is_seen, changes, np.nan), scaler.mean)
        squares = np.ma.masked_invalid(changes**2).mean(axis=1).filled(0)
        spread = limits.usual_spread
        if (n := ordinary.sum()) > 1:
            spread = np.sqrt(np.median(squares[ordinary]) * (n + 1) / (n - 1))
        biology = np.array([limits.biology(change, spread) for change in changes])

        moves = (wanted - _without(scaler, wanted, np.nan_to_num(changes))) / scaler.scale
        noise = len(scaler.mean) * scaler.spread**2 / n_spots
        is_material = (
            np.sum(moves**2, axis=1) - noise > MATERIAL_SHARE * self.landmarks.var(0).sum()
        )
        is_apart = ~is_anchored & biology.any(axis=1) & is_material
        warn_of_doubts(names, is_apart, (~is_anchored | biology.any(axis=1)) & is_material)
        wanted = _without(scaler, wanted, biology * is_apart[:, None])
        effects = matching.effects(scaler, observed, wanted, n_spots)
        foreign = np.where(is_anchored, limits.foreign_spread, limits.loose_foreign_spread)
        return effects, squares / foreign**2

    def _gene_means(self, scaler: GeneScaler, offsets: np.ndarray) -> np.ndarray:
        return scaler.mean + scaler.scale * self.axes.restore(offsets, slice(None))

    def _match(self, scaler: GeneScaler, logged: Logged, graph: sparse.csr_array) -> _Matched:
        observed, n_spots = logged.means(), np.array([len(logged.depth)])
        centring = self.matching.effects(scaler, observed, scaler.mean[None], n_spots)
        places = self.axes.transform(scaler.standardize(logged, centring))
        shared = places.numpy().T @ (neighbor_mean(graph) @ places.numpy()) / len(places)
        places = Smoothing(graph, self.matching.diffusion_rate)(places, self.matching.smoothing)
        # Sorted, so that the choice does not depend on the order of the spots.
        places = _evenly(places[places[:, 0].argsort()], self.matching.n_places)
        uncorrected = self.axes.transform(scaler.standardize(logged)).mean(dim=0)
        offset = self._offset(places, uncorrected) if len(self.landmarks) else uncorrected
        return _Matched(observed[0], n_spots[0], places, offset, (shared + shared.T) / 2)

    def _offset(self, places: Tensor, uncorrected: Tensor) -> Tensor:
        landmarks = torch.tensor(self.landmarks)
        # From both extremes: no batch effect at all, and no difference in the mix of domains.
        centred = landmarks.mean(dim=0)
        fits = [_slide(places, landmarks, start, self.matching) for start in (uncorrected, centred)]
        offset, _ = min(fits, key=lambda fit: fit[1])
        ratio = _gap(places + offset, landmarks) / max(_gap(places + centred, landmarks), 1e-12)
        ratios, shares = self.matching.trust
        return centred.lerp(offset, float(np.interp(ratio, ratios, shares)))

    def known(self, batch: int) -> Effects:
        """The stored effect of a training batch."""
        return Effects(self.effects.gains[[batch]], self.effects.shifts[[batch]])

    def estimate(
        self, scaler: GeneScaler, name: str, logged: Logged, graph: sparse.csr_array
    ) -> tuple[Effects, float]:
        """The effect of a new batch, from a sample of it alone, and how foreign it is."""
        matched = self._match(scaler, logged, graph)
        wanted = self._gene_means(scaler, matched.offset.numpy()[None])
        wanted = np.where(logged.is_present, wanted, matched.observed)
        usual = np.log(self.effects.gains)
        if scaler.target_sum is None:
            usual = self.effects.shifts / scaler.spread
        others = np.cov(self.landmarks.T, ddof=0).reshape(1, *matched.covariance.shape)
        usual = np.median(usual, axis=0)
        effects, (foreign,) = self._technical(scaler, [name], [matched], wanted, others, usual)
        return effects, foreign

    def lowest_means(self, scaler: GeneScaler) -> np.ndarray:
        """How low each gene's mean may be in some part of the training tissue."""
        covariance = np.atleast_2d(np.cov(self.landmarks.T, ddof=0))
        spread = np.sqrt(np.sum(self.axes.loadings @ covariance * self.axes.loadings, axis=1))
        return (np.abs(scaler.mean) - 2 * scaler.scale * spread).clip(min=0)
