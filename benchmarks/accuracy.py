"""Score GAAEST's domains on the labelled sections: presets, ablations and the automatic count."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import combinations, product
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import anndata as ad
import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

import tissuevi as tvi

CHECK_GROUP = "components"


def trained(adata, seed, change=None, plan_kwargs=None, **options):
    model = tvi.GAAEST(adata, seed=seed, **options)
    if change is not None:
        change(model)
    model.train(enable_progress_bar=False, plan_kwargs=plan_kwargs)
    return model


def uniform_attention(model):
    for layer in model.module.encoder.layers:
        for scorer in layer.scorers:
            scorer.requires_grad_(False).zero_()


def with_vote(adata, labels):
    adata.obs["found"] = labels
    tvi.tl.refine_labels(adata, "found", n_neighbors=35 if adata.n_obs >= 1000 else 6)
    return adata.obs["found_refined"]


def default_preset(adata, n_domains, seed):
    model = trained(adata, seed)
    yield "default", model.find_domains(n_domains), model.predict(soft=True).max(axis=1)
    yield "automatic count", model.find_domains(), None
    yield "one mixture (gmm)", model.find_domains(n_domains, method="gmm"), None


def without_learning(adata, n_domains, seed):
    # At rate zero the weights stay as drawn, and batch normalisation still sees the data.
    model = trained(adata, seed, plan_kwargs={"lr": 0})
    yield "untrained network", model.find_domains(n_domains), None
    components = model._spot_data(None).features * model.modalities_[0].components.unit
    with mock.patch.object(model, "_latent", return_value=components.float()):
        yield "PCA, no network", model.find_domains(n_domains), None


def without_a_part(adata, n_domains, seed):
    for term in ("local", "global", "context"):
        model = trained(adata, seed, **{f"{term}_weight": 0})
        yield f"no {term} loss", model.find_domains(n_domains), None
    yield "uniform attention", trained(adata, seed, uniform_attention).find_domains(n_domains), None


def paper_preset(adata, n_domains, seed):
    labels = trained(adata, seed, preset="paper").find_domains(n_domains)
    yield "paper", labels, None
    yield "paper, vote", with_vote(adata, labels), None


SUITES = {f.__name__: f for f in (default_preset, without_learning, without_a_part, paper_preset)}


def error_ratio(truth, labels, confidence):
    """The error rate of the least confident fifth over that of the rest."""
    meaning = pd.crosstab(labels, truth).idxmax(axis=1)
    wrong = meaning[labels].to_numpy() != truth
    unsure = confidence <= np.quantile(confidence, 0.2)
    return wrong[unsure].mean() / wrong[~unsure].mean()


def run(job):
    suite, path, seed = job
    adata = ad.read_h5ad(path)
    truth = adata.obs.pop("domain").astype("category").cat.codes.to_numpy()
    known = truth >= 0
    data_type = "normalized" if path.parent.name == CHECK_GROUP else "counts"
    tvi.GAAEST.setup_anndata(adata, data_type=data_type)
    rows = []
    for variant, labels, confidence in SUITES[suite](adata, len(set(truth[known])), seed):
        codes = labels.cat.codes.to_numpy()
        row = {"variant": variant, "section": path.stem, "seed": seed, "labels": codes}
        row["ARI"] = adjusted_rand_score(truth[known], codes[known])
        if confidence is not None:
            row["error ratio"] = error_ratio(truth[known], codes[known], confidence[known])
        rows.append(row)
    return rows


def agreement(runs):
    pairs = [adjusted_rand_score(*pair) for pair in combinations(runs, 2)]
    return np.mean(pairs) if pairs else np.nan


def by_group(scores, groups):
    """Variant × section scores as means per group, and the mean over the benchmark's groups."""
    table = scores.T.groupby(groups.reindex(scores.columns).fillna(CHECK_GROUP)).mean().T
    table.insert(0, "mean", table.drop(columns=CHECK_GROUP, errors="ignore").mean(axis=1))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds labelled/, components/ and peer_ari.csv")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["default_preset"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()

    paths = [*args.data.glob("labelled/*.h5ad"), *args.data.glob(f"{CHECK_GROUP}/*.h5ad")]
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        jobs = pool.map(run, product(args.suites, sorted(paths), args.seeds))
        results = pd.DataFrame([row for rows in jobs for row in rows])

    peers = pd.read_csv(args.data / "peer_ari.csv", index_col="section")
    groups = peers.pop("group")
    runs = results.groupby(["variant", "section"], sort=False)
    per_seed = by_group(results.pivot(index=["variant", "seed"], columns="section")["ARI"], groups)
    tables = {
        "ARI": per_seed.groupby("variant").mean(),
        "Its standard deviation over seeds": per_seed.groupby("variant").std(),
        "Agreement between seeds": by_group(runs["labels"].apply(agreement).unstack(), groups),
        "The peers' stored ARI": by_group(peers.T, groups),
    }
    if "error ratio" in results:
        ratios = runs["error ratio"].mean().dropna().unstack()
        tables["Errors in the least confident fifth, over the rest"] = by_group(ratios, groups)
    for title, table in tables.items():
        print(f"\n{title}\n{table.astype(float).round(3).to_string()}")


if __name__ == "__main__":
    main()
