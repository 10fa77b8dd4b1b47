"""Time tissuevi and its peers on one section, from raw counts to labels, each in a new process."""

import argparse
import sys
from pathlib import Path

import anndata as ad
import pandas as pd
from tissues import score
from worker import run_worker

# The methods that take seconds run several times, and the median counts.
REPEATS = {
    "ours.default": 5,
    "peers.banksy": 5,
    "ours.paper": 1,
    "peers.graphst": 1,
    "peers.stagate": 1,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds labelled/")
    parser.add_argument("--peer-python", required=True, help="Python in the peers' environment")
    parser.add_argument("--section", default="dlpfc_151673")
    parser.add_argument("--methods", nargs="+", choices=REPEATS, default=list(REPEATS))
    args = parser.parse_args()

    section = args.data / "labelled" / f"{args.section}.h5ad"
    truth, rows = ad.read_h5ad(section).obs["domain"], []
    for method in args.methods:
        for _ in range(REPEATS[method]):
            result = run_worker(method, section, args.peer_python)
            rows.append({"method": method, "ARI": score(truth, result.pop("labels")), **result})
            print(rows[-1], file=sys.stderr, flush=True)

    table = pd.DataFrame(rows).groupby("method", sort=False).median()
    for method in table.index[table.index.str.startswith("ours")]:
        table[f"times {method}"] = table["seconds"] / table.loc[method, "seconds"]
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
