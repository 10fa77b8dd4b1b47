"""Minibatches of genes, made into images only when they are needed."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, Sampler, WeightedRandomSampler

from tissuevi._checks import check_count
from tissuevi.base import TissueDataModule

# Limits on pixels × genes in one batch. They bound the time on large grids, and suit the caches.
MAX_BATCH_ENTRIES = 500_000
DENOISER_BATCH_ENTRIES = 100_000
MIN_BATCH_GENES = 16
MAX_VALIDATION_GENES = 256
# Where all genes would take too many steps, an epoch draws some of them.
MIN_EPOCHS = 4
# The share of each count that the autoencoder does not see, and the denoiser learns to predict.
HELD_OUT_SHARE = 0.15


def images(counts: sparse.csr_array, genes: np.ndarray | list[int] | slice) -> Tensor:
    """Dense pixels × genes, from the sparse genes × pixels."""
    return torch.from_numpy(counts[genes].toarray(order="F").T)


def genes_within(n_entries: int, counts: sparse.csr_array) -> int:
    """How many genes make a batch of about `n_entries` pixels × genes."""
    return max(n_entries // counts.shape[1], MIN_BATCH_GENES)


def image_batches(
    counts: sparse.csr_array, batch_size: int | None, device: torch.device
) -> Iterator[Tensor]:
    """All genes in order."""
    size = batch_size or genes_within(DENOISER_BATCH_ENTRIES, counts)
    for start in range(0, counts.shape[0], size):
        yield images(counts, slice(start, start + size)).to(device)


def split_counts(
    counts: sparse.csr_array, share: float, rng: np.random.Generator
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Hold out each molecule with probability `share`. Poisson counts give independent parts."""
    held_out = counts.copy()
    held_out.data = rng.binomial(counts.data.astype(np.int64), share).astype(np.float32)
    held_out.eliminate_zeros()
    return counts - held_out, held_out


class GeneDataModule(TissueDataModule):
    """Training and validation genes. `train_idx` and `val_idx` index genes, not spots."""

    def __init__(
        self,
        counts: sparse.csr_array,
        genes: np.ndarray,
        batch_size: int,
        validation_size: float,
        max_steps: int | None,
    ) -> None:
        super().__init__()
        check_count("batch_size", batch_size)
        self.counts, self.max_steps = counts, max_steps
        self.batch_size = min(batch_size, genes_within(MAX_BATCH_ENTRIES, counts))
        n_validation = min(round(validation_size * len(genes)), MAX_VALIDATION_GENES)
        self.val_idx, self.train_idx = np.split(genes, [min(n_validation, len(genes) - 1)])
        self.genes_per_epoch = len(self.train_idx)
        if max_steps is not None:
            self.genes_per_epoch = min(
                self.genes_per_epoch, max_steps // MIN_EPOCHS * self.batch_size
            )

    def epochs_for(self, max_epochs: int) -> int:
        """The number of epochs that stays within both limits, and is at least one."""
        if self.max_steps is None:
            return max_epochs
        steps_per_epoch = -(-self.genes_per_epoch // self.batch_size)
        return int(np.clip(round(self.max_steps / steps_per_epoch), 1, max_epochs))

    def _loader(self, genes: np.ndarray, sampler: Sampler | None) -> DataLoader:
        def collate(batch: list[int]) -> tuple[Tensor, Tensor]:
            counts = self.counts[batch]
            log_factorials = torch.tensor(counts.data[counts.data > 1] + 1).lgamma().sum()
            return images(counts, slice(None)), log_factorials

        return DataLoader(genes.tolist(), self.batch_size, sampler=sampler, collate_fn=collate)

    def train_dataloader(self) -> DataLoader:
        """The rank's training genes, in a new order each epoch."""
        genes = self.own_share(self.train_idx)
        return self._loader(
            genes, RandomSampler(genes, num_samples=min(len(genes), self.genes_per_epoch))
        )

    def val_dataloader(self) -> DataLoader:
        """The held-out genes, the same on every rank so that all stop together."""
        return self._loader(self.val_idx, None)


class SplitCountsDataModule(TissueDataModule):
    """Pairs of seen and held-out counts, with weights that undo a bias to abundant genes."""

    STEPS_PER_EPOCH = 25
    COUNTS_PER_STEP = 100

    def __init__(self, seen: sparse.csr_array, held_out: sparse.csr_array) -> None:
        super().__init__()
        self.seen, self.held_out = seen, held_out

    def epochs_for(self, max_steps: int) -> int:
        """Fewer steps where the held-out counts are few enough to be learned by heart."""
        n_steps = min(max_steps, self.held_out.sum() / self.COUNTS_PER_STEP)
        return max(int(n_steps) // self.STEPS_PER_EPOCH, 1)

    def train_dataloader(self) -> DataLoader:
        """Genes drawn by the square root of their total, since rare ones teach little."""
        odds = np.sqrt(self.seen.sum(axis=1))
        own = self.own_share(np.flatnonzero(odds))
        batch_size = int(np.clip(DENOISER_BATCH_ENTRIES // self.seen.shape[1], 2, 128))
        sampler = WeightedRandomSampler(odds[own].tolist(), self.STEPS_PER_EPOCH * batch_size)

        def collate(genes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
            weights = torch.tensor(odds.mean() / odds[genes])
            return images(self.seen, genes), images(self.held_out, genes), weights

        return DataLoader(own.tolist(), batch_size, sampler=sampler, collate_fn=collate)
