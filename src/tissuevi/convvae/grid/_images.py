"""Genes as images, made a batch at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

# Pixels × genes in one batch. This suits the caches.
BATCH_ENTRIES = 100_000
MIN_BATCH_GENES = 16


def images(counts: sparse.csr_array, genes: np.ndarray | list[int] | slice) -> Tensor:
    """Dense pixels × genes, from the sparse genes × pixels."""
    return torch.from_numpy(counts[genes].toarray(order="F").T)


def genes_within(n_entries: int, counts: sparse.csr_array) -> int:
    """How many genes make a batch of about `n_entries` pixels × genes."""
    return max(n_entries // counts.shape[1], MIN_BATCH_GENES)


def image_batches(
    counts: sparse.csr_array, batch_size: int | None = None, device: torch.device | str = "cpu"
) -> Iterator[Tensor]:
    """All genes in order."""
    size = batch_size or genes_within(BATCH_ENTRIES, counts)
    for start in range(0, counts.shape[0], size):
        yield images(counts, slice(start, start + size)).to(device)
