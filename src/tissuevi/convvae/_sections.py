"""Sums and means within each section, so that a gene's level in a section is not its pattern."""

import numpy as np
import torch
from torch import Tensor, nn

from .grid import Lattice


class Sections(nn.Module):
    """Maps are pixels × genes. `shares` is each pixel's share of its own section's counts."""

    shares: Tensor
    of_pixel: Tensor
    sizes: Tensor

    def __init__(self, lattice: Lattice, pixel_sizes: Tensor) -> None:
        super().__init__()
        section = lattice.positions[:, 0]
        pixel_sizes = pixel_sizes + 1e-9  # Keeps the shares of an empty section defined.
        self.lengths = np.bincount(section).tolist()
        self.register_buffer("of_pixel", torch.tensor(section), persistent=False)
        self.register_buffer("sizes", self.sums(pixel_sizes[:, None]), persistent=False)
        self.register_buffer("shares", pixel_sizes / self.sizes[section, 0], persistent=False)

    def sums(self, maps: Tensor) -> Tensor:
        """Sections × genes."""
        return torch.stack([part.sum(dim=0) for part in maps.split(self.lengths)])

    def means(self, maps: Tensor) -> Tensor:
        """Sections × genes, with pixels weighed by their shares."""
        parts = zip(self.shares.split(self.lengths), maps.split(self.lengths), strict=True)
        return torch.stack([shares @ part for shares, part in parts])

    def spread(self, values: Tensor) -> Tensor:
        """Sections × genes at each pixel; a single row is left to broadcast."""
        return values if len(values) == 1 else values.index_select(0, self.of_pixel)

    def totals(self, counts: Tensor) -> Tensor:
        """Each gene's total in each pixel's section, kept above zero."""
        return self.spread(self.sums(counts).clamp(min=1e-3))

    def centred(self, maps: Tensor) -> Tensor:
        """With a mean of zero in each section."""
        return maps - self.spread(self.means(maps))

    def relative(self, maps: Tensor) -> Tensor:
        """With a mean of one in each section."""
        return maps / self.spread(self.means(maps).clamp(min=1e-30))
