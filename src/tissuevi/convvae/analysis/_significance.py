"""Test each gene for a spatial pattern, on its raw counts.

The network plays no part here: it shares information between neighbours, so a test on its output
would find patterns in noise.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse, stats

from tissuevi.convvae.grid import Lattice, Spots, genes_within, image_batches
from tissuevi.data import members
from tissuevi.linalg import SparseMatrix
from tissuevi.spatial import MoranTest, neighbor_mean

# The false discovery rate at which a gene counts as having a pattern.
FDR = 0.05
MIN_TESTED_PIXELS = 8
MIN_PIXELS = 50
MAX_SCALES = 6
MIN_SUREST = 1500
_BATCH_ENTRIES = 400_000
MIN_REFERENCE_GENES, MAX_CANDIDATES = 30, 3000
MAX_REFERENCE_PIXELS = 1000
# If a tenth of the genes rise tenfold in half of the tissue, the others' share spreads by 0.3.
MAX_REFERENCE_SPREAD = 0.5


def _multiscale_pvalues(
    counts: sparse.csr_array, sizes: np.ndarray, lattice: Lattice
) -> np.ndarray:
    """Moran's test on the pixels and on ever larger bins of them, joined by Simes' rule."""
    # Each scale has a matrix that takes the used pixels of the last one to its own.
    scales: list[tuple[SparseMatrix, MoranTest]] = []
    pooling = sparse.eye_array(len(lattice), dtype=np.float32, format="csr")
    while not scales or (len(lattice) >= MIN_PIXELS and len(scales) < MAX_SCALES):
        used = np.flatnonzero(sizes > 0)
        test = MoranTest(sizes[used], lattice.adjacency()[used][:, used])
        scales.append((SparseMatrix.from_scipy(pooling[used]), test))
        lattice, sums = lattice.halved()
        pooling, sizes = sums[:, used], sums @ sizes
    moments: list[list[torch.Tensor]] = []
    for batch in image_batches(counts, genes_within(_BATCH_ENTRIES, counts)):
        moments.append([])
        for pool, test in scales:
            batch = pool @ batch if pool.shape[0] < len(batch) else batch
            moments[-1].append(test.moments(batch))
    by_scale = [
        test.pvalues(torch.cat(each, dim=1))
        for (_, test), *each in zip(scales, *moments, strict=True)
    ]
    ranks = np.arange(1, len(by_scale) + 1)[:, None]
    return (np.sort(by_scale, axis=0) * len(by_scale) / ranks).min(axis=0)


def _flat_reference(counts: sparse.csr_array, sizes: np.ndarray, lattice: Lattice) -> np.ndarray:
    """Each pixel's counts of the third of the abundant genes that vary least against each other.

    If those have a strong pattern themselves, no genes are flat, and the `sizes` stand.
    """
    totals = counts.sum(axis=1)
    genes = np.argsort(-totals, kind="stable")[: min(np.count_nonzero(totals), MAX_CANDIDATES)]
    binned = counts = counts[genes]
    reference = sizes
    while len(lattice) > MAX_REFERENCE_PIXELS:
        lattice, sums = lattice.halved()
        binned, reference = binned @ sums.T, sums @ reference
    maps, around = (binned.toarray() / totals[genes, None]).T, neighbor_mean(lattice.adjacency())
    plain = reference

    def variances(maps: np.ndarray, against: np.ndarray) -> np.ndarray:
        shares = (against / against.sum())[:, None]
        residuals = (maps - shares) / np.sqrt(shares + 0.1 * shares.mean())
        return (residuals * (around @ residuals)).sum(axis=0)

    for _ in range(3):
        flattest = np.argsort(variances(maps, reference))[: len(genes) // 3]
        reference = maps[:, flattest] @ totals[genes[flattest]]
    if variances(reference[:, None] / reference.sum(), plain) > MAX_REFERENCE_SPREAD**2:
        return sizes
    # A pixel without any of them still has a size.
    return counts[flattest].sum(axis=0) + 0.5 * sizes / sizes.mean()


def _section_pvalues(counts: sparse.csr_array, sizes: np.ndarray, lattice: Lattice) -> np.ndarray:
    """Whether each gene's share of a pixel's counts has a pattern.

    Where strong genes rise, the share of every other gene falls. So a gene must also show a
    pattern against the flattest genes.
    """
    pvalues = _multiscale_pvalues(counts, sizes, lattice)
    candidates = np.flatnonzero(pvalues < 0.05)
    if len(candidates) and np.count_nonzero(np.diff(counts.indptr)) >= MIN_REFERENCE_GENES:
        reference = _flat_reference(counts, sizes, lattice)
        again = _multiscale_pvalues(counts[candidates], reference, lattice)
        pvalues[candidates] = np.maximum(pvalues[candidates], again)
    return pvalues


def spatial_pvalues(counts: sparse.csr_array, sizes: np.ndarray, lattice: Lattice) -> np.ndarray:
    """Test each section alone, since a gene's level may differ between them, and join by Fisher."""
    by_section = []
    for pixels in members(lattice.positions[:, 0]):
        if np.count_nonzero(sizes[pixels]) >= MIN_TESTED_PIXELS:
            own = counts if len(pixels) == len(lattice) else counts[:, pixels]
            section = Lattice(lattice.kind, lattice.positions[pixels])
            by_section.append(_section_pvalues(own, sizes[pixels], section))
    if len(by_section) < 2:
        return by_section[0] if by_section else np.ones(counts.shape[0])
    return stats.combine_pvalues(np.clip(by_section, 1e-300, 1), axis=0).pvalue


@dataclass
class TestedGenes:
    """`counts`, genes × pixels, with their tests, which are run once and only if needed."""

    counts: sparse.csr_array
    spots: Spots

    @cached_property
    def pvalues(self) -> np.ndarray:
        """Of the test for any spatial pattern."""
        return spatial_pvalues(self.counts, self.spots.pixel_sizes, self.spots.grid.lattice)

    @cached_property
    def qvalues(self) -> np.ndarray:
        """The false discovery rates."""
        return stats.false_discovery_control(self.pvalues)

    def surest(self, n_entries: int | None) -> np.ndarray:
        """The genes with the lowest p-values that fit into so many pixels × genes, if limited."""
        n_genes = (
            np.inf if n_entries is None else max(n_entries // self.counts.shape[1], MIN_SUREST)
        )
        return stats.rankdata(self.pvalues, method="min") <= n_genes
