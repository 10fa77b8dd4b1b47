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
from simple_denoisers import gain, kernel_smoothing, simple_gains, split_in_half
from sklearn.metrics import adjusted_rand_score
from tissues import planted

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
    module.local = None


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


def private(data):
    """Genes whose pattern no other gene shares, on three layouts; and the forms that they get."""
    table = {}
    for seed, layout in zip(SEEDS, ("hex", "square", "cells"), strict=True):
        adata = tvi.datasets.private_patterns(2500, 900, layout=layout, seed=seed)
        train, held_out = split_in_half(adata)
        gains = {"kernel": gain(train, held_out, kernel_smoothing(train))}
        for variant in reversed(VARIANTS):
            mean = (model := trained(train, variant)).get_normalized_expression(
                library_size="observed"
            )
            gains[variant] = gain(train, held_out, mean.to_numpy())
        forms = model.get_pattern_forms().astype(str)
        truth = train.var["pattern"][forms.index].dropna().astype(str)
        table[layout] = {**gains, "right forms": (forms[truth.index] == truth).mean()}
    return pd.DataFrame(table).assign(mean=lambda table: table.mean(axis=1))


def ranking(data):
    rows = []
    for seed in SEEDS:
        adata = planted(seed)
        effect, has_pattern = adata.var["effect"], adata.var["pattern"].notna()
        ours, moran = trained(adata).get_spatial_genes(), morans_i(adata)[0]
        found = {"ours": ours[["score", "pval"]], "Moran's I": moran[["I", "pval_norm"]]}
        for method, (scores, pvalues) in ((name, t.to_numpy().T) for name, t in found.items()):
            rows.append(
                {
                    "method": method,
                    "tau": stats.kendalltau(scores[has_pattern], effect[has_pattern]).statistic,
                    "power": (pvalues[has_pattern] < 0.05).mean(),
                    "patternless p < 0.05": (pvalues[~has_pattern] < 0.05).mean(),
                }
            )
    return pd.DataFrame(rows).groupby("method", sort=False).mean()


def moons(data):
    adata = tvi.datasets.two_moons(8192, seed=1)
    found = trained(adata).find_modules().cat.codes
    score = adjusted_rand_score(adata.var["pattern"].cat.codes, found)
    return pd.DataFrame([{"ARI": score, "modules": found.max() + 1}])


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
            genes, _ = model._genes(None)
            results.append((genes.pvalues, genes.qvalues))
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


def large_grid(data):
    """Comes first, because the peak memory is that of the whole process so far."""
    adata = tvi.datasets.planted_patterns(500 * 500, 200, layout="square", abundance=(0.01, 1))
    start = time.perf_counter()
    n_pixels = len(trained(adata).spots_.grid.lattice)
    seconds = time.perf_counter() - start
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return pd.DataFrame([{"pixels": n_pixels, "seconds": seconds, "peak GB": peak_gb}])


FIGURES = {
    f.__name__: f for f in (large_grid, denoising, private, ranking, moons, shuffled, published)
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
