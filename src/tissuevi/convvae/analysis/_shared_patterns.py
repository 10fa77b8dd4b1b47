"""The patterns that several genes share, and how strongly each gene follows them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tissuevi.convvae.grid import Lattice, images
from tissuevi.data import membership
from tissuevi.linalg import SparseMatrix, leading_eigenvectors

MAX_PATTERNS = 20
# The patterns are found in this many of the surest genes, or in fewer on a large grid.
MIN_GENES, MAX_GENES, MAX_ENTRIES = 200, 2000, 12_000_000
# Genes whose Moran's I has a larger z-score than this are toned down.
STRONG = 50


@dataclass
class Residuals:
    """The Pearson residuals of `counts`, genes × pixels, against each gene's level in a section."""

    counts: sparse.csr_array
    sizes: np.ndarray
    lattice: Lattice

    def __len__(self) -> int:
        return self.counts.shape[0]

    def __getitem__(self, genes: np.ndarray) -> Self:
        return self.with_counts(self.counts[genes])

    def with_counts(self, counts: sparse.csr_array) -> Self:
        """Other genes on the same pixels."""
        return replace(self, counts=counts)

    @property
    def n_affordable(self) -> int:
        """How many genes `shared_patterns` should get."""
        return int(np.clip(MAX_ENTRIES // len(self.lattice), MIN_GENES, MAX_GENES))

    @cached_property
    def _parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Residuals are `(counts * damping - totals @ flat) / spreads`."""
        sections = membership(self.lattice.positions[:, 0])
        shares = self.sizes / (sections.T @ (sections @ self.sizes) + 1e-9)
        damping = (self.sizes / self.sizes.mean() + 0.1) ** -0.5
        flat = sections.toarray() * shares * damping
        sums = self.counts @ np.vstack([sections.toarray(), flat * damping]).T.astype(np.float32)
        totals, crossed = np.hsplit(sums.astype(float), 2)
        squares = self.counts.power(2) @ np.float32(damping**2) + totals**2 @ (flat**2).sum(axis=1)
        squares -= 2 * (totals * crossed).sum(axis=1)
        return damping, totals, flat, np.sqrt(squares.clip(min=0) / len(damping))[:, None] + 1e-6

    def dense(self) -> Tensor:
        """Pixels × genes, at a variance of one."""
        damping, totals, flat, spreads = (torch.tensor(part).float() for part in self._parts)
        damped = images(self.counts, slice(None)).mul_(damping[:, None])
        return damped.addmm_(flat.T, totals.T, alpha=-1).div_(spreads.T)

    def z_scores(self, patterns: np.ndarray) -> np.ndarray:
        """Genes × `patterns`, which are orthonormal."""
        damping, totals, flat, spreads = self._parts
        damped = (patterns * damping[:, None]).astype(np.float32)
        return (self.counts @ damped - totals @ (flat @ patterns)) / spreads

    def levels(self) -> np.ndarray:
        """What one and the same fold change does to each gene's z-scores, up to a factor."""
        _, totals, _, spreads = self._parts
        return totals.sum(axis=1) / spreads[:, 0]


def shared_patterns(
    residuals: Residuals, n_patterns: int | None = None, min_patterns: int = 1
) -> np.ndarray:
    """Pixels × patterns: the principal axes of the smoothed genes.

    By default those that are stronger than any among the same residuals with random signs.
    """
    maps, lattice = residuals.dense(), residuals.lattice
    links, blur = (SparseMatrix.from_scipy(each) for each in (lattice.adjacency(), lattice.blur()))
    moran = (maps * (links @ maps)).sum(dim=0) / (2 * len(links.values)) ** 0.5
    maps /= (1 + moran.clamp(min=0) / STRONG).sqrt()

    def axes(maps: Tensor, n_axes: int) -> tuple[Tensor, Tensor]:
        def gram(basis: Tensor) -> Tensor:
            return blur @ (blur @ (maps @ (maps.T @ (blur.T @ (blur.T @ basis)))))

        vectors = leading_eigenvectors(gram, len(maps), n_axes)
        return vectors, (vectors * gram(vectors)).sum(dim=0)

    patterns, strengths = axes(maps, n_patterns or MAX_PATTERNS)
    if n_patterns is None:
        signs = torch.empty_like(maps).bernoulli_(generator=torch.Generator().manual_seed(0))
        noise = axes(signs.sub_(0.5).mul_(2).mul_(maps), 4)[1][:1].sum()
        patterns = patterns[:, : max(int((strengths > 1.05 * noise).sum()), min_patterns)]
    # Genes without any counts have no axis.
    return patterns.numpy() if patterns.shape[1] else np.zeros((len(maps), 1), np.float32)
