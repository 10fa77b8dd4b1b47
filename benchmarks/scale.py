"""Time and memory on large input made from real sections, beside BANKSY and another version."""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import pandas as pd
from tissues import (
    many_sections,
    real_cells,
    score,
    thinned_visium,
    tiled_cells,
    visium_hd,
    whole_hd,
)
from worker import run_worker


def stored(name):
    return lambda data: ad.read_h5ad(data / f"{name}.h5ad")


# "released" is tissuevi from the folder given as --released.
DOMAINS, GENES = "ours.default", "ours.patterns"
INPUTS = {
    "visium": (stored("other/dlpfc_151673_crop"), [DOMAINS, GENES, "released.patterns"]),
    "slide_seq": (stored("tissues/ovary_0h"), [DOMAINS, GENES]),
    "whole_hd": (whole_hd, ["ours.one_call", "released.one_call", GENES, "released.patterns"]),
    "xenium_100k": (partial(real_cells, n_cells=100_000), [DOMAINS, "peers.banksy"]),
    "xenium_1m": (partial(real_cells, n_cells=1_000_000), [DOMAINS]),
    **{
        f"sections_{n}": (partial(many_sections, n_sections=n), ["ours.niches", "ours.batches"])
        for n in (10, 100, 1000)
    },
    "merfish_1": (partial(tiled_cells, n_cells=1), [DOMAINS]),
    "merfish_100k": (partial(tiled_cells, n_cells=100_000), [DOMAINS, "peers.banksy"]),
    "merfish_1m": (partial(tiled_cells, n_cells=1_000_000), [DOMAINS, "ours.backed"]),
    "cortex_hd": (visium_hd, [DOMAINS, "released.default"]),
    "cortex_thinned": (thinned_visium, [DOMAINS, "released.default"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds labelled/, tissues/ and other/")
    parser.add_argument("--peer-python", help="Python in the peers' environment")
    parser.add_argument("--released", type=Path, help="the src folder of version 0.1.0")
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()

    given = {"ours": True, "peers": args.peer_python, "released": args.released}
    for name in args.inputs:
        make, methods = INPUTS[name]
        adata, rows = make(args.data), []
        with TemporaryDirectory() as folder:
            adata.write_h5ad(path := Path(folder) / f"{name}.h5ad")
            for seed in args.seeds:
                for method in (each for each in methods if given[each.split(".")[0]]):
                    source = args.released if method.startswith("released") else None
                    own = method.replace("released", "ours")
                    result = run_worker(own, path, args.peer_python, seed, source)
                    labels = result.pop("labels")
                    if "domain" in adata.obs and own != GENES:
                        result["ARI"] = score(adata.obs["domain"], labels)
                    rows.append({"method": method, **result})
        table = pd.DataFrame(rows).groupby("method", sort=False).median()
        print(f"\n{name} {adata.shape}\n{table.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
