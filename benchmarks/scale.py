"""Time, memory and accuracy on large tissue made by tiling and thinning labelled sections."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import pandas as pd
from tissues import score, thinned_visium, tiled_cells, visium_hd
from worker import run_worker

INPUTS = {
    "one_tile": (lambda data: tiled_cells(data, 1), ["ours.default"]),
    "cells_100k": (lambda data: tiled_cells(data, 100_000), ["ours.default", "peers.banksy"]),
    "cells_1m": (lambda data: tiled_cells(data, 1_000_000), ["ours.default", "ours.backed"]),
    "visium_unthinned": (
        lambda data: ad.read_h5ad(data / "other" / "dlpfc_151673_crop.h5ad"),
        ["ours.default"],
    ),
    "visium_hd": (visium_hd, ["ours.default", "ours.genes", "ours.patterns"]),
    "visium_thinned": (thinned_visium, ["ours.default"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds labelled/ and other/")
    parser.add_argument("--peer-python", required=True, help="Python in the peers' environment")
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()

    rows, ad.settings.allow_write_nullable_strings = [], True
    for name in args.inputs:
        make, methods = INPUTS[name]
        adata = make(args.data)
        with TemporaryDirectory() as folder:
            adata.write_h5ad(path := Path(folder) / f"{name}.h5ad")
            for method in methods:
                for seed in args.seeds[: None if method == "ours.default" else 1]:
                    result = run_worker(method, path, args.peer_python, seed)
                    labels = result.pop("labels")
                    if method in ("ours.genes", "ours.patterns"):
                        result["pixels"] = max(labels) + 1
                    else:
                        result["ARI"] = score(adata.obs["domain"], labels)
                    rows.append({"input": f"{name} {adata.shape}", "method": method, **result})
    print(pd.DataFrame(rows).groupby(["input", "method"], sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
