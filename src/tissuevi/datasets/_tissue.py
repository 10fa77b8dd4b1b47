"""Sections with planted domains."""

import numpy as np
import pandas as pd
from anndata import AnnData, concat
from mudata import MuData
from scipy import sparse

from tissuevi.data import check_count, keys

from ._layouts import Layout, place_spots, section, unit_square

MARKER_SHARE = 0.1
MARKER_FOLD = 2.5
_SPOTS_PER_DRAW = 10_000


def _planted_domains(position: np.ndarray, n_domains: int, has_nucleus: bool = True) -> np.ndarray:
    """Wavy layers of equal area, with the last domain as a round nucleus inside them."""
    check_count("n_domains", n_domains, minimum=2)
    x, y = position.T
    depth = y + 0.08 * np.sin(2 * np.pi * x)
    layer = depth.argsort().argsort() * (n_domains - 1) // len(depth)
    return np.where(has_nucleus & (np.hypot(x - 0.7, y - 0.5) < 0.17), n_domains - 1, layer)


def _profiles(n_domains: int, n_genes: int, rng: np.random.Generator) -> np.ndarray:
    is_marker = rng.random((n_domains, n_genes)) < MARKER_SHARE
    return rng.lognormal(size=n_genes) * np.where(is_marker, MARKER_FOLD, 1)


def _measure(
    coordinates: np.ndarray,
    domain: np.ndarray,
    profiles: np.ndarray,
    depth: float,
    rng: np.random.Generator,
) -> AnnData:
    profiles = profiles / profiles.sum(axis=1, keepdims=True)
    totals, blocks = depth * rng.lognormal(sigma=0.3, size=(len(domain), 1)), []
    for start in range(0, len(domain), _SPOTS_PER_DRAW):
        spots = slice(start, start + _SPOTS_PER_DRAW)
        mean = totals[spots] * profiles[domain[spots]]
        blocks.append(sparse.csr_array(rng.poisson(rng.gamma(5, mean / 5))))
    adata = section(sparse.vstack(blocks), coordinates)
    names = [f"layer {number}" for number in range(1, len(profiles))] + ["nucleus"]
    adata.obs[keys.TRUE_DOMAIN] = pd.Categorical.from_codes(domain, names)
    return adata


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
    rng = np.random.default_rng(seed)
    coordinates = place_spots(n_spots, layout, rng)
    domain = _planted_domains(unit_square(coordinates), n_domains)
    return _measure(coordinates, domain, _profiles(n_domains, n_genes, rng), depth, rng)


def synthetic_study(
    n_sections: int = 4,
    n_spots: int = 1600,
    n_genes: int = 300,
    n_domains: int = 5,
    *,
    batch_effect: float = 0.5,
    layout: Layout = "hex",
    depth: float = 200,
    seed: int = 0,
) -> AnnData:
    """Sections like `synthetic_tissue`, on top of each other and named in `obs["section"]`.

    Every second one lacks the nucleus and has `obs["condition"] == "control"`. In each, every gene
    is multiplied by a log-normal factor whose sigma is `batch_effect`.
    """
    check_count("n_sections", n_sections)
    rng = np.random.default_rng(seed)
    profiles, sections = _profiles(n_domains, n_genes, rng), {}
    for number in range(n_sections):
        coordinates, is_case = place_spots(n_spots, layout, rng), number % 2 == 0
        domain = _planted_domains(unit_square(coordinates), n_domains, has_nucleus=is_case)
        factors = rng.lognormal(sigma=batch_effect, size=n_genes)
        adata = sections[f"s{number + 1}"] = _measure(
            coordinates, domain, profiles * factors, depth, rng
        )
        adata.obs[keys.CONDITION] = pd.Categorical.from_codes(
            [int(is_case)] * n_spots, ["control", "case"]
        )
    return concat(sections, label=keys.SECTION, index_unique="-")


def synthetic_multimodal(
    n_spots: int = 2500,
    n_genes: int = 300,
    n_proteins: int = 30,
    n_domains: int = 5,
    *,
    layout: Layout = "cells",
    seed: int = 0,
) -> MuData:
    """`synthetic_tissue` as `"rna"` and `"protein"` counts, neither of which shows every domain.

    The layers differ only in RNA, and the nucleus differs from them only in protein. The MuData
    itself holds `obs["domain"]` and `obsm["spatial"]`.
    """
    rng = np.random.default_rng(seed)
    coordinates = place_spots(n_spots, layout, rng)
    layer, domain = (
        _planted_domains(unit_square(coordinates), n_domains, has_nucleus)
        for has_nucleus in (False, True)
    )
    rna = _measure(coordinates, layer, _profiles(n_domains, n_genes, rng), 200, rng)
    levels = np.tile(rng.lognormal(sigma=0.5, size=n_proteins), (n_domains, 1))
    levels[-1, ::6] *= MARKER_FOLD
    protein = _measure(coordinates, domain, levels, 500, rng)
    names = [f"protein{number}" for number in range(n_proteins)]
    modalities = {
        keys.RNA: AnnData(rna.X, rna.obs[[]], rna.var),
        "protein": AnnData(protein.X, rna.obs[[]], pd.DataFrame(index=names)),
    }
    mdata = MuData(modalities)
    mdata.obs[keys.TRUE_DOMAIN], mdata.obsm[keys.SPATIAL] = (
        protein.obs[keys.TRUE_DOMAIN],
        coordinates,
    )
    return mdata
