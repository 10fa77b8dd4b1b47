"""What the user or the preset chose, and what was measured in the tissue."""

from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from tissuevi.spatial import USUAL, Neighborhoods

MAX_SMOOTHING_STEPS = 100


@dataclass(frozen=True)
class PreprocessingSettings:
    """The defaults are those of the default preset."""

    gene_selection: Literal["autocorrelation", "seurat_v3"] = "autocorrelation"
    n_top_genes: int = 2000
    n_pooled_genes: int = 5000  # in shallow data each gene says little, so more are worth it
    target_sum: float | None = None  # None: the median library size
    gene_scaling: float = 0.5  # 1 gives every gene the same variance, and 0 leaves each its own
    n_components: int | None = 40  # None: the network sees the genes themselves
    whitening: float = 0.5
    pool_size: int | None = None  # None: measured
    smoothing: float | None = None  # None: `assumed_smoothing`, or else measured
    assumed_smoothing: float | None = None
    follows_smoothing: bool = True  # attention and every clustering method; else only the consensus
    n_neighbors: int = 6
    symmetric_graph: bool = True
    neighborhoods: Neighborhoods = USUAL
    reliable_depth: float = 0.1  # spots below this share of the median library size weigh less
    # A spot with fewer counts, or with less than this share of the median, is a weak witness.
    enough_counts: float = 4
    enough_share: float = 0.1

    def self_weight_at(self, smoothing: float) -> float:
        """The less smoothing, the more a spot counts in its own embedding; a neighbour counts 1."""
        return 1 + 6 / max(smoothing, 0.1) ** 2 if self.follows_smoothing else 1


@dataclass(frozen=True)
class Scale:
    """The size of the tissue's structures, as chosen or else as measured."""

    pool_size: int
    smoothing: float
    self_weight: float


def check_smoothing(smoothing: object) -> None:
    """Refuse anything but a number of diffusion steps."""
    is_number = isinstance(smoothing, int | float | np.number) and not isinstance(smoothing, bool)
    if not (is_number and 0 <= cast(float, smoothing) <= MAX_SMOOTHING_STEPS):
        raise ValueError(
            f"smoothing must be a number from 0 to {MAX_SMOOTHING_STEPS}, not {smoothing!r}."
        )
