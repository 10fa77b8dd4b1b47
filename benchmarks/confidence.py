"""How well confidence foretells a repeat, and how often the automatic checks speak up."""

import argparse
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linear_sum_assignment

import tissuevi as tvi


def halves(adata):
    first, second = adata.copy(), adata.copy()
    first.X = sparse.csr_matrix(adata.X, dtype=np.int32, copy=True)
    first.X.data = np.random.default_rng(0).binomial(first.X.data, 0.5).astype(np.int32)
    second.X = sparse.csr_matrix(adata.X) - first.X
    return first, second


def analysed(adata, seed):
    is_study = "section" in adata.obs and adata.obs["section"].nunique() > 1
    options = {"seed": seed, "train_kwargs": {"enable_progress_bar": False}}
    tvi.tl.spatial_domains(
        adata, adata.obs["domain"].nunique(), batch_key="section" if is_study else None, **options
    )
    return adata.obs["spatial_domain"].cat.codes.to_numpy(), adata.obs["spatial_domain_confidence"]


def calibration(own, repeat):
    (labels, confidence), other = own, repeat[0]
    table = np.zeros((max(labels.max(), other.max()) + 1,) * 2)
    np.add.at(table, (labels, other), 1)
    agrees = linear_sum_assignment(table, maximize=True)[1][labels] == other
    tenths = np.array_split(confidence.to_numpy().argsort(), 10)
    error = np.mean([abs(confidence.iloc[each].mean() - agrees[each].mean()) for each in tenths])
    return {"confidence": confidence.mean(), "agreement": agrees.mean(), "error": error}


def run(path):
    adata = ad.read_h5ad(path)
    if adata.obs["domain"].isna().all() or adata.uns.get("data_type", "counts") != "counts":
        return None
    warnings.simplefilter("ignore")
    parts = halves(adata)
    runs = [analysed(part, seed) for seed, part in enumerate(parts)]
    row = pd.DataFrame([calibration(*runs), calibration(*runs[::-1])]).mean()
    findings = pd.concat(part.uns["spatial_domain_checks"] for part in parts)
    row["domains"] = sum(labels.max() + 1 for labels, _ in runs)
    return pd.concat([row, findings["check"].astype(str).value_counts()]).rename(path.stem)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds labelled/ and tissues/")
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for folder in ("labelled", "tissues"):
            rows = pool.map(run, sorted((args.data / folder).glob("*.h5ad")))
            table = pd.DataFrame([row for row in rows if row is not None]).fillna(0)
            table.loc["mean"] = table.mean()
            print(f"\n{folder}\n{table.round(3).to_string()}")


if __name__ == "__main__":
    main()
