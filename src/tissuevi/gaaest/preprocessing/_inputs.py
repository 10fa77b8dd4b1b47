"""A tissue as the network sees it: whole, or in tiles with their halo."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tissuevi.data import check_count
from tissuevi.linalg import ShiftedSparse, SparseMatrix
from tissuevi.spatial import MIN_TILE_SIZE, among, n_spatial_directions, with_halo

from ._nodes import Nodes

SPOTS_PER_PASS = 32_768
MAX_PATTERN_SPOTS, PATTERN_PATCH_SIZE = 16_384, 128

Features = Tensor | ShiftedSparse


def _message_graph(
    graph: sparse.csr_array, reliability: np.ndarray, self_weight: float
) -> sparse.csr_array:
    """Add self-loops, and weaken what nearly empty spots tell their neighbours and themselves."""
    loops = np.maximum(self_weight * reliability**2, 1)
    weighted = graph + sparse.diags_array(loops, dtype=np.float32, format="csr")
    weighted.data *= reliability.astype(np.float32)[weighted.indices]
    weighted.sort_indices()
    return weighted


@dataclass
class GraphInputs:
    """The network's inputs for one tissue."""

    nodes: Nodes
    features: Features
    reliability: np.ndarray
    novelty: np.ndarray
    self_weight: float
    embeddings: dict[tuple, torch.Tensor] = field(default_factory=dict)

    @cached_property
    def graph(self) -> sparse.csr_array:
        """Row `i` weighs what spot `i` hears."""
        return _message_graph(self.nodes.graph, self.reliability, self.self_weight)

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

    def tiles_with_halo(self, size: int | None, n_hops: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Each tile of at most `size` spots, without and with its halo."""
        size = SPOTS_PER_PASS if size is None else size
        check_count("batch_size", size, minimum=MIN_TILE_SIZE)
        for tile in self.nodes.tiling.tiles(size):
            yield tile, with_halo(self.graph, tile, n_hops)

    def n_patterns(self) -> int:
        """The number of clearly spatial directions in the inputs: a floor for that of domains."""
        if not isinstance(self.features, torch.Tensor):
            return 0
        spots = self.nodes.tiling.sample(MAX_PATTERN_SPOTS, PATTERN_PATCH_SIZE)
        graph = among(self.nodes.smoothing.graph, spots)
        return n_spatial_directions(self.features[spots], graph)
