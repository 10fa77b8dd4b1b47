"""A tissue as tensors: whole, or in tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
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
from tissuevi.pp._autocorrelation import morans_i
from tissuevi.pp._graph import among
from tissuevi.pp._tiling import MIN_TILE_SIZE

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


def message_graph(graph: sparse.csr_array, depth: np.ndarray, recipe: Recipe) -> sparse.csr_array:
    """Add self-loops, and weaken what nearly empty spots tell their neighbours and themselves."""
    reliability = np.ones_like(depth)
    if recipe.reliable_depth:
        reliability = (depth / recipe.reliable_depth).clip(1e-3, 1)
    loops = np.maximum(recipe.self_weight * reliability**2, 1)
    weighted = graph + sparse.diags_array(loops, dtype=np.float32, format="csr")
    weighted.data *= reliability.astype(np.float32)[weighted.indices]
    weighted.sort_indices()
    return weighted


@dataclass
class SpotData:
    """The network's inputs for one tissue."""

    places: Places
    features: Features
    graph: sparse.csr_array
    embeddings: dict[tuple, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, places: Places, modalities: list[Modality], recipe: Recipe) -> Self:
        """Apply the fitted preprocessing."""
        features, depth = network_inputs(modalities, places)
        return cls(places, features, message_graph(places.graph, depth, recipe))

    def __len__(self) -> int:
        return self.graph.shape[0]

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

    def n_spatial_components(self) -> int:
        """How many input components are mostly spatial: a floor for the number of domains."""
        if not isinstance(self.features, torch.Tensor):
            return 0
        spots = self.places.tiling.sample(SPOTS_PER_STEP, SPOTS_PER_STEP // TILES_PER_STEP)
        graph = among(self.places.smoothing.graph, spots)
        return int(np.sum(morans_i(sparse.csr_array(self.features[spots].numpy()), graph) > 0.5))


class SpotDataModule(TissueDataModule):
    """Serves groups of tiles. Each keeps one permutation for the whole training."""

    def __init__(self, data: SpotData, batch_size: int | None, n_hops: int) -> None:
        super().__init__()
        self.data, self.n_hops = data, n_hops
        self.batch_size = SPOTS_PER_STEP if batch_size is None else batch_size
        check_count("batch_size", self.batch_size, minimum=MIN_TILE_SIZE)

    def _n_groups(self, n_ranks: int) -> int:
        return n_ranks * ceil(len(self.data) / self.batch_size / n_ranks)

    def epochs_for(self, n_steps: int) -> int:
        """`n_steps` suits one section. More spots need more if they hold patterns or batches."""
        if (size := len(self.data) / SPOTS_PER_STEP) > 1:
            need = min(np.sqrt(size), self.data.n_spatial_components() / PATTERNS_PER_TRAINING)
            batches = self.data.places.tissue.batches
            least = 2 if batches and len(batches.names) > 1 else 1
            n_steps = round(n_steps * np.clip(need, least, MAX_LENGTHENING))
        return ceil(n_steps / min(self._n_groups(1), MAX_STEPS_PER_EPOCH))

    def groups(self, n_ranks: int) -> list[np.ndarray]:
        """Disjoint sets of spots that cover the tissue, equally many for each rank."""
        n_groups = self._n_groups(n_ranks)
        if n_groups == 1:
            return [np.arange(len(self.data))]
        tiles = self.data.places.tiling.tiles(ceil(len(self.data) / n_groups / TILES_PER_STEP))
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
        return Batch(
            features=features,
            graph=graph,
            permutation=torch.tensor(rng.permutation(len(reached)), device=device),
            core=torch.tensor(np.searchsorted(reached, spots), device=device) if has_halo else None,
            targets=self.data.features_of(spots, device) if has_halo else features,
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
