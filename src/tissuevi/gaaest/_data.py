"""Training batches: groups of tiles with their halo."""

from functools import cache
from math import ceil
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from tissuevi.base import Split, TissueDataModule
from tissuevi.data import check_count
from tissuevi.spatial import MIN_TILE_SIZE, Tiling, with_halo

from ._decoders import Counts
from ._module import Batch
from .preprocessing import GraphInputs, ModalityPreprocessor

# Up to this many spots are taken whole. Of more, a step takes half as many.
SPOTS_PER_STEP = 8192
# A step joins tiles from all over the study, so that its statistics are those of the whole.
TILES_PER_STEP = 16
MAX_STEPS_PER_EPOCH = 8
MAX_COUNTED_SPOTS, MAX_COUNTED_ENTRIES = 8192, 8192 * 2000
TRAINING_PATCH_SIZE = 128


class TileDataModule(TissueDataModule):
    """Serves groups of tiles. Each keeps one permutation for the whole training.

    Training sees the nodes `spots` and validation the `held_out`, with the counts of the `counted`
    among them if a modality is `leading`. A held-out node still speaks to its neighbours.
    """

    def __init__(
        self,
        data: GraphInputs,
        n_hops: int,
        max_spots: int | None,
        leading: ModalityPreprocessor | None,
        batch_size: int | None,
        split: Split,
    ) -> None:
        super().__init__()
        self.data, self.n_hops = data, n_hops
        usual = SPOTS_PER_STEP if len(data) <= SPOTS_PER_STEP else SPOTS_PER_STEP // 2
        self.batch_size = usual if batch_size is None else batch_size
        check_count("batch_size", self.batch_size, minimum=MIN_TILE_SIZE)
        sample = data.nodes.tiling.sample(max_spots or len(data), TRAINING_PATCH_SIZE)
        parts = list(map(np.sort, split.of(np.random.default_rng(0).permutation(sample))))
        self.spots, self.held_out, _ = parts
        self.train_idx, self.val_idx, self.test_idx = map(data.nodes.spots_of, parts)
        used = np.union1d(self.spots, self.held_out)
        n_genes = 0 if leading is None else len(leading.scaler.selected)
        n_counted = min(MAX_COUNTED_SPOTS, MAX_COUNTED_ENTRIES / max(n_genes, 1))
        self.counted, self.counts = used[:: ceil(len(used) / n_counted)], None
        if leading is not None:
            tissue = data.nodes.tissue
            batches = tissue.batches.codes[self.counted] if tissue.batches else 0 * self.counted
            counts = leading.counts(tissue.modalities[0], self.counted)
            self.counts = Counts.weighted(counts, torch.tensor(batches, dtype=torch.long))

    def starting_sample(self, device: torch.device) -> tuple[Any, Counts | None]:
        """The features and counts of some training nodes."""
        spots, _, rows = np.intersect1d(self.spots, self.counted, return_indices=True)
        counts = self.counts and self.counts.of(torch.tensor(rows)).to(device)
        return self.data.features_of(spots, device), counts

    def _n_groups(self, n_ranks: int) -> int:
        return n_ranks * ceil(len(self.spots) / self.batch_size / n_ranks)

    def epochs_for(self, n_steps: int) -> int:
        """`n_steps` suits one section. A large study of several batches gets twice as many."""
        batches = self.data.nodes.tissue.batches
        if len(self.spots) > SPOTS_PER_STEP and batches and len(batches.names) > 1:
            n_steps *= 2
        return ceil(n_steps / min(self._n_groups(1), MAX_STEPS_PER_EPOCH))

    def groups(self, n_ranks: int) -> list[np.ndarray]:
        """Disjoint sets that cover the `spots`, equally many for each rank."""
        n_groups, tissue = self._n_groups(n_ranks), self.data.nodes.tissue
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
        device, reached = self.device, with_halo(self.data.graph, spots, self.n_hops)
        features, graph = self.data.part(reached, device)
        rng, has_halo = np.random.default_rng(spots[0]), len(reached) > len(spots)
        _, counted, rows = np.intersect1d(spots, self.counted, return_indices=True)
        return Batch(
            X=features,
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

    def val_dataloader(self) -> DataLoader:
        """The held-out nodes, the same on every rank so that all stop together."""
        groups = np.array_split(self.held_out, ceil(len(self.held_out) / self.batch_size) or 1)
        batches = [self._batch(spots) for spots in groups if len(spots)]
        return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)  # type: ignore[arg-type]
