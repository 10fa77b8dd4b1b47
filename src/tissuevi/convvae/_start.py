"""Start the linear path from the principal components of the Pearson residuals."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tissuevi.data import membership
from tissuevi.linalg import SparseMatrix, leading_eigenvectors

from ._networks import OffsetNetwork

# Genes with fewer counts than this, and pixels below this share of the mean size, count less.
RARE_TOTAL = 20
SMALL_PIXEL = 0.1
# Of large data, the most widely detected genes stand for the rest.
MAX_ENTRIES = 10_000_000


@torch.no_grad()
def start_from_components(
    network: OffsetNetwork, counts: sparse.csr_array, genes: np.ndarray
) -> None:
    """Set the loadings and their spreads from some `genes` of `counts`, genes × pixels."""
    n_entries = np.diff(counts.indptr)[genes]
    order = np.argsort(-n_entries, kind="stable")
    counts = counts[np.sort(genes[order[n_entries[order].cumsum() <= MAX_ENTRIES]])]
    sections = network.sections
    by_section = membership(sections.of_pixel.cpu().numpy()).T
    sizes, own_shares = sections.sizes.cpu().numpy()[:, 0], sections.shares.cpu().numpy()
    shares = own_shares * (by_section @ sizes) / sizes.sum()
    section_totals = (counts @ by_section).toarray()
    damping = 1 / np.sqrt(shares + SMALL_PIXEL * shares.mean())
    totals = counts.sum(axis=1).clip(min=1)
    # Otherwise each of a few abundant, noisy genes would take a component for itself.
    expected = section_totals**2 @ (by_section.T @ (own_shares * damping) ** 2)
    dispersion = (counts.power(2) @ damping**2 - expected) / totals
    dispersion = (dispersion / len(shares)).clip(min=1)
    weights = 1 / np.sqrt((totals + RARE_TOTAL) * np.sqrt(dispersion))
    scaled = counts.copy()
    scaled.data *= np.repeat(weights, np.diff(counts.indptr)) * damping[counts.indices]
    matrix, flipped = SparseMatrix.from_scipy(scaled), SparseMatrix.from_scipy(scaled.T)
    flat = torch.tensor(by_section.toarray() * (own_shares * damping)[:, None]).float()
    level = torch.tensor(weights[:, None] * section_totals).float()

    def gram(basis: Tensor) -> Tensor:
        scores = matrix @ basis - level @ (flat.T @ basis)
        return flipped @ scores - flat @ (level.T @ scores)

    n_latent = network.loadings.shape[1]
    axes = leading_eigenvectors(gram, len(shares), n_latent).numpy()
    loadings = np.zeros((len(shares), n_latent), np.float32)
    loadings[:, : axes.shape[1]] = axes * damping[:, None]
    loadings -= by_section @ (by_section.T @ (own_shares[:, None] * loadings))

    # What sampling noise cannot explain of the genes' coefficients, as a typical gene's share.
    z_scores = counts @ loadings / np.sqrt(totals)[:, None]
    excess = (z_scores**2 - shares @ loadings**2).sum(axis=0) / totals.sum()
    network.loadings.copy_(torch.tensor(loadings))
    network.log_spread.copy_(torch.tensor(np.log(excess.clip(min=1e-4)) / 2 - 1))
