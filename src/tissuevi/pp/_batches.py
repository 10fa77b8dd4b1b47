"""Estimate and remove batch effects, without erasing what only one section has.

Centring each batch would be right if all held the same domains in the same amounts. They do not,
so each batch is then moved until the places that it shares with the others coincide. The whole
batch moves as one, so a domain without a counterpart keeps its distance from the rest.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tissuevi._sparse import ShiftedSparse

from ._features import Components, Effects, FeatureMap, Logged
from ._graph import USUAL, Smoothing

N_MATCHED_COMPONENTS = 20
N_LANDMARKS = 3000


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
    # of it that is taken depends on the misfit that it leaves, over that of centring alone.
    trust: Sequence[Sequence[float]] = ((0.7, 0.9), (1, 0))

    def effects(
        self, features: FeatureMap, observed: np.ndarray, wanted: np.ndarray, n_spots: np.ndarray
    ) -> Effects:
        """What takes each batch's `observed` gene means to the `wanted` ones."""
        gains = np.ones_like(observed)
        if features.target_sum is not None:
            # A rare gene's batch effect is a factor. A factor also leaves the zeros of a gene that
            # is off in some domain at zero, which a shift would not.
            prior = self.gain_prior / n_spots[:, None]
            gains = (wanted.clip(min=0) + prior) / (observed + prior)
            gains = gains.clip(1 / self.max_gain, self.max_gain)
        return Effects(gains.astype(np.float32), (wanted - gains * observed).astype(np.float32))

    def centred(
        self, features: FeatureMap, logged: Logged, batches: np.ndarray | None
    ) -> ShiftedSparse:
        """The standardised genes, with each batch taken to the mean of all."""
        if batches is None:
            return features.standardize(logged)
        _, groups, sizes = np.unique(batches, return_inverse=True, return_counts=True)
        centring = self.effects(features, logged.means(groups), features.mean[None], sizes)
        return features.standardize(logged, centring, groups)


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
    return offset, _misfit(near[:, 0], near_back[0])


def _misfit(to_landmarks: Tensor, to_places: Tensor) -> float:
    # Either may hold domains that the other lacks.
    return float(min(to_landmarks.mean(), to_places.mean()))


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
        features: FeatureMap,
        within: Components,
        batches: Iterable[tuple[str, Logged, sparse.csr_array]],
        matching: Matching,
    ) -> Self:
        """Fit to each batch's sample and graph, largest first, in the components `within` them."""
        axes = within.leading(N_MATCHED_COMPONENTS)
        none = Effects(np.ones_like(features.mean)[None], np.zeros_like(features.mean)[None])
        fitted = cls(axes, np.empty((0, len(axes.unit)), np.float32), [], none, matching, {})
        means, offsets, n_spots, placed = [], [], [], []
        for name, logged, graph in batches:
            places, offset = fitted._match(features, logged, graph)
            placed.append(places + offset)
            fitted.landmarks = _evenly(torch.cat(placed), N_LANDMARKS).numpy()
            fitted.names.append(name)
            means.append(logged.means()[0])
            offsets.append(offset.numpy())
            n_spots.append(len(logged.depth))
        if len(means) == 1:
            return fitted
        centre = np.average(offsets, axis=0, weights=n_spots).astype(np.float32)
        fitted.landmarks = fitted.landmarks - centre
        wanted = fitted._gene_means(features, np.array(offsets) - centre)
        fitted.effects = matching.effects(features, np.array(means), wanted, np.array(n_spots))
        return fitted

    def _gene_means(self, features: FeatureMap, offsets: np.ndarray) -> np.ndarray:
        return features.mean + features.scale * self.axes.restore(offsets, slice(None))

    def _match(
        self, features: FeatureMap, logged: Logged, graph: sparse.csr_array
    ) -> tuple[Tensor, Tensor]:
        """The smoothed places of a centred batch, and the offset that puts them on landmarks."""
        observed, n_spots = logged.means(), np.array([len(logged.depth)])
        centring = self.matching.effects(features, observed, features.mean[None], n_spots)
        places = self.axes.transform(features.standardize(logged, centring))
        places = Smoothing(graph, self.matching.diffusion_rate)(places, self.matching.smoothing)
        # Sorted, so that the choice does not depend on the order of the spots.
        places = _evenly(places[places[:, 0].argsort()], self.matching.n_places)
        uncorrected = self.axes.transform(features.standardize(logged)).mean(dim=0)
        if len(self.landmarks) == 0:
            return places, uncorrected
        landmarks = torch.tensor(self.landmarks)
        # From both extremes: no batch effect at all, and no difference in the mix of domains.
        centred = landmarks.mean(dim=0)
        fits = [_slide(places, landmarks, start, self.matching) for start in (uncorrected, centred)]
        offset, misfit = min(fits, key=lambda fit: fit[1])
        distances = torch.cdist(places + centred, landmarks)
        ratio = misfit / max(_misfit(distances.amin(dim=1), distances.amin(dim=0)), 1e-12)
        ratios, shares = self.matching.trust
        return places, centred.lerp(offset, float(np.interp(ratio, ratios, shares)))

    def known(self, batch: int) -> Effects:
        """The stored effect of a training batch."""
        return Effects(self.effects.gains[[batch]], self.effects.shifts[[batch]])

    def estimate(self, features: FeatureMap, logged: Logged, graph: sparse.csr_array) -> Effects:
        """The effect of a new batch, from a sample of it alone."""
        wanted = self._gene_means(features, self._match(features, logged, graph)[1].numpy()[None])
        return self.matching.effects(
            features, logged.means(), wanted, np.array([len(logged.depth)])
        )
