"""Convolutions on the occupied pixels of a lattice.

Images are channels × pixels × genes. With genes last, gathering a window copies whole rows and
each convolution is one matrix product.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from tissuevi.linalg import SparseMatrix

from .grid import Lattice


class PixelMap(nn.Module):
    """A fixed sparse map between sets of pixels, applied to each channel."""

    def __init__(self, matrix: sparse.sparray) -> None:
        super().__init__()
        self.matrix = SparseMatrix.from_scipy(matrix.astype(np.float32))

    def forward(self, images: Tensor) -> Tensor:
        """Takes pixels × genes, with or without a leading axis of channels."""
        self.matrix = self.matrix.to(images.device)
        if images.ndim == 2:
            return self.matrix @ images
        return torch.stack([self.matrix @ channel for channel in images])


class ChannelMix(nn.Linear):
    """A 1 × 1 convolution."""

    def forward(self, images: Tensor) -> Tensor:
        """Mix the leading axis."""
        mixed = torch.addmm(self.bias[:, None], self.weight, images.flatten(1))
        return mixed.view(-1, *images.shape[1:])


class Convolution(nn.Module):
    """A convolution with a 3 × 3 or hexagonal kernel, on the given `Lattice.windows`."""

    def __init__(self, windows: sparse.csr_array, n_taps: int, n_in: int, n_out: int) -> None:
        super().__init__()
        self.gather, self.mix = PixelMap(windows), ChannelMix(n_in * n_taps, n_out)

    def forward(self, images: Tensor) -> Tensor:
        """Gather the windows, then mix taps and channels."""
        return self.mix(self.gather(images).view(self.mix.in_features, -1, images.shape[-1]))


class TransposedConvolution(nn.Module):
    """The transpose of `Convolution`."""

    def __init__(self, windows: sparse.csr_array, n_taps: int, n_in: int, n_out: int) -> None:
        super().__init__()
        self.mix, self.scatter = nn.Linear(n_in, n_out * n_taps, bias=False), PixelMap(windows.T)
        self.bias = nn.Parameter(torch.zeros(n_out, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Mix channels into taps, then add each tap onto its pixel."""
        taps = self.mix.weight @ images.flatten(1)
        return self.scatter(taps.view(len(self.bias), -1, images.shape[-1])) + self.bias


class Pyramid:
    """Two halvings of a lattice for the convolutions, then pooling to at most `max_pixels`.

    The pooling keeps the dense layers from growing with the grid.
    """

    def __init__(self, lattice: Lattice, max_pixels: int) -> None:
        self.n_taps, self.windows = lattice.n_taps, []
        for _ in range(2):
            lattice, windows = lattice.strided_windows()
            self.windows.append(windows)
        self.pooling = sparse.eye_array(len(lattice), format="csr")
        # Halving cannot merge sections, so it also ends when each is down to a few pixels.
        while len(lattice) > max_pixels and lattice.positions[:, 1:].max() > 1:
            lattice, sums = lattice.halved()
            self.pooling = sums @ self.pooling
        self.n_pixels = len(lattice)


def dense_layers(widths: Sequence[int]) -> nn.Sequential:
    """Linear layers, each followed by a ReLU."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in pairwise(widths)))


class ConvEncoder(nn.Module):
    """Two strided convolutions and dense layers, from pixels × genes to genes × features."""

    def __init__(self, pyramid: Pyramid, channels: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            Convolution(windows, pyramid.n_taps, *pair)
            for windows, pair in zip(pyramid.windows, pairwise([1, *channels]), strict=True)
        )
        self.pool = PixelMap(pyramid.pooling / pyramid.pooling.sum(axis=1)[:, None])
        self.dense = dense_layers([channels[-1] * pyramid.n_pixels, *widths])

    def forward(self, images: Tensor) -> Tensor:
        """The last hidden layer."""
        images = images[None]
        for convolution in self.convolutions:
            images = convolution(images).relu()
        return self.dense(self.pool(images).flatten(0, 1).T)


class ConvDecoder(nn.Module):
    """The mirror of `ConvEncoder`, from genes × latent to pixels × genes."""

    def __init__(
        self, pyramid: Pyramid, channels: Sequence[int], widths: Sequence[int], n_latent: int
    ) -> None:
        super().__init__()
        self.n_pixels = pyramid.n_pixels
        self.dense = dense_layers([n_latent, *widths[::-1], channels[-1] * self.n_pixels])
        self.unpool = PixelMap(pyramid.pooling.T)
        self.coarse = TransposedConvolution(pyramid.windows[1], pyramid.n_taps, *channels[::-1])
        self.fine = TransposedConvolution(pyramid.windows[0], pyramid.n_taps, channels[0], 1)

    def forward(self, latent: Tensor) -> Tensor:
        """The maps before any link function."""
        images = self.dense(latent).T.reshape(-1, self.n_pixels, len(latent))
        return self.fine(self.coarse(self.unpool(images)).relu())[0]
