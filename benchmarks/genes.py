"""Score SpatialConvVAE beside simple methods, and beside itself without convolutions."""

import argparse
import resource
import time
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
import squidpy as sq
import torch
from scipy import sparse, stats
from simple_denoisers import flat_mean, gain, simple_gains, split_in_half
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize

import tissuevi as tvi

MERFISH_BIN = 50
N_SHUFFLES = 10
SEEDS = (11, 12, 13)


class Silent(torch.nn.Module):
    """Stands in for a part, and passes on zeros."""

    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, inputs):
        return 0 * self.part(inputs)


def remove_autoencoder_convolutions(module):
    network = module.network
    network.encoder, network.decoder = Silent(network.encoder), Silent(network.decoder)


def remove_all_convolutions(module):
    remove_autoencoder_convolutions(module)
    surroundings = module.denoiser.surroundings
    surroundings.around = Silent(surroundings.around)


VARIANTS = {
    "ours": lambda module: None,
    "no convolutions in the VAE": remove_autoencoder_convolutions,
    "no convolutions at all": remove_all_convolutions,
}


def trained(adata, variant="ours", preset="default", **setup):
    tvi.SpatialConvVAE.setup_anndata(adata, **setup)
    model = tvi.SpatialConvVAE(adata, preset)
    VARIANTS[variant](model.module)
    model.train(enable_progress_bar=False)
    return model


