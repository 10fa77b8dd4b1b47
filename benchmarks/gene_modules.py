"""Score the gene modules beside Hotspot's and those of a plain NMF."""

import argparse
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import NMF
from sklearn.metrics import adjusted_rand_score, average_precision_score
from sklearn.preprocessing import normalize
from tissues import planted
from worker import run_worker

import tissuevi as tvi

SEEDS = (11, 12, 13)
SECTIONS = ["other/dlpfc_151673_crop", "labelled/merfish_hypothalamus_0.14", "labelled/her2st_H1"]
NMF_RANK = 12


def ours(adata, seed=0):
    """Each gene's module or -1, and spots × scores. It leaves the tests in `var`."""
    tvi.tl.gene_patterns(adata, seed=seed, train_kwargs={"enable_progress_bar": False})
    return adata.var["spatial_module"].cat.codes.to_numpy(), adata.obsm["spatial_module_scores"]


def nmf(adata, rank):
    """On our significant genes, averaged over neighbours. A gene joins its most enriched part."""
    genes = (adata.var["spatial_qval"] <= 0.05).to_numpy()
    tvi.pp.spatial_graph(adata)
    kernel = normalize(adata.obsp["spatial_connectivities"] + sparse.eye(adata.n_obs), "l1")
    maps = normalize((kernel @ adata.X[:, genes]).toarray(), "l1")
    maps /= np.sqrt(maps.mean(axis=0))
    model = NMF(rank, init="nndsvda", max_iter=200, random_state=0)
    scores, labels = model.fit_transform(maps), np.full(adata.n_vars, -1)
    labels[genes] = normalize(model.components_, "l1").argmax(axis=0)
    return labels, pd.DataFrame(scores)


def all_methods(adata, rank, peer_python):
    found = {"ours": ours(adata), "NMF": nmf(adata, rank)}
    with TemporaryDirectory() as folder:
        plain = ad.AnnData(adata.X, obsm={"spatial": adata.obsm["spatial"]})
        plain.write_h5ad(path := Path(folder) / "section.h5ad")
        labels = run_worker("peers.hotspot", path, peer_python)["labels"]
    return found | {"Hotspot": (np.array(labels), None)}


def on_planted(data, peer_python):
    """Genes without a module count as one class. The NMF gets a part for each class."""
    rows = []
    for adata in map(planted, SEEDS):
        found, truth = all_methods(adata, 9, peer_python), adata.var["pattern"].cat.codes
        rows.append({name: adjusted_rand_score(truth, each[0]) for name, each in found.items()})
    return pd.DataFrame(rows).mean().to_frame("ARI")


def halves(data, peer_python):
    """ARI on the genes that all three methods put into a module in both halves of the counts."""
    table = {}
    for name in SECTIONS:
        adata = ad.read_h5ad(data / f"{name}.h5ad")
        first, second = adata.copy(), adata.copy()
        first.X.data = np.random.default_rng(0).binomial(adata.X.data, 0.5).astype(np.int32)
        second.X = adata.X - first.X
        found = [all_methods(half, NMF_RANK, peer_python) for half in (first, second)]
        common = np.all([labels >= 0 for half in found for labels, _ in half.values()], axis=0)
        for method in found[0]:
            pair = [half[method][0][common] for half in found]
            table[Path(name).name, method] = (
                adjusted_rand_score(*pair),
                len(set(pair[0])),
                common.sum(),
            )
    return pd.DataFrame(table, index=["ARI", "modules", "genes"]).T


def regions(data, peer_python):
    """For each published region, the best average precision of any score; and seeds' agreement."""
    table = {}
    for name in [*SECTIONS, "labelled/dlpfc_151675", "labelled/dlpfc_151510"]:
        adata = ad.read_h5ad(data / f"{name}.h5ad")
        truth = adata.obs["domain"].reset_index(drop=True).dropna()

        def precision(scores, truth=truth):
            columns = scores.to_numpy()[truth.index].T
            best = (
                max(average_precision_score(truth == region, each) for each in columns)
                for region in truth.unique()
            )
            return np.mean(list(best))

        runs = [ours(adata, seed) for seed in range(2)]
        table[Path(name).name] = {
            "ours": np.mean([precision(scores) for _, scores in runs]),
            "NMF": precision(nmf(adata, NMF_RANK)[1]),
            "modules": runs[0][1].shape[1],
            "seeds' ARI": np.mean(
                [adjusted_rand_score(a[0], b[0]) for a, b in combinations(runs, 2)]
            ),
        }
    return pd.DataFrame(table).T


FIGURES = {figure.__name__: figure for figure in (on_planted, halves, regions)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds labelled/ and other/")
    parser.add_argument("--peer-python", required=True, help="Python in the peers' environment")
    parser.add_argument("--figures", nargs="+", choices=FIGURES, default=list(FIGURES))
    args = parser.parse_args()
    for name in args.figures:
        table = FIGURES[name](args.data, args.peer_python)
        print(f"\n{name}\n{table.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
