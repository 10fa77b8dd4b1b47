"""A section with planted domains."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from tissuevi import _constants as keys
from tissuevi._checks import check_count

from ._layouts import Layout, place_spots, section, unit_square

MARKER_SHARE = 0.1
MARKER_FOLD = 2.5
_SPOTS_PER_DRAW = 10_000


def _planted_domains(position: np.ndarray, n_domains: int) -> np.ndarray:
    """Wavy layers of equal area, with the last domain as a round nucleus inside them."""
    x, y = position.T
    depth = y + 0.08 * np.sin(2 * np.pi * x)
    layer = depth.argsort().argsort() * (n_domains - 1) // len(depth)
    return np.where(np.hypot(x - 0.7, y - 0.5) < 0.17, n_domains - 1, layer)


def synthetic_tissue(
    n_spots: int = 2500,
    n_genes: int = 300,
    n_domains: int = 5,
    *,
    layout: Layout = "hex",
    depth: float = 100,
    seed: int = 0,
) -> AnnData:
    """A section of wavy layers and one nucleus, with the true domains in `obs["domain"]`.

    Each domain raises a random tenth of the genes 2.5-fold. Counts are overdispersed, and at the
    default depth too shallow to place a spot without its neighbours.

    Parameters
    ----------
    n_spots, n_genes, n_domains
        The size of the section.
    layout
        `"hex"` as on Visium, `"square"`, or `"cells"` at random positions.
    depth
        The median count per spot.
    seed
        The same seed gives the same tissue.
    """
    check_count("n_domains", n_domains, minimum=2)
    rng = np.random.default_rng(seed)
    coordinates = place_spots(n_spots, layout, rng)
    domain = _planted_domains(unit_square(coordinates), n_domains)
    is_marker = rng.random((n_domains, n_genes)) < MARKER_SHARE
    profiles = rng.lognormal(size=n_genes) * np.where(is_marker, MARKER_FOLD, 1)
    profiles /= profiles.sum(axis=1, keepdims=True)
    totals = depth * rng.lognormal(sigma=0.3, size=(n_spots, 1))

    blocks = []
    for start in range(0, n_spots, _SPOTS_PER_DRAW):
        spots = slice(start, start + _SPOTS_PER_DRAW)
        mean = totals[spots] * profiles[domain[spots]]
        blocks.append(sparse.csr_array(rng.poisson(rng.gamma(5, mean / 5))))
    adata = section(sparse.vstack(blocks), coordinates)
    names = [f"layer {number}" for number in range(1, n_domains)] + ["nucleus"]
    adata.obs[keys.TRUE_DOMAIN] = pd.Categorical.from_codes(domain, names)
    return adata