def binned(adata, side):
    corners, cell_bin = np.unique(adata.obsm["spatial"] // side, axis=0, return_inverse=True)
    sums = sparse.csr_matrix((np.ones(adata.n_obs, np.int32), (cell_bin, range(adata.n_obs))))
    return ad.AnnData(sums @ adata.X, var=adata.var, obsm={"spatial": side * corners})


def morans_i(adata):
    """squidpy's usual recipe, on log-normalised counts."""
    adata = adata.copy()
    adata.X = adata.X.astype(np.float32)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    tvi.pp.spatial_graph(adata)
    start = time.perf_counter()
    table = sq.gr.spatial_autocorr(adata, genes=list(adata.var_names), copy=True)
    return table.loc[adata.var_names], time.perf_counter() - start


def smoothed_pca_modules(adata, n_clusters):
    """k-means on the components of smoothed Pearson residuals, as they are and at unit length."""
    counts = adata.X.toarray()
    flat = flat_mean(counts)
    tvi.pp.spatial_graph(adata)
    kernel = normalize(adata.obsp["spatial_connectivities"] + sparse.eye(adata.n_obs), "l1")
    scores = PCA(20, random_state=0).fit_transform((kernel @ ((counts - flat) / flat**0.5)).T)
    kmeans = KMeans(n_clusters, n_init=10, random_state=0)
    return kmeans.fit_predict(scores), kmeans.fit_predict(normalize(scores))


def denoising(data):
    names = ["labelled/dlpfc_151673", "other/dlpfc_151673_crop", "labelled/her2st_H1"]
    names += ["labelled/st_mob_rep12", "labelled/merfish_hypothalamus_0.04"]
    table = {}
    for name in names:
        adata = ad.read_h5ad(data / f"{name}.h5ad")
        train, held_out = split_in_half(binned(adata, MERFISH_BIN) if "merfish" in name else adata)

        def score(model, train=train, held_out=held_out):
            mean = model.get_normalized_expression(library_size="observed").to_numpy()
            return gain(train, held_out, mean)

        gains = simple_gains(train, held_out)
        best_simple = max(gains.values())
        for variant in reversed(VARIANTS):
            gains[variant] = score(model := trained(train, variant))
        model.module.denoiser = None
        gains["the VAE without its denoiser"] = score(model)
        if "spatial" in train.uns:
            gains["ours with H&E"] = score(trained(train, image_key="lowres"))
        table[Path(name).name] = {**gains, "ours / best simple": gains["ours"] / best_simple}
    return pd.DataFrame(table).assign(mean=lambda table: table.mean(axis=1, skipna=False))


def planted(data):
    rows = []
    for seed in SEEDS:
        ranges = {"effect": (0.05, 0.5), "abundance": (0.05, 5)}
        adata = tvi.datasets.planted_patterns(2500, 1200, **ranges, seed=seed)
        truth, effect = adata.var["pattern"].cat.codes, adata.var["effect"]
        has_pattern = truth >= 0

        def ranking(scores, pvalues, effect=effect, has_pattern=has_pattern):
            return {
                "tau": stats.kendalltau(scores[has_pattern], effect[has_pattern]).statistic,
                "tau, all genes": stats.kendalltau(scores, effect).statistic,
                "power": (pvalues[has_pattern] < 0.05).mean(),
                "patternless p < 0.05": (pvalues[~has_pattern] < 0.05).mean(),
            }

        for variant in VARIANTS:
            model = trained(adata, variant)
            genes, found = model.get_spatial_genes(), model.find_modules().cat.codes
            modules = {"ARI": adjusted_rand_score(truth, found), "modules": found.max() + 1}
            rows.append({"method": variant, **modules, **ranking(genes["score"], genes["pval"])})
        moran, _ = morans_i(adata)
        rows.append({"method": "Moran's I", **ranking(moran["I"], moran["pval_norm"])})
        rivals = zip(("", ", unit length"), smoothed_pca_modules(adata, 9), strict=True)
        for note, found in rivals:
            rows.append(
                {"method": f"PCA + k-means{note}", "ARI": adjusted_rand_score(truth, found)}
            )
    return pd.DataFrame(rows).groupby("method", sort=False).mean()


def moons(data):
    adata, table = tvi.datasets.two_moons(8192, seed=1), {}
    for variant in VARIANTS:
        found = trained(adata, variant).find_modules().cat.codes
        score = adjusted_rand_score(adata.var["pattern"].cat.codes, found)
        table[variant] = {"ARI": score, "modules": found.max() + 1}
    return pd.DataFrame(table).T


def shuffled(data):
    names = ["other/dlpfc_151673_crop", "labelled/her2st_H1", "other/st_mob_rep11"]
    table = {}
    for name in [*names, "labelled/starmap_visual_cortex"]:
        adata = ad.read_h5ad(data / f"{name}.h5ad")
        rng, results = np.random.default_rng(0), []
        for _ in range(N_SHUFFLES):
            adata.X = adata.X[rng.permutation(adata.n_obs)]
            tvi.SpatialConvVAE.setup_anndata(adata)
            # The test does not use the network, so the model needs no training.
            model = tvi.SpatialConvVAE(adata)
            results.append(model._significance(model._counts(None)[0]))
        pvalues, qvalues = np.concatenate(results, axis=1)
        table[Path(name).name] = {
            "p < 0.05": np.mean(pvalues < 0.05),
            "p < 0.001": np.mean(pvalues < 0.001),
            "genes with q < 0.05": np.sum(qvalues < 0.05) / N_SHUFFLES,
        }
    return pd.DataFrame(table).T


def published(data):
    genes = trained(ad.read_h5ad(data / "other/st_mob_rep11.h5ad")).get_spatial_genes()
    ours = set(genes.index[genes["qval"] < 0.05])
    spark = pd.read_csv(data / "gene_tables/mob_rep11_spark.csv", index_col=0)
    spatialde = pd.read_csv(data / "gene_tables/mob_rep11_spatialde.csv", index_col=0)
    theirs = {
        "SPARK": set(spark.index[spark["adjusted_pvalue"] < 0.05]),
        "SpatialDE": set(spatialde.index[spatialde["qval"] < 0.05]),
    }
    counts = {name: [len(found), len(ours), len(found & ours)] for name, found in theirs.items()}
    return pd.DataFrame(counts, index=["theirs", "ours", "both"]).T


def speed(data):
    adata = ad.read_h5ad(data / "other/dlpfc_151673_crop.h5ad")
    seconds = {"Moran's I, warm": [morans_i(adata)[1] for _ in range(2)][1]}
    start = time.perf_counter()
    tvi.tl.gene_patterns(adata, train_kwargs={"enable_progress_bar": False})
    seconds["tl.gene_patterns"] = time.perf_counter() - start

    tvi.SpatialConvVAE.setup_anndata(adata)
    paper = tvi.SpatialConvVAE(adata, "paper")
    start = time.perf_counter()
    paper.train(max_epochs=2, enable_progress_bar=False)
    seconds["paper preset, 20 × 2 epochs"] = 20 * (time.perf_counter() - start)
    return pd.Series(seconds).to_frame("seconds")


def large_grid(data):
    """Comes first, because the peak memory is that of the whole process so far."""
    adata = tvi.datasets.planted_patterns(500 * 500, 200, layout="square", abundance=(0.01, 1))
    start = time.perf_counter()
    n_pixels = len(trained(adata).spots_.grid.lattice)
    seconds = time.perf_counter() - start
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return pd.DataFrame([{"pixels": n_pixels, "seconds": seconds, "peak GB": peak_gb}])


FIGURES = {
    f.__name__: f for f in (large_grid, denoising, planted, moons, shuffled, published, speed)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds labelled/, other/ and gene_tables/")
    parser.add_argument("--figures", nargs="+", choices=FIGURES, default=list(FIGURES))
    args = parser.parse_args()
    for name in args.figures:
        print(f"\n{name}\n{FIGURES[name](args.data).round(4).to_string()}", flush=True)


if __name__ == "__main__":
    main()
