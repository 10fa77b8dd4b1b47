"""Joint domains over several sections, against single sections and against BANKSY + Harmony."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import numpy as np
import pandas as pd
from tissues import STUDIES, score, study
from worker import run_worker

import tissuevi as tvi


def fitted(adata, seed):
    batch_key = "section" if adata.obs["section"].nunique() > 1 else None
    options = {"batch_key": batch_key, "seed": seed, "train_kwargs": {"enable_progress_bar": False}}
    return tvi.tl.spatial_domains(adata, adata.obs["domain"].nunique(), **options)


def single_and_unseen(job):
    """Each section trained on alone, and predicted by a model of all the others."""
    data, name, planted, seed = job
    whole, alone, unseen, models = study(data, name, planted), [], [], {}
    parts = {s: whole[whole.obs["section"] == s].copy() for s in STUDIES[name]}
    for section, adata in parts.items():
        models[section,] = fitted(adata, seed)
        alone.append(score(adata.obs["domain"], adata.obs["spatial_domain"]))
    for section, adata in parts.items():
        others = tuple(s for s in parts if s != section)
        model = models.get(others) or fitted(ad.concat([parts[s] for s in others]), seed)
        unseen.append(score(adata.obs["domain"], model.predict(adata)))
    return {"study": name, "planted": planted, "single": np.mean(alone), "unseen": np.mean(unseen)}


def joint(args, name, planted):
    adata = study(args.data, name, planted)
    with TemporaryDirectory() as folder:
        adata.write_h5ad(path := Path(folder) / f"{name}.h5ad")
        for seed in args.seeds:
            row = {"study": name, "planted": planted}
            for who, method in (("joint", "ours.default"), ("BANKSY", "peers.banksy_harmony")):
                result = run_worker(method, path, args.peer_python, seed)
                row[who] = score(adata.obs["domain"], result["labels"])
                row[f"{who} seconds"] = result["seconds"]
            yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds labelled/")
    parser.add_argument("--peer-python", required=True, help="Python in the peers' environment")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()

    cases = list(product(STUDIES, (False, True)))
    rows = [row for case in cases for row in joint(args, *case)]
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        rows += pool.map(single_and_unseen, [(args.data, *c, s) for c in cases for s in args.seeds])
    table = pd.DataFrame(rows).groupby(["planted", "study"], sort=False).mean().sort_index()
    table.loc[("all", "mean"), :] = table.mean()
    table["joint - single"] = table["joint"] - table["single"]
    table["unseen / single"] = table["unseen"] / table["single"]
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
