"""A tissue as tensors: whole, or in tiles."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from lightning import LightningDataModule
from scipy import sparse
from torch.utils.data import DataLoader

from tissuevi._inputs import Tissue
from tissuevi._sparse import SparseMatrix
from tissuevi.pp._autocorrelation import morans_i
from tissuevi.pp._graph import compact_tiles, tissue_graph

from ._layers import Features
from ._module import Batch
from ._presets import Recipe

SMOOTHING_NEIGHBORS = 6
# Above this many spots, clusters are fitted on a sample of small patches.
MAX_CLUSTERED_SPOTS = 16_000
PATCH_SIZE = 64


def message_graph(graph: sparse.csr_array, depth: np.ndarray, recipe: Recipe) -> sparse.csr_array:
    """Add self-loops, and weaken what nearly empty spots tell their neighbours and themselves."""
    reliability = np.ones_like(depth)
    if recipe.reliable_depth:
        reliability = (depth / recipe.reliable_depth).clip(1e-3, 1)
    loops = sparse.diags_array(np.maximum(recipe.self_weight * reliability**2, 1))
    weighted = sparse.csr_array((graph + loops) @ sparse.diags_array(reliability), dtype=np.float32)
    weighted.sort_indices()
    return weighted


@dataclass
class SpotData:
    """The network's inputs for one tissue."""

    tissue: Tissue
    features: Features
    graph: sparse.csr_array

    def part(self, spots: np.ndarray, device: torch.device) -> tuple[Features, SparseMatrix]:
        """The features of the ascending `spots`, and the graph among them."""
        features, graph = self.features, self.graph
        if len(spots) < graph.shape[0]:
            features, graph = features[spots], graph[spots][:, spots]
        return features.to(device), SparseMatrix.from_scipy(graph).to(device)

    def tiles(self, size: int | None) -> list[np.ndarray]:
        """Compact groups of at most `size` spots; one group of all for `None`."""
        size = max(self.graph.shape[0], 4) if size is None else size
        return compact_tiles(self.tissue.coordinates, self.tissue.samples, size)

    def tiles_with_halo(self, size: int | None, n_hops: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Each tile, and the spots within `n_hops` of it, which fix its embedding exactly."""
        for tile in self.tiles(size):
            reached = tile
            for _ in range(n_hops):
                reached = np.unique(self.graph[reached].indices)
            yield tile, reached

    def smoothing_graph(self) -> sparse.csr_array:
        """The graph on which the clustering diffuses the embedding."""
        return tissue_graph(self.tissue, SMOOTHING_NEIGHBORS, symmetric=True)

    def n_spatial_components(self, graph: sparse.csr_array) -> int:
        """How many input components are mostly spatial: a floor for the number of domains."""
        if not isinstance(self.features, torch.Tensor):
            return 0
        return int(np.sum(morans_i(sparse.csr_array(self.features.numpy()), graph) > 0.5))

    def sample_in_patches(self, seed: int) -> np.ndarray:
        """The spots to fit clusters on. Patches keep the neighbours that the Potts prior needs."""
        n_spots = self.graph.shape[0]
        if n_spots <= MAX_CLUSTERED_SPOTS:
            return np.arange(n_spots)
        patches = self.tiles(PATCH_SIZE)
        n_chosen = len(patches) * MAX_CLUSTERED_SPOTS // n_spots
        # Patches come in spatial order, so one from each run of them covers the tissue evenly.
        starts = np.arange(n_chosen + 1) * len(patches) // n_chosen
        chosen = np.random.default_rng(seed).integers(starts[:-1], starts[1:])
        return np.sort(np.concatenate([patches[number] for number in chosen]))


class SpotDataModule(LightningDataModule):
    """Serves each tile once per epoch, with a permutation that stays fixed for the training."""

    def __init__(self, data: SpotData, batch_size: int | None) -> None:
        super().__init__()
        self.data, self.tiles = data, data.tiles(batch_size)

    def train_dataloader(self) -> DataLoader:
        """The tiles, already on the training device."""
        assert self.trainer is not None
        device, batches = self.trainer.strategy.root_device, []
        for tile in self.tiles:
            features, graph = self.data.part(tile, device)
            permutation = torch.randperm(len(tile), device=device)
            batches.append(Batch(features=features, graph=graph, permutation=permutation))
        return DataLoader(batches, batch_size=None, shuffle=True)  # type: ignore[arg-type]
