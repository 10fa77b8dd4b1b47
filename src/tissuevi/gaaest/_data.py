"""A tissue as tensors: whole, or in tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from math import ceil
from typing import Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch.utils.data import DataLoader

from tissuevi._checks import check_count
from tissuevi._sparse import SparseMatrix
from tissuevi.base import TissueDataModule
from tissuevi.pp._autocorrelation import n_spatial_directions
from tissuevi.pp._graph import among
from tissuevi.pp._tiling import MIN_TILE_SIZE, Tiling

from ._decoders import Counts
from ._layers import Features
from ._module import Batch
from ._places import Places
from ._preprocessing import Modality, network_inputs
from ._presets import Recipe

SPOTS_PER_STEP = 8192
SPOTS_PER_PASS = 32_768
# A step joins tiles from all over the study, so that its statistics are those of the whole.
TILES_PER_STEP = 16
MAX_STEPS_PER_EPOCH = 8
# One section's length of training suffices for this many spatial components.
PATTERNS_PER_TRAINING = 5
MAX_LENGTHENING = 3
MAX_COUNTED_SPOTS = 8192
PATCH_SIZE = 128


def message_graph(
    graph: sparse.csr_array, reliability: np.ndarray, self_weight: float
) -> sparse.csr_array:
    """Add self-loops, and weaken what nearly empty spots tell their neighbours and themselves."""
    loops = np.maximum(self_weight * reliability**2, 1)
    weighted = graph + sparse.diags_array(loops, dtype=np.float32, format="csr")
    weighted.data *= reliability.astype(np.float32)[weighted.indices]
    weighted.sort_indices()
    return weighted


@dataclass
class SpotData:
    """The network's inputs for one tissue."""

    places: Places
    features: Features
    reliability: np.ndarray
    novelty: np.ndarray
    self_weight: float
    embeddings: dict[tuple, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, places: Places, modalities: list[Modality], recipe: Recipe) -> Self:
        """Apply the fitted preprocessing."""
        features, depth, novelty = network_inputs(modalities, places)
        reliability = np.ones_like(depth)
        if recipe.reliable_depth:
            reliability = (depth / recipe.reliable_depth).clip(1e-3, 1)
        return cls(places, features, reliability, novelty, recipe.self_weight)

    @cached_property
    def graph(self) -> sparse.csr_array:
        """Row `i` weighs what spot `i` hears."""
        return message_graph(self.places.graph, self.reliability, self.self_weight)

    def with_self_weight(self, self_weight: float) -> Self:
        """The same inputs, with another weight of each spot in its own neighbourhood."""
        return self if self_weight == self.self_weight else replace(self, self_weight=self_weight)

    def __len__(self) -> int:
        return len(self.reliability)

    def features_of(self, spots: np.ndarray, device: torch.device) -> Features:
        """The features of the ascending `spots`."""
        return (self.features if len(spots) == len(self) else self.features[spots]).to(device)

    def part(self, spots: np.ndarray, device: torch.device) -> tuple[Features, SparseMatrix]:
        """The features of the ascending `spots`, and the graph among them."""
        graph = SparseMatrix.from_scipy(among(self.graph, spots))
        return self.features_of(spots, device), graph.to(device)

    def with_halo(self, spots: np.ndarray, n_hops: int) -> np.ndarray:
        """The spots within `n_hops` of `spots`, which fix their embedding exactly."""
        for _ in range(n_hops):
            spots = np.sort(pd.unique(self.graph[spots].indices))
        return spots

    def tiles_with_halo(self, size: int | None, n_hops: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Each tile of at most `size` spots, without and with its halo."""
        size = SPOTS_PER_PASS if size is None else size
        check_count("batch_size", size, minimum=MIN_TILE_SIZE)
        for tile in self.places.tiling.tiles(size):
            yield tile, self.with_halo(tile, n_hops)

    def n_patterns(self) -> int:
        """The number of clearly spatial directions in the inputs: a floor for that of domains."""
        if not isinstance(self.features, torch.Tensor):
            return 0
        spots = self.places.tiling.sample(2 * SPOTS_PER_STEP, PATCH_SIZE)
        graph = among(self.places.smoothing.graph, spots)
        return n_spatial_directions(self.features[spots].numpy(), graph)


class SpotDataModule(TissueDataModule):
    """Serves groups of tiles. Each keeps one permutation for the whole training.

    Training sees the places `spots`, and the counts of the `counted` among them.
    """

    def __init__(
        self, data: SpotData, recipe: Recipe, leading: Modality, batch_size: int | None
    ) -> None:
        super().__init__()
        self.data, self.n_hops = data, recipe.n_layers
        self.batch_size = SPOTS_PER_STEP if batch_size is None else batch_size
        check_count("batch_size", self.batch_size, minimum=MIN_TILE_SIZE)
        self.spots = data.places.tiling.sample(recipe.max_training_spots or len(data), PATCH_SIZE)
        self.counted = self.spots[:: ceil(len(self.spots) / MAX_COUNTED_SPOTS)]
        self.counts = None
        if recipe.decodes_counts:
            tissue = data.places.tissue
            batches = tissue.batches.codes[self.counted] if tissue.batches else 0 * self.counted
            counts = leading.counts(tissue.modalities[0], self.counted)
            self.counts = Counts.weighted(counts, torch.tensor(batches, dtype=torch.long))

    def _n_groups(self, n_ranks: int) -> int:
        return n_ranks * ceil(len(self.spots) / self.batch_size / n_ranks)

    def epochs_for(self, n_steps: int) -> int:
        """`n_steps` suits one section. More spots need more if they hold patterns or batches."""
        if (size := len(self.spots) / SPOTS_PER_STEP) > 1:
            need = min(np.sqrt(size), self.data.n_patterns() / PATTERNS_PER_TRAINING)
            batches = self.data.places.tissue.batches
            least = 2 if batches and len(batches.names) > 1 else 1
            n_steps = round(n_steps * np.clip(need, least, MAX_LENGTHENING))
        return ceil(n_steps / min(self._n_groups(1), MAX_STEPS_PER_EPOCH))

    def groups(self, n_ranks: int) -> list[np.ndarray]:
        """Disjoint sets that cover the `spots`, equally many for each rank."""
        n_groups, tissue = self._n_groups(n_ranks), self.data.places.tissue
        if n_groups == 1:
            return [self.spots]
        tiling = Tiling(tissue.coordinates[self.spots], tissue.sections.codes[self.spots])
        tiles = [
            self.spots[t] for t in tiling.tiles(ceil(len(self.spots) / n_groups / TILES_PER_STEP))
        ]
        n_groups = min(n_groups, len(tiles) // n_ranks * n_ranks)
        # Each stretch of neighbouring tiles gives one tile to every group.
        rng, stretches = np.random.default_rng(0), range(ceil(len(tiles) / n_groups))
        owners = np.concatenate([rng.permutation(n_groups) for _ in stretches])[: len(tiles)]
        return [
            np.sort(np.concatenate([tiles[number] for number in np.flatnonzero(owners == group)]))
            for group in range(n_groups)
        ]

    def _batch(self, spots: np.ndarray) -> Batch:
        device, reached = self.device, self.data.with_halo(spots, self.n_hops)
        features, graph = self.data.part(reached, device)
        rng, has_halo = np.random.default_rng(spots[0]), len(reached) > len(spots)
        _, counted, rows = np.intersect1d(spots, self.counted, return_indices=True)
        return Batch(
            features=features,
            graph=graph,
            permutation=torch.tensor(rng.permutation(len(reached)), device=device),
            core=torch.tensor(np.searchsorted(reached, spots), device=device) if has_halo else None,
            targets=self.data.features_of(spots, device) if has_halo else features,
            counted=torch.tensor(counted, device=device),
            counts=self.counts and self.counts.of(torch.tensor(rows)).to(device),
        )

    def train_dataloader(self) -> DataLoader:
        """The rank's groups in random order, already on the training device."""
        groups = self.own_share(self.groups(self.n_ranks))

        def batch(number: int) -> Batch:
            return self._batch(groups[number])

        n_steps = min(len(groups), MAX_STEPS_PER_EPOCH)
        return DataLoader(
            range(len(groups)),  # type: ignore[arg-type]
            batch_size=None,
            sampler=torch.utils.data.RandomSampler(groups, num_samples=n_steps),
            collate_fn=cache(batch) if n_steps == len(groups) else batch,  # type: ignore[arg-type]
        )
