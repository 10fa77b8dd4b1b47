"""Time tissuevi and its peers on one section, from raw counts to labels, each in a new process."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import pandas as pd
from sklearn.metrics import adjusted_rand_score

# The methods that take seconds run several times, and the median counts.
REPEATS = {
    "ours.default": 5,
    "peers.banksy": 5,
    "ours.paper": 1,
    "peers.graphst": 1,
    "peers.stagate": 1,
}


def run_worker(python, method, section):
    with TemporaryDirectory() as folder:
        out = Path(folder) / "result.json"
        command = [python, Path(__file__).with_name("worker.py"), method, section, "0", out]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{method} failed:\n{done.stderr[-2000:]}")
        return json.loads(out.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds labelled/")
    parser.add_argument("--peer-python", required=True, help="Python in the peers' environment")
    parser.add_argument("--section", default="dlpfc_151673")
    parser.add_argument("--methods", nargs="+", choices=REPEATS, default=list(REPEATS))
    args = parser.parse_args()

    section = args.data / "labelled" / f"{args.section}.h5ad"
    truth = ad.read_h5ad(section).obs["domain"].astype("category").cat.codes.to_numpy()
    rows = []
    for method in args.methods:
        python = args.peer_python if method.startswith("peers") else sys.executable
        for _ in range(REPEATS[method]):
            result = run_worker(python, method, section)
            labels = pd.Series(result.pop("labels"))[truth >= 0]
            score = adjusted_rand_score(truth[truth >= 0], labels)
            rows.append({"method": method, **result, "ARI": score})
            print(rows[-1], file=sys.stderr, flush=True)

    table = pd.DataFrame(rows).groupby("method", sort=False).median()
    for method in table.index[table.index.str.startswith("ours")]:
        table[f"times {method}"] = table["seconds"] / table.loc[method, "seconds"]
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
