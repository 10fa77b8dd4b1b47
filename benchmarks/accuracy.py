"""Score GAAEST's domains on `labelled/` and `tissues/`: presets, ablations and the count."""

import argparse
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import combinations, product
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import anndata as ad
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import adjusted_rand_score

import tissuevi as tvi

CHECK = "components"
SETS = ("labelled", "tissues")
# Other values of the clustering's settings, for the choice with a group left out.
RIVALS = {
    "full pull": {"gaaest.domains._potts.PULL_WEIGHT": 1},
    "weak pull": {"gaaest.domains._potts.PULL_WEIGHT": 0.25},
    "no size prior": {"gaaest.domains._potts.SIZE_WEIGHT": 0},
    "full size prior": {"gaaest.domains._potts.SIZE_WEIGHT": 1},
    "no shrinkage": {"gaaest.domains._potts.SHRINKAGES": (0,)},
    "more dimensions": {"gaaest.domains._consensus.DIMENSIONS": (12, 20, 30)},
    "less smoothing": {"gaaest.domains._embedded.SPOTS_PER_STEP": 160},
}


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
    yield "PCA, no network", with_components(model, n_domains), None


def with_components(model, n_domains):
    """The same clustering of the leading input components, mixed as by uniform attention."""
    data, module = model._inputs(None), model.module
    scores = (data.features.numpy() * model.preprocessor_.modalities[0].components.unit)[:, :32]
    latent = torch.tensor(data.graph @ scores / data.graph.sum(axis=1)[:, None]).float()
    with (
        mock.patch.object(model, "_latent", return_value=latent),
        mock.patch.dict(module._modules, count_decoder=None),
        mock.patch.object(module.decoder, "metric", return_value=torch.eye(latent.shape[1])),
    ):
        return model.find_domains(n_domains)


def rivals(adata, n_domains, seed):
    model = trained(adata, seed)
    for name, settings in RIVALS.items():
        with ExitStack() as changes:
            for setting, value in settings.items():
                changes.enter_context(mock.patch(f"tissuevi.{setting}", value))
            yield name, model.find_domains(n_domains), None


def without_a_part(adata, n_domains, seed):
    for term in ("local", "global", "context"):
        model = trained(adata, seed, **{f"{term}_weight": 0})
        yield f"no {term} loss", model.find_domains(n_domains), None
    yield "uniform attention", trained(adata, seed, uniform_attention).find_domains(n_domains), None


def paper_preset(adata, n_domains, seed):
    labels = trained(adata, seed, preset="paper").find_domains(n_domains)
    yield "paper", labels, None
    yield "paper, vote", with_vote(adata, labels), None


SUITES = {f.__name__: f for f in (default_preset, rivals, without_a_part, paper_preset)}


def error_ratio(truth, labels, confidence):
    """The error rate of the least confident fifth over that of the rest."""
    meaning = pd.crosstab(labels, truth).idxmax(axis=1)
    wrong = meaning[labels].to_numpy() != truth
    unsure = confidence <= np.quantile(confidence, 0.2)
    return wrong[unsure].mean() / wrong[~unsure].mean()


def run(job):
    suite, path, seed = job
    warnings.simplefilter("ignore")
    adata = ad.read_h5ad(path)
    truth = adata.obs.pop("domain").astype("category").cat.codes.to_numpy()
    known = truth >= 0
    patients = pd.factorize(adata.obs.get("patient", np.zeros(adata.n_obs)))[0]
    scored = [known & (patients == patient) for patient in np.unique(patients)]
    data_type = "normalized" if path.parent.name == CHECK else adata.uns.get("data_type", "counts")
    is_study = "section" in adata.obs and adata.obs["section"].nunique() > 1
    tvi.GAAEST.setup_anndata(adata, data_type=data_type, batch_key="section" if is_study else None)
    rows = []
    for variant, labels, confidence in SUITES[suite](adata, len(set(truth[known])), seed):
        codes = labels.cat.codes.to_numpy()
        row = {"variant": variant, "section": path.stem, "seed": seed, "labels": codes}
        row["ARI"] = np.mean([adjusted_rand_score(truth[own], codes[own]) for own in scored])
        if confidence is not None:
            row["error ratio"] = error_ratio(truth[known], codes[known], confidence[known])
        rows.append(row)
    return rows


def agreement(runs):
    pairs = [adjusted_rand_score(*pair) for pair in combinations(runs, 2)]
    return np.mean(pairs) if pairs else np.nan


def by_group(scores, groups):
    """Variant × section scores as means per set and group, with each set's mean over its groups."""
    own = groups.loc[scores.columns]
    table = scores.T.groupby([own["set"], own["group"]]).mean().T
    for name in table.columns.unique("set").drop(CHECK, errors="ignore"):
        table[name, "mean"] = table[name].mean(axis=1)
    return table


def left_out(table):
    """Each group's score under the variant that does best on the other groups of both sets."""
    table = table.loc[["default", *RIVALS], list(SETS)].drop(columns="mean", level=1)
    scores = {}
    for column in table:
        others = table.drop(columns=column).T.groupby(level=0).mean().mean()
        scores[column] = table.loc[others.idxmax(), column]
    scores = pd.Series(scores)
    for name in SETS:
        scores[name, "mean"] = scores[name].mean()
    return scores.to_frame("chosen with the group left out").T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds labelled/, tissues/ and components/")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["default_preset", "rivals"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()

    files = args.data / "peer_ari.csv", args.data / "tissues" / "peer_ari.csv"
    peers = {name: pd.read_csv(file, index_col=0) for name, file in zip(SETS, files, strict=True)}
    checks = pd.DataFrame({"group": CHECK}, [p.stem for p in args.data.glob(f"{CHECK}/*.h5ad")])
    groups = pd.concat(t[["group"]].assign(set=s) for s, t in {**peers, CHECK: checks}.items())
    paths = [args.data / name / f"{section}.h5ad" for section, name in groups["set"].items()]
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        jobs = pool.map(run, product(args.suites, paths, args.seeds))
        results = pd.DataFrame([row for rows in jobs for row in rows])

    runs = results.groupby(["variant", "section"], sort=False)
    per_seed = by_group(results.pivot(index=["variant", "seed"], columns="section")["ARI"], groups)
    scores = per_seed.groupby(level=0).mean()
    if {"default", *RIVALS} <= set(scores.index):
        scores = pd.concat([scores, left_out(scores)])
    tables = {
        "ARI": scores,
        "Its standard deviation over seeds": per_seed.groupby(level=0).std(),
        "Agreement between seeds": by_group(runs["labels"].apply(agreement).unstack(), groups),
    }
    if "error ratio" in results:
        ratios = runs["error ratio"].mean().dropna().unstack()
        tables["Errors in the least confident fifth, over the rest"] = by_group(ratios, groups)
    for name in (*SETS, CHECK):
        for title, table in tables.items():
            print(f"\n{name}: {title}\n{table[name].astype(float).round(3).to_string()}")
        if name in peers:
            stored = by_group(peers[name].drop(columns="group").T, groups)[name]
            print(f"\n{name}: the peers' stored ARI\n{stored.round(3).to_string()}")


if __name__ == "__main__":
    main()
