"""Principal components of the scaled genes."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tissuevi.linalg import ShiftedSparse, leading_eigenvectors


@dataclass
class Components:
    """Principal components of the standardised genes, each divided by its `unit`."""

    loadings: np.ndarray
    unit: np.ndarray

    @classmethod
    def fit(cls, genes: ShiftedSparse, n_components: int) -> Self:
        """Find the leading components."""
        loadings = leading_eigenvectors(
            lambda basis: genes.transposed_times(genes @ basis), genes.shape[1], n_components
        )
        return cls(loadings.numpy(), np.ones(loadings.shape[1], dtype=np.float32))

    def rescaled(self, scores: Tensor, whitening: float) -> Self:
        """With the units that give `scores` a mean variance of one; 1 whitens them fully."""
        spread = scores.square().mean(dim=0).sqrt().numpy()
        unit = spread**whitening
        return replace(self, unit=unit * np.sqrt(np.mean((spread / unit) ** 2)))

    def leading(self, n_components: int) -> Self:
        """With only the first components."""
        return type(self)(self.loadings[:, :n_components], self.unit[:n_components])

    def transform(self, genes: ShiftedSparse) -> Tensor:
        """Spots × components."""
        return genes @ torch.tensor(self.loadings / self.unit)

    def restore(self, scores: np.ndarray, genes: np.ndarray | slice) -> np.ndarray:
        """The standardised values of the `genes` columns that `scores` stand for."""
        return scores @ (self.loadings[genes] * self.unit).T
