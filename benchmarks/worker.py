"""Run one method on one file in a fresh process, and measure its time and peak memory."""

import importlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad

ARRAY_FILES = ("dlpfc", "donors", "her2st", "mouse_brain", "st_mob", "visium")


def run_worker(method, path, peer_python=None, seed=0, source=None):
    """`method` is a function of `ours.py` or `peers.py`, such as `"peers.banksy"`.

    `source` is the `src` folder of another version of tissuevi.
    """
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    python = peer_python if method.startswith("peers") else sys.executable
    with TemporaryDirectory() as folder:
        out = Path(folder) / "result.json"
        command = [python, __file__, method, path, str(seed), out]
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
        if done.returncode:
            sys.exit(f"{method} failed:\n{done.stderr[-2000:]}")
        return json.loads(out.read_text())


def main(method, path, seed, out):
    module, name = method.split(".")
    run = getattr(importlib.import_module(module), name)()
    adata = ad.read_h5ad(path, backed="r" if name == "backed" else None)
    if module == "peers":
        adata.X = adata.X.astype("float32")
    # Without labels or a stored count, the count is left to the method.
    n_domains = adata.obs.pop("domain").nunique() if "domain" in adata.obs else None
    n_domains = int(adata.uns.get("n_domains", 0)) or n_domains
    # Only the peers use this: their authors give one setting for arrays and one for cells.
    is_array = Path(path).name.startswith(ARRAY_FILES)

    start = time.perf_counter()
    labels = run(adata, n_domains, int(seed), is_array)
    seconds = time.perf_counter() - start

    # Linux's own figure: getrusage would include the peak of the parent process.
    peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    result = {"seconds": seconds, "peak_gb": peak_kb * 1024 / 1e9, "labels": list(map(int, labels))}
    Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
