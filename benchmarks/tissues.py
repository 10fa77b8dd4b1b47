"""Studies and large inputs, built from the labelled sections."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree
from sklearn.metrics import adjusted_rand_score

from tissuevi import datasets

STUDIES = {
    "dlpfc": ["dlpfc_151673", "dlpfc_151675"],
    "merfish": [f"merfish_hypothalamus_{depth}" for depth in ("0.04", "0.14", "0.24")],
    "mpfc": ["starmap_mpfc_BZ5", "starmap_mpfc_BZ14"],
    "barista": ["baristaseq_slice1", "baristaseq_slice2"],
    "donors": ["dlpfc_151673", "dlpfc_151675", "dlpfc_151510"],
}
BATCH_EFFECT_SD = 0.5


def score(truth, labels):
    """ARI on the spots that have a published label."""
    known = pd.notna(np.asarray(truth))
    return adjusted_rand_score(*(pd.factorize(np.asarray(x)[known])[0] for x in (truth, labels)))


def with_batch_effect(adata, rng):
    """Multiply each gene by a log-normal factor: by thinning, or by adding Poisson counts."""
    counts = sparse.csr_matrix(adata.X, copy=True)
    factors = rng.lognormal(sigma=BATCH_EFFECT_SD, size=adata.n_vars)[counts.indices]
    kept = rng.binomial(counts.data, factors.clip(max=1))
    counts.data = (kept + rng.poisson(counts.data * (factors - 1).clip(min=0))).astype(np.int32)
    return ad.AnnData(counts, adata.obs, adata.var, obsm={"spatial": adata.obsm["spatial"]})


def planted(seed):
    """Weak and strong patterns over a 100-fold range of abundance."""
    return datasets.planted_patterns(2500, 1200, effect=(0.05, 0.5), abundance=(0.05, 5), seed=seed)


def study(data, name, planted=False):
    """The sections on their common genes, named in `obs["section"]`."""
    sections = {s: ad.read_h5ad(data / "labelled" / f"{s}.h5ad") for s in STUDIES[name]}
    if planted:
        rng = np.random.default_rng(0)
        sections = {s: with_batch_effect(adata, rng) for s, adata in sections.items()}
    return ad.concat(sections, label="section", index_unique="-")


def _side_by_side(copies):
    """One section: the copies on a square grid, a little apart."""
    n_across = int(np.ceil(np.sqrt(len(copies))))
    step = 1.1 * np.ptp(copies[0][1], axis=0)
    positions = [xy + step * divmod(number, n_across) for number, (_, xy, _) in enumerate(copies)]
    adata = ad.AnnData(sparse.vstack([counts for counts, _, _ in copies], format="csr"))
    adata.obsm["spatial"] = np.concatenate(positions)
    adata.obs["domain"] = pd.api.types.union_categoricals([labels for _, _, labels in copies])
    return adata


def tiled_cells(data, n_cells, n_genes=300, section="merfish_hypothalamus_0.14", seed=0):
    """Copies of a MERFISH section, each thinned afresh to 80% of its counts.

    The molecules of each real gene are dealt out at random among two or three genes.
    """
    adata, rng = ad.read_h5ad(data / "labelled" / f"{section}.h5ad"), np.random.default_rng(seed)
    source = np.arange(n_genes) % adata.n_vars
    real, copies = adata.X.tocoo(), []
    cells, genes = (np.repeat(index, real.data) for index in (real.row, real.col))
    for _ in range(max(round(n_cells / adata.n_obs), 1)):
        kept = rng.random(len(cells)) < 0.8
        dealt = genes + adata.n_vars * rng.integers(np.bincount(source)[genes])
        counts = _count(cells[kept], dealt[kept], (adata.n_obs, n_genes))
        copies.append((counts, adata.obsm["spatial"], adata.obs["domain"].array))
    return _side_by_side(copies)


def _count(rows, columns, shape):
    return sparse.csr_matrix((np.ones(len(rows), np.int32), (rows, columns)), shape)


def visium_hd(data, n_bins=500_000, n_genes=18_000, depth=100, seed=0):
    """Copies of a Visium section whose molecules are dealt out among small square bins.

    Each bin belongs to its nearest spot.
    """
    adata = ad.read_h5ad(data / "other" / "dlpfc_151673_crop.h5ad")
    rng, real = np.random.default_rng(seed), adata.X.tocoo()
    n_copies = int(np.ceil(n_bins * depth / real.sum()))
    tree = KDTree(adata.obsm["spatial"])
    spacing = np.median(tree.query(tree.data, [2])[0])
    side = spacing * np.sqrt(np.sqrt(3) / 2 * adata.n_obs * n_copies / n_bins)
    axes = (np.arange(low, high, side) for low, high in zip(tree.mins, tree.maxes, strict=True))
    positions = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    distances, spot_of_bin = tree.query(positions)
    positions, spot_of_bin = (x[distances < 0.6 * spacing] for x in (positions, spot_of_bin))
    bins_by_spot, sizes = np.argsort(spot_of_bin), np.bincount(spot_of_bin, minlength=adata.n_obs)
    copies = []
    for _ in range(n_copies):
        kept = rng.binomial(real.data, min(len(positions) * depth / real.sum(), 1))
        spots, genes = (np.repeat(index, kept) for index in (real.row, real.col))
        bins = bins_by_spot[(sizes.cumsum() - sizes)[spots] + rng.integers(sizes[spots])]
        genes = _with_strays(genes, adata.n_vars, n_genes, rng)
        counts = _count(bins, genes, (len(positions), n_genes))
        copies.append((counts, positions, adata.obs["domain"].array[spot_of_bin]))
    return _side_by_side(copies)


def thinned_visium(data, n_spots=500_000, n_genes=18_000, depth=100, seed=0):
    """Copies of a Visium section, each thinned afresh. Its layers stay only a few spots thick."""
    adata = ad.read_h5ad(data / "other" / "dlpfc_151673_crop.h5ad")
    rng, real, copies = np.random.default_rng(seed), adata.X.tocoo(), []
    molecules = np.repeat(np.arange(real.nnz), real.data)
    for _ in range(round(n_spots / adata.n_obs)):
        kept = rng.choice(molecules, depth * adata.n_obs, replace=False)
        counts = _count(
            real.row[kept],
            _with_strays(real.col[kept], adata.n_vars, n_genes, rng),
            (adata.n_obs, n_genes),
        )
        copies.append((counts, adata.obsm["spatial"], adata.obs["domain"].array))
    return _side_by_side(copies)


def whole_hd(data, n_copies=30, n_genes=18_084, seed=0):
    """Copies of a real Visium HD crop, edge to edge, with 0.5% of its entries in further genes."""
    adata, rng = ad.read_h5ad(data / "tissues" / "kidney_hd_crop.h5ad"), np.random.default_rng(seed)
    real, corner = adata.X.tocoo(), adata.obsm["spatial"].min(axis=0)
    copies = []
    for number in range(n_copies):
        genes = _with_strays(real.col, adata.n_vars, n_genes, rng, share=0.005)
        counts = sparse.csr_matrix((real.data, (real.row, genes)), (adata.n_obs, n_genes))
        copies.append((counts, adata.obsm["spatial"] - corner + 1200 * np.array(divmod(number, 6))))
    whole = ad.AnnData(sparse.vstack([counts for counts, _ in copies], format="csr"))
    whole.obsm["spatial"] = np.concatenate([points for _, points in copies])
    return whole


def real_cells(data, n_cells):
    """A Xenium section without its empty cells, and as much of further copies as it takes."""
    adata = ad.read_h5ad(data / "other" / "xenium_bone_marrow.h5ad")
    adata = adata[np.diff(adata.X.indptr) > 0]
    adata = adata[adata.obsm["spatial"][:, 0].argsort()]
    copy = adata.X, np.array(adata.obsm["spatial"]), pd.Categorical(np.zeros(adata.n_obs))
    whole = _side_by_side([copy] * -(-n_cells // adata.n_obs))[:n_cells]
    return ad.AnnData(
        whole.X.copy(), obsm={"spatial": np.array(whole.obsm["spatial"])}, uns={"n_domains": 8}
    )


def many_sections(data, n_sections):
    """Images of the pancreas cohort, drawn with replacement."""
    adata = ad.read_h5ad(data / "tissues" / "pancreas_twelve_donors.h5ad")
    images = list(adata.obs.groupby("section", observed=True).indices.values())
    drawn = [images[number] for number in np.random.default_rng(0).integers(120, size=n_sections)]
    cells = np.concatenate(drawn)
    study = ad.AnnData(
        adata.X[cells], obsm={"spatial": adata.obsm["spatial"][cells]}, uns={"n_domains": 6}
    )
    study.obs["section"] = pd.Categorical(np.repeat(np.arange(n_sections), list(map(len, drawn))))
    return study


def _with_strays(genes, n_real, n_genes, rng, share=0.02):
    """Give a `share` of the molecules to genes beyond the real ones."""
    return np.where(
        rng.random(len(genes)) < share, rng.integers(n_real, n_genes, len(genes)), genes
    )
