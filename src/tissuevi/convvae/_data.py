"""Minibatches of genes, made into images only when they are needed."""

import numpy as np
import torch
from scipy import sparse
from scvi import REGISTRY_KEYS
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, Sampler, WeightedRandomSampler

from tissuevi.base import Split, TissueDataModule
from tissuevi.data import check_count

from .grid import genes_within, images

# The limit on pixels × genes in one batch, which bounds the time on large grids.
MAX_BATCH_ENTRIES = 500_000
MAX_VALIDATION_GENES = 128
# Where all genes would take too many steps, an epoch draws some of them.
MIN_EPOCHS = 2
# The share of each count that the autoencoder does not see, and the denoiser learns to predict.
HELD_OUT_SHARE = 0.2


def gene_batch(counts: sparse.csr_array) -> dict[str, Tensor]:
    """Genes × pixels, and each gene's sum of log(count!), which is cheaper from sparse counts."""
    logs = torch.tensor(counts.data + 1).lgamma()
    sums = torch.segment_reduce(logs, "sum", offsets=torch.tensor(counts.indptr), unsafe=True)
    return {REGISTRY_KEYS.X_KEY: images(counts, slice(None)).T, "log_factorials": sums}


class GeneDataModule(TissueDataModule):
    """Training and validation genes. `train_idx` and `val_idx` index genes, not spots."""

    def __init__(
        self,
        counts: sparse.csr_array,
        genes: np.ndarray,
        batch_size: int,
        split: Split,
        max_steps: int | None,
    ) -> None:
        super().__init__()
        check_count("batch_size", batch_size)
        self.counts, self.max_steps = counts, max_steps
        self.batch_size = min(batch_size, genes_within(MAX_BATCH_ENTRIES, counts))
        if split.train is None:
            split = Split(None, min(split.validation, MAX_VALIDATION_GENES / len(genes)))
        self.train_idx, self.val_idx, self.test_idx = split.of(genes)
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
        def collate(batch: list[int]) -> dict[str, Tensor]:
            return gene_batch(self.counts[batch])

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
    ENTRIES_PER_STEP, MAX_BATCH_SIZE = 80_000, 512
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
        batch_size = int(
            np.clip(self.ENTRIES_PER_STEP // self.seen.shape[1], 2, self.MAX_BATCH_SIZE)
        )
        sampler = WeightedRandomSampler(odds[own].tolist(), self.STEPS_PER_EPOCH * batch_size)

        def collate(genes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
            weights = torch.tensor(odds.mean() / odds[genes])
            return images(self.seen, genes), images(self.held_out, genes), weights

        return DataLoader(own.tolist(), batch_size, sampler=sampler, collate_fn=collate)
