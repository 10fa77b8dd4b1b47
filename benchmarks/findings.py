"""Domains from a few labels, nested domains, geometry and the comparison of conditions."""

import argparse
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from accuracy import SETS, by_group
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from tissues import score, tiled_cells

import tissuevi as tvi

N_MARKS, N_DRAWS = 10, 2
LAYERS = ["WM", *(f"Layer{number}" for number in range(6, 0, -1))]


def trained(adata, **setup):
    is_study = "section" in adata.obs and adata.obs["section"].nunique() > 1
    setup |= {"data_type": adata.uns.get("data_type", "counts")}
    tvi.GAAEST.setup_anndata(adata, batch_key="section" if is_study else None, **setup)
    model = tvi.GAAEST(adata)
    model.train(enable_progress_bar=False)
    return model


def marks_of(adata, truth, kind, rng):
    """Each spot's mark, or -1."""
    marks, points = np.full(len(truth), -1), adata.obsm["spatial"]
    sections = pd.factorize(adata.obs.get("section", marks))[0]
    if kind == "one patient":
        patients = adata.obs["patient"].to_numpy()
        return np.where(patients == rng.choice(np.unique(patients)), truth, -1)
    for label in np.unique(truth[truth >= 0]):
        own = rng.permutation(np.flatnonzero(truth == label))
        if kind == "scribbles":
            own = own[sections[own] == sections[own[0]]]
            own = own[np.linalg.norm(points[own] - points[own[0]], axis=1).argsort()]
        marks[own[: min(N_MARKS, max(np.sum(truth == label) // 2, 1))]] = label
    if kind == "a tenth wrong":
        wrong = rng.choice(np.flatnonzero(marks >= 0), np.sum(marks >= 0) // 10, replace=False)
        marks[wrong] = (marks[wrong] + rng.integers(1, truth.max() + 1, len(wrong))) % (
            truth.max() + 1
        )
    return marks


def logistic_rule(model, marks):
    """On the embedding, diffused as the clustering diffuses it."""
    tissue, scale = model._embedded(None), model.preprocessor_.scale
    search, nodes = tissue.search(None, scale.self_weight), tissue.inputs.nodes
    points = nodes.smoothing(search.embedding, search.scale(marks.max() + 1))
    points = nodes.at_spots(points.numpy())
    points = (points - points.mean(axis=0)) / points.std(axis=0).mean()
    return (
        LogisticRegression(max_iter=300).fit(points[marks >= 0], marks[marks >= 0]).predict(points)
    )


def learn_section(path):
    warnings.simplefilter("ignore")
    adata, rows = ad.read_h5ad(path), []
    truth = adata.obs["domain"].cat.remove_unused_categories().cat.codes.to_numpy()
    patients, model = pd.factorize(adata.obs.get("patient", 0 * truth))[0], trained(adata)
    for kind in ["random", "scribbles", "a tenth wrong"] + ["one patient"] * bool(patients.any()):
        for draw in range(N_DRAWS):
            marks = marks_of(adata, truth, kind, np.random.default_rng(draw))
            start = time.perf_counter()
            ours = model.learn_domains(pd.Series(marks, adata.obs_names).where(marks >= 0))
            seconds = time.perf_counter() - start
            scored = [
                own
                for n in np.unique(patients)
                if (own := (patients == n) & (truth >= 0) & (marks < 0)).any()
            ]
            for who, labels in (
                ("ours", ours.to_numpy()),
                ("logistic", logistic_rule(model, marks)),
            ):
                ari = np.mean([adjusted_rand_score(truth[own], labels[own]) for own in scored])
                rows.append(
                    {
                        "variant": f"{kind}: {who}",
                        "section": path.stem,
                        "ARI": ari,
                        "seconds": seconds,
                    }
                )
    return rows


def learning(data):
    files = data / "peer_ari.csv", data / "tissues" / "peer_ari.csv"
    tables = (
        pd.read_csv(file, index_col=0)[["group"]].assign(set=name)
        for name, file in zip(SETS, files, strict=True)
    )
    groups = pd.concat(tables)
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        paths = [data / name / f"{section}.h5ad" for section, name in groups["set"].items()]
        rows = pd.DataFrame([row for rows in pool.map(learn_section, paths) for row in rows])
    print(
        "Seconds on dlpfc_151673, one core:",
        rows.query("section == 'dlpfc_151673'")["seconds"].median().round(2),
    )
    return by_group(rows.pivot_table("ARI", "variant", "section"), groups).sort_index(axis=1)


def cortex(data):
    table = {}
    for name in ("dlpfc_151673", "dlpfc_151675", "dlpfc_151510"):
        adata = ad.read_h5ad(data / "labelled" / f"{name}.h5ad")
        model, truth = trained(adata), adata.obs["domain"]
        direct = model.find_domains(7)
        model.annotate()
        depth, row = truth.map(LAYERS.index, na_action="ignore").astype(float), {}
        tvi.tl.domain_axis(adata, direct[truth == "WM"].mode()[0])
        row["axis"] = stats.spearmanr(adata.obs["spatial_axis"], depth, nan_policy="omit").statistic
        model.find_domains(2)
        nested = model.split_domain("0", 6)
        table[name] = {"direct": score(truth, direct), "nested": score(truth, nested), **row}
    return pd.DataFrame(table).T


def pieces(data):
    table = {}
    for name in ("ovary_0h", "ovary_8h"):
        adata = ad.read_h5ad(data / "tissues" / f"{name}.h5ad")
        found = tvi.tl.domain_pieces(adata, "domain")
        inside = adata.obs[adata.obs["follicle"].notna()]
        ari = score(inside["follicle"], inside["domain_piece"].cat.codes)
        table[name] = {
            "follicles": inside["follicle"].nunique(),
            "pieces of 10 spots": np.sum(found["n_spots"] >= 10),
            "ARI": ari,
        }
    return pd.DataFrame(table).T


def conditions(data):
    adata = ad.read_h5ad(data / "tissues" / "pancreas_twelve_donors.h5ad")
    tvi.tl.spatial_domains(adata, 6, cell_type_key="cell_type", sample_key="section")
    rng, table = np.random.default_rng(0), {}
    of_patient = adata.obs.groupby("patient", observed=True)["condition"].first()
    for key in ("cell_type", "spatial_domain"):
        pvalues = []
        for _ in range(300):
            shuffled = of_patient.set_axis(rng.permutation(of_patient.index))
            adata.obs["shuffled"] = adata.obs["patient"].map(shuffled)
            pvalues += tvi.tl.compare_conditions(adata, "shuffled", key=key)["pval"].tolist()
        richest = (
            (adata.obs["cell_type"] == "beta")
            .groupby(adata.obs[key], observed=True)
            .mean()
            .idxmax()
        )
        found = tvi.tl.compare_conditions(adata, "condition", key=key, reference="Non-diabetic")
        table[key] = {
            "shuffled p < 0.05": np.mean(np.less(pvalues, 0.05)),
            **found.loc[richest][:4],
        }
    return pd.DataFrame(table).T


def niches(data):
    adata = ad.read_h5ad(data / "tissues" / "spleen_cell_types.h5ad")
    setups = {"one-hot": {}, "cell_type_key": {"cell_type_key": "cell_type"}}
    scores = {
        name: score(adata.obs["domain"], trained(adata, **setup).find_domains(4))
        for name, setup in setups.items()
    }
    return pd.Series(scores).to_frame("ARI")


def million(data):
    adata, seconds = tiled_cells(data, 1_000_000), {}
    adata.obs["patient"] = pd.Categorical(np.arange(adata.n_obs) * 12 // adata.n_obs)
    adata.obs["condition"] = adata.obs["patient"].cat.codes % 2
    marks = adata.obs["domain"].where(np.random.default_rng(0).random(adata.n_obs) < 2e-4)
    model = tvi.tl.spatial_domains(adata, 8)
    calls = {
        "domain_pieces": lambda: tvi.tl.domain_pieces(adata),
        "border_distance": lambda: tvi.tl.border_distance(adata, "0"),
        "domain_axis": lambda: tvi.tl.domain_axis(adata, "0"),
        "compare_conditions": lambda: tvi.tl.compare_conditions(adata, "condition"),
        "domain_pseudobulk": lambda: tvi.tl.domain_pseudobulk(adata),
        "split_domain": lambda: model.split_domain("0", 2),
        "learn_domains": lambda: model.learn_domains(marks),
    }
    for name, call in calls.items():
        start = time.perf_counter()
        call()
        seconds[name] = time.perf_counter() - start
    return pd.Series(seconds).to_frame("seconds")


FIGURES = {f.__name__: f for f in (cortex, pieces, conditions, niches, million, learning)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds labelled/ and tissues/")
    parser.add_argument("--figures", nargs="+", choices=FIGURES, default=list(FIGURES))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.figures:
        print(f"\n{name}\n{FIGURES[name](args.data).round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
