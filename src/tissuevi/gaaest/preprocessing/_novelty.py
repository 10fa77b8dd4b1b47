"""How far a neighbourhood lies from all tissue that the model was trained on."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tissuevi.linalg import ShiftedSparse, SparseMatrix, group_means, kmeans, leading_eigenvectors
from tissuevi.spatial import links, neighbor_mean

from ._components import Components
from ._genes import GeneScaler

N_KNOWN_AXES, N_FURTHER_AXES, N_PROTOTYPES = 20, 10, 48
SPOTS_PER_PROTOTYPE = 40
# New tissue lies beyond this multiple of what nearly all training tissue keeps to, plus this share
# of the variance between the prototypes.
USUAL_QUANTILE, USUAL_MULTIPLE, VARIANCE_SHARE = 0.95, 1.5, 0.45


@dataclass
class KnownTissue:
    """Prototypes of the training tissue, and the squared distance from them that is the `limit`.

    The prototypes lie along the `axes` after the first `n_ignored`. New kinds of cells lie along
    further ones, which each section gives for itself.
    """

    axes: np.ndarray
    n_ignored: int
    prototypes: np.ndarray
    limit: float
    n_hops: int = 2
    # This multiple of a neighbourhood's own noise is taken off, so that shallow is not new.
    noise_margin: float = 2.0
    # The share of a section, nearest to the known tissue, that is taken to show its batch effect.
    nearest_share: float = 1 / 3

    @classmethod
    def fit(
        cls,
        scaler: GeneScaler,
        genes: ShiftedSparse,
        components: Components,
        graph: sparse.csr_array,
    ) -> Self:
        """From a sample of the training spots, their components and the graph among them."""
        # Logged values sink with depth, those of rare genes most. That is no new tissue.
        sinking = scaler.mean / scaler.scale * np.exp([0 * scaler.mean, -abs(scaler.mean)])
        n_ignored = min(len(sinking), len(scaler.mean) // 10)
        leading = components.loadings[:, : N_KNOWN_AXES + N_FURTHER_AXES]
        axes = np.linalg.qr(np.hstack([sinking[:n_ignored].T, leading])).Q
        known = cls(axes[:, : n_ignored + N_KNOWN_AXES], n_ignored, np.empty(0), 0.0)
        scores = genes @ torch.tensor(axes[:, n_ignored:])
        around, rng = known._around(graph), torch.Generator().manual_seed(0)
        places = SparseMatrix.from_scipy(around) @ scores[:, :N_KNOWN_AXES]
        labels = kmeans(
            places, min(N_PROTOTYPES, ceil(len(places) / SPOTS_PER_PROTOTYPE)), 5, rng, n_trials=4
        )
        known.prototypes = group_means(places, labels)[0].numpy()
        usual = np.quantile(known._distances(scores, around), USUAL_QUANTILE)
        limit = USUAL_MULTIPLE * usual + VARIANCE_SHARE * places.var(dim=0).sum().item()
        return replace(known, limit=float(limit))

    def axes_for(self, genes: ShiftedSparse) -> Tensor:
        """The known axes, and those along which a sample of a section varies most beyond them."""
        known = torch.tensor(self.axes)

        def beyond(vectors: Tensor) -> Tensor:
            return vectors - known @ (known.T @ vectors)

        further = leading_eigenvectors(
            lambda basis: beyond(genes.transposed_times(genes @ beyond(basis))),
            len(known),
            min(N_FURTHER_AXES, len(known)),
        )
        return torch.cat([known[:, self.n_ignored :], beyond(further)], dim=1)

    def _around(self, graph: sparse.csr_array) -> sparse.csr_array:
        reached = step = graph + sparse.eye_array(graph.shape[0], dtype=np.float32, format="csr")
        for _ in range(self.n_hops - 1):
            reached = links(reached @ step)
        return neighbor_mean(reached)

    def _distances(self, scores: Tensor, around: sparse.csr_array) -> np.ndarray:
        average, n_others = SparseMatrix.from_scipy(around), np.diff(around.indptr) - 1

        def means_and_noise(values: Tensor) -> tuple[Tensor, Tensor]:
            means, squares = average @ values, average @ values.square().sum(dim=1, keepdim=True)
            spread = squares[:, 0] - means.square().sum(dim=1)
            noise = self.noise_margin * spread / torch.tensor(n_others).clamp(min=1)
            # A spot alone gives no measure of its noise.
            return means, noise.where(torch.tensor(n_others > 0), torch.inf)

        parts = scores.tensor_split([self.prototypes.shape[1]], dim=1)
        (places, noise), (rest, rest_noise) = map(means_and_noise, parts)
        nearest = torch.cdist(places, torch.tensor(self.prototypes)).amin(dim=1).square()
        # The batch correction has spread the mean of any new tissue over the whole section.
        distances, n_nearest = nearest, max(round(self.nearest_share * len(places)), 1)
        for _ in range(3):
            centre = rest[distances.argsort(stable=True)[:n_nearest]].mean(dim=0) - rest.mean(dim=0)
            distances = nearest + (beyond := (rest - centre).square().sum(dim=1))
        return ((nearest - noise).clamp(min=0) + (beyond - rest_noise).clamp(min=0)).numpy()

    def distances(self, scores: Tensor, graph: sparse.csr_array) -> np.ndarray:
        """In units of the limit, for the spots of one section, given along `axes_for`."""
        around = self._around(graph)
        distances = self._distances(scores, around) / (self.limit + 1e-12)
        # Averaging blurs a new region into its surroundings. Its edge is at half of its height.
        height = np.maximum.reduceat(distances[around.indices], around.indptr[:-1])
        return np.where(distances < height / 4, distances.clip(max=0.5), distances)
