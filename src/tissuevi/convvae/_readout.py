"""What a trained module says about the genes' patterns. Counts are genes × pixels."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from tissuevi.data import membership
from tissuevi.spatial import neighbor_mean

from ._data import MAX_BATCH_ENTRIES, gene_batch
from ._layers import PixelMap
from ._module import SpatialConvVAEModule
from ._networks import OffsetNetwork
from .grid import Lattice, genes_within, image_batches, images

_N_EXAMPLE_GENES = 256


def _most_abundant(counts: sparse.csr_array) -> np.ndarray:
    return np.argsort(-counts.sum(axis=1), kind="stable")[:_N_EXAMPLE_GENES]


@torch.no_grad()
def posteriors(
    module: SpatialConvVAEModule, counts: sparse.csr_array, batch_size: int | None = None
) -> np.ndarray:
    """The means and the standard deviations, each genes × n_latent."""
    if isinstance(network := module.network, OffsetNetwork) and network.encoder is None:
        # Without convolutions of its own, this latent needs no images.
        sections = membership(module.sections.of_pixel.cpu().numpy()).toarray()
        sums = counts @ np.column_stack([sections.T, network.patterns().cpu().numpy()])
        totals, evidence = torch.tensor(sums, device=module.device).tensor_split([len(sections)], 1)
        return torch.stack(network.posterior(totals.T, evidence)[:2]).cpu().numpy()
    size = batch_size or genes_within(MAX_BATCH_ENTRIES, counts)
    batches = image_batches(counts, size, module.device)
    parts = [torch.stack(module.network.encode(batch)[:2]) for batch in batches]
    return torch.cat(parts, dim=1).cpu().numpy()


@torch.no_grad()
def elbo_terms(
    module: SpatialConvVAEModule, counts: sparse.csr_array, batch_size: int | None
) -> Tensor:
    """Each gene's reconstruction error, and its KL divergence."""
    size, parts = batch_size or genes_within(MAX_BATCH_ENTRIES, counts), []
    for start in range(0, counts.shape[0], size):
        _, _, output = module(gene_batch(counts[start : start + size]))
        parts.append(torch.stack([*output.reconstruction_loss.values(), *output.kl_local.values()]))
    return torch.cat(parts, dim=1).cpu()


@torch.no_grad()
def denoised(
    module: SpatialConvVAEModule, counts: sparse.csr_array, batch_size: int | None = None
) -> Iterator[Tensor]:
    """Pixels × genes, a batch of genes at a time."""
    patterns = module.denoiser_patterns()
    size = batch_size or genes_within(MAX_BATCH_ENTRIES // 2, counts)
    for batch in image_batches(counts, size, module.device):
        yield module.denoise(batch, patterns)


@torch.no_grad()
def decoded_folds(module: SpatialConvVAEModule, latent: Tensor) -> np.ndarray:
    """Pixels × latents: the fold changes over the mean that `latent` decodes to."""
    maps = [module.network.decode(part.to(module.device)) for part in latent.float().split(16)]
    return module.fold_changes(torch.cat(maps, dim=1)).cpu().numpy()


@torch.no_grad()
def spatial_scores(
    module: SpatialConvVAEModule,
    counts: sparse.csr_array,
    lattice: Lattice,
    is_denoised: np.ndarray,
) -> np.ndarray:
    """The spread of each gene's denoised fold change, counting only what neighbours share.

    Twice the square root stands in for the logarithm, which silent regions would dominate. Where
    a gene is not `is_denoised`, the linear path alone gives that without making any map.
    """
    around, shares = PixelMap(neighbor_mean(lattice.adjacency())), module.shares
    squares, parts = torch.zeros(counts.shape[0], device=module.device), []
    chosen = torch.tensor(is_denoised, device=module.device)
    for rates in denoised(module, counts[is_denoised]):
        roots = module.sections.centred(2 * module.fold_changes(rates).sqrt())
        parts.append(shares @ (roots * around(roots)))
    squares[chosen] = torch.cat(parts)
    if not is_denoised.all():
        patterns = cast(Tensor, module.denoiser_patterns())
        latent = torch.tensor(posteriors(module, counts)[0], device=module.device)
        linear = (latent @ ((shares[:, None] * patterns).T @ around(patterns)) * latent).sum(dim=1)
        # The denoiser has its own view of how far to trust the linear path.
        trust = (squares / linear)[chosen & (linear > 0)].nanmedian().nan_to_num(1.0)
        squares = squares.where(chosen, trust * linear)
    return squares.clamp(min=0).sqrt().cpu().numpy() * (np.diff(counts.indptr) > 0)


@torch.no_grad()
def mean_fold(
    module: SpatialConvVAEModule, counts: sparse.csr_array, weights: np.ndarray
) -> np.ndarray:
    """Each pixel's denoised fold change, averaged over the genes."""
    folds = torch.cat([module.fold_changes(rates) for rates in denoised(module, counts)], dim=1)
    return folds.cpu().numpy() @ (weights / weights.sum())


@torch.no_grad()
def smooth_log_folds(
    module: SpatialConvVAEModule, counts: sparse.csr_array, lattice: Lattice
) -> Iterator[np.ndarray]:
    """Each gene's denoised log fold change, averaged over neighbouring pixels."""
    blur = PixelMap(lattice.blur())
    for rates in denoised(module, counts):
        yield from blur(module.fold_changes(rates)).log().T.cpu().numpy()


def map_correlations(
    module: SpatialConvVAEModule, counts: sparse.csr_array, lattice: Lattice, query: int
) -> np.ndarray:
    """How each gene's measured map correlates with that of the gene `query`.

    A pixel is summed with those around it. No gene borrows from another, as decoded maps do.
    """
    sections = module.sections
    around = PixelMap(lattice.adjacency() + sparse.eye_array(len(lattice), dtype=np.float32))
    around, shares = around.to(module.device), sections.shares[:, None]
    unit = around(module.sizes + 0.1 * module.sizes.mean()).sqrt()

    def unit_maps(batch: Tensor) -> Tensor:
        return F.normalize(around(batch - shares * sections.totals(batch)) / unit, dim=0)

    wanted = unit_maps(images(counts, [query]).to(module.device))[:, 0]
    batches = image_batches(counts, None, module.device)
    return torch.cat([wanted @ unit_maps(batch) for batch in batches]).cpu().numpy()


def saliency(
    module: SpatialConvVAEModule, counts: sparse.csr_array, latent_dim: int | None
) -> np.ndarray:
    """How one latent, or the latent's length, answers to each pixel's share of a gene's counts."""
    examples = _most_abundant(counts)
    total = torch.zeros(counts.shape[1], device=module.device)
    for genes in np.array_split(examples, -(-len(examples) // 16)):
        batch = images(counts, genes).to(module.device).requires_grad_()
        with torch.enable_grad():
            mean = module.network.encode(batch).mean
            response = mean.norm(dim=1) if latent_dim is None else mean[:, latent_dim]
            (gradient,) = torch.autograd.grad(response.sum(), batch)
        total += gradient @ batch.detach().sum(dim=0)
    return total.cpu().numpy() / len(examples)
