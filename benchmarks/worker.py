"""Run one method on one section in a fresh process, and store its labels, time and memory."""

import importlib
import json
import resource
import sys
import time
from pathlib import Path

import anndata as ad

ARRAY_SECTIONS = ("dlpfc", "her2st", "mouse_brain", "st_mob")


def main(method, section, seed, out):
    module, name = method.split(".")
    run = getattr(importlib.import_module(module), name)()
    adata = ad.read_h5ad(section)
    adata.X = adata.X.astype("float32")
    n_domains = adata.obs.pop("domain").nunique()
    # Only the peers use this: their authors give one setting for arrays and one for cells.
    is_array = Path(section).name.startswith(ARRAY_SECTIONS)

    start = time.perf_counter()
    labels = run(adata, n_domains, int(seed), is_array)
    seconds = time.perf_counter() - start

    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    result = {"seconds": seconds, "peak_gb": peak_gb, "labels": [int(label) for label in labels]}
    Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
