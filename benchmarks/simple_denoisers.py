"""Denoisers with no network, and the held-out score that all denoisers get."""

import numpy as np
import torch
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import xlogy

import tissuevi as tvi


def split_in_half(adata, seed=0):
    """Genes seen in ten spots, with each molecule dealt to the training or the test half."""
    adata = adata[:, (adata.X > 0).sum(axis=0).A1 >= 10].copy()
    whole = adata.X.copy()
    adata.X.data = np.random.default_rng(seed).binomial(whole.data, 0.5).astype(whole.dtype)
    adata.X.eliminate_zeros()
    keep = np.ix_(adata.X.sum(axis=1).A1 > 0, adata.X.sum(axis=0).A1 > 0)
    held_out = (whole - adata.X).toarray()[keep].astype(np.float32)
    return adata[keep[0].ravel(), keep[1].ravel()].copy(), held_out


def flat_mean(counts):
    return np.outer(counts.sum(axis=1), counts.sum(axis=0) / counts.sum())


def deviances(counts, mean):
    mean = np.maximum(mean, 1e-8)
    return 2 * (xlogy(counts, counts / mean) - counts + mean).sum(axis=0, dtype=float)


def gain(train, held_out, mean):
    """The percentage of the flat mean's held-out deviance that `mean` removes."""
    flat = flat_mean(train.X.toarray().astype(np.float32))
    return 100 * (1 - deviances(held_out, mean).sum() / deviances(held_out, flat).sum())


def gamma_poisson(train):
    return tvi.tl.gamma_poisson_denoise(train, library_size="observed").to_numpy()


def kernel_smoothing(train):
    """A Gaussian kernel, shrunk to the flat mean; each gene's settings by leave-one-out."""
    counts, points = train.X.toarray().astype(np.float32), train.obsm["spatial"]
    flat, tree = flat_mean(counts), KDTree(points)
    spacing = np.median(tree.query(points, [2])[0])
    best, estimate = deviances(counts, flat), flat.copy()
    for width in spacing * np.array([0.7, 1, 1.5, 2.5, 4]):
        kernel = sparse.csr_array(tree.sparse_distance_matrix(tree, 3 * width), dtype=np.float32)
        kernel.data = np.exp(-((kernel.data / np.float32(width)) ** 2) / 2)
        kernel.setdiag(0)
        observed = (train.X.T.astype(np.float32) @ kernel.toarray()).T
        expected = np.outer(kernel @ counts.sum(axis=1), counts.sum(axis=0) / counts.sum())
        for prior in (1, 5, 25):
            error = deviances(counts, flat * (observed + prior) / (expected + prior))
            wins = error < best
            best[wins] = error[wins]
            ratio = (observed + counts + prior)[:, wins] / (expected + flat + prior)[:, wins]
            estimate[:, wins] = flat[:, wins] * ratio
    return estimate


def poisson_nmf(train, rank, n_steps=100):
    """Multiplicative updates of the Poisson likelihood, on the non-zero counts."""
    rng = torch.Generator().manual_seed(0)
    counts = torch.tensor(train.X.toarray(), dtype=torch.float32).to_sparse_csr()
    flipped = counts.t().to_sparse_csr()
    spots, genes = (0.5 + torch.rand(size, rank, generator=rng) for size in counts.shape)
    for _ in range(n_steps):
        for matrix, own, other in ((counts, spots, genes), (flipped, genes, spots)):
            ratio = torch.sparse.sampled_addmm(matrix, own, other.T, beta=0)
            ratio.values().copy_(matrix.values() / (ratio.values() + 1e-12))
            own.mul_((ratio @ other) / other.sum(dim=0)).clamp_(min=1e-10)
    # A small share of the flat mean keeps a rate near zero from costing without bound.
    return 0.98 * (spots @ genes.T).numpy() + 0.02 * flat_mean(counts.to_dense().numpy())


def simple_gains(train, held_out):
    """The NMF's rank is picked on the held-out half, which flatters it."""
    return {
        "Gamma-Poisson": gain(train, held_out, gamma_poisson(train)),
        "kernel": gain(train, held_out, kernel_smoothing(train)),
        "NMF": max(gain(train, held_out, poisson_nmf(train, rank)) for rank in (3, 5, 10, 20)),
    }
