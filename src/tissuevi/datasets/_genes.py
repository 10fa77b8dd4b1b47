"""Sections with planted gene patterns."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from sklearn.datasets import make_moons

from tissuevi.data import keys

from ._layouts import Layout, place_spots, section, unit_square


def _patterns(position: np.ndarray) -> pd.DataFrame:
    x, y = position.T
    radius = np.hypot(x - 0.5, y - 0.5)
    shapes = pd.DataFrame(
        {
            "gradient": x,
            "band": np.exp(-(((y - 0.25) / 0.08) ** 2)),
            "blob": np.exp(-((np.hypot(x - 0.25, y - 0.75) / 0.15) ** 2)),
            "ring": np.exp(-(((radius - 0.3) / 0.06) ** 2)),
            "stripes": np.sin(8 * np.pi * x),
            "checks": np.sin(4 * np.pi * x) * np.sin(4 * np.pi * y),
            "streak": np.exp(-(((x - y) / 0.08) ** 2)),
            "dots": (np.cos(6 * np.pi * x) + np.cos(6 * np.pi * y)).clip(min=0.5),
        }
    )
    return (shapes - shapes.mean()) / shapes.std()


def planted_patterns(
    n_spots: int = 1600,
    n_genes: int = 600,
    *,
    layout: Layout = "hex",
    patterned_share: float = 0.4,
    effect: tuple[float, float] = (0.2, 0.6),
    abundance: tuple[float, float] = (0.1, 10.0),
    seed: int = 0,
) -> AnnData:
    """Genes that follow one of eight patterns or none, with the truth in `var`.

    `var["pattern"]` names the pattern, and `var["effect"]` is the standard deviation of the log
    fold change. Abundance is drawn independently of both.

    Parameters
    ----------
    n_spots, n_genes
        The size of the section.
    layout
        `"hex"` as on Visium, `"square"`, or `"cells"` at random positions.
    patterned_share
        The share of genes with a pattern.
    effect
        The range of the effects.
    abundance
        The range of the mean counts per spot, sampled evenly in the logarithm.
    seed
        The same seed gives the same section.
    """
    rng = np.random.default_rng(seed)
    coordinates = place_spots(n_spots, layout, rng)
    shapes = _patterns(unit_square(coordinates))
    numbers = np.arange(n_genes)
    pattern = rng.permutation(np.where(numbers < patterned_share * n_genes, numbers % 8, -1))
    effects = np.where(pattern >= 0, rng.uniform(*effect, n_genes), 0)
    levels = np.exp(rng.uniform(np.log(abundance[0]), np.log(abundance[1]), n_genes))
    sizes = rng.lognormal(sigma=0.3, size=n_spots)

    columns = []
    for gene in numbers:
        fold = np.exp(effects[gene] * shapes.iloc[:, pattern[gene]].to_numpy())
        mean = levels[gene] * sizes * fold / fold.mean()
        columns.append(sparse.csr_array(rng.poisson(rng.gamma(10, mean / 10))[None]))
    adata = section(sparse.vstack(columns).T, coordinates)
    adata.var[keys.TRUE_PATTERN] = pd.Categorical.from_codes(pattern, shapes.columns)
    adata.var[keys.TRUE_EFFECT] = effects
    return adata


def _private_shape(form: str, position: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """From 0 to 1, at a random place, size and angle."""
    angle, offsets = rng.uniform(0, np.pi), position - rng.uniform(0.15, 0.85, 2)
    along, across = (offsets @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).T
    if form == "focal":
        return np.exp(-(along**2 + across**2) / rng.uniform(0.03, 0.12) ** 2)
    if form == "layered":
        bent = across - rng.uniform(-0.5, 0.5) * along**2
        return np.exp(-((bent / rng.uniform(0.02, 0.06)) ** 2) - (along / rng.uniform(0.3, 1)) ** 4)
    waves = np.sin(position @ rng.normal(0, 5, (2, 12)) + rng.uniform(0, 2 * np.pi, 12)).sum(axis=1)
    return (waves - waves.min()) / np.ptp(waves)


def private_patterns(
    n_spots: int = 1600,
    n_genes: int = 600,
    *,
    layout: Layout = "hex",
    patterned_share: float = 0.3,
    abundance: tuple[float, float] = (0.1, 5.0),
    seed: int = 0,
) -> AnnData:
    """Genes with a pattern that no other gene shares, rising 3- to 10-fold, among flat ones.

    `var["pattern"]` is `"focal"` for a focus, `"layered"` for a streak and `"diffuse"` for a broad
    field. The arguments are those of `planted_patterns`.
    """
    rng, forms = np.random.default_rng(seed), ["focal", "layered", "diffuse"]
    coordinates, numbers = place_spots(n_spots, layout, rng), np.arange(n_genes)
    form = rng.permutation(np.where(numbers < patterned_share * n_genes, numbers % 3, -1))
    sizes, columns = rng.lognormal(sigma=0.3, size=n_spots), []
    levels = np.exp(rng.uniform(np.log(abundance[0]), np.log(abundance[1]), n_genes))
    for code, level in zip(form, levels, strict=True):
        shape = _private_shape(forms[code], unit_square(coordinates), rng) * (code >= 0)
        fold = rng.uniform(3, 10) ** shape
        columns.append(sparse.csr_array(rng.poisson(level * sizes * fold / fold.mean())[None]))
    adata = section(sparse.vstack(columns).T, coordinates)
    adata.var[keys.TRUE_PATTERN] = pd.Categorical.from_codes(form, pd.Index(forms))
    return adata


def two_moons(n_genes: int = 1000, n_bins: int = 64, *, seed: int = 0) -> AnnData:
    """The experiment of Sarkar's notebook: each gene is a very noisy image of one of two moons.

    `var["pattern"]` names the moon. Counts are negative binomial, with an inverse dispersion
    between exp(-3) and 1.
    """
    rng = np.random.default_rng(seed)
    points, moon = make_moons(5000, noise=0.15, random_state=seed)
    extent = [(axis.min(), axis.max()) for axis in points.T]
    densities = np.stack(
        [np.histogramdd(points[moon == m], n_bins, extent, density=True)[0].ravel() for m in (0, 1)]
    )
    pattern, shape = rng.integers(2, size=n_genes), np.exp(rng.uniform(-3, 0, (n_genes, 1)))
    counts = rng.poisson(rng.gamma(shape, densities[pattern] / shape))
    adata = section(counts.T, np.indices((n_bins, n_bins), dtype=float).reshape(2, -1).T)
    adata.var[keys.TRUE_PATTERN] = pd.Categorical.from_codes(pattern, ["first", "second"])
    return adata
