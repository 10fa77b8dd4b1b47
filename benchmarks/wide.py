"""Time every public function, plot and command on synthetic tissue of three sizes."""

import argparse
import io
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import pandas as pd

import tissuevi as tvi
from tissuevi import GAAEST, SpatialConvVAE, pl, tl

QUIET = {"enable_progress_bar": False}
STUDY = {"batch_key": "section"}


def command(*arguments):
    script = "from tissuevi.cli import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, check=True
    )


def measure(n_spots, folder):
    seconds = {}

    def timed(call, *args, name=None, **kwargs):
        start = time.perf_counter()
        result = call(*args, **kwargs)
        if plt.get_fignums():
            plt.savefig(io.BytesIO(), format="png", dpi=150)
            plt.close("all")
        owner = getattr(call, "__self__", None)
        prefix = (
            getattr(owner, "__name__", type(owner).__name__)
            if owner
            else call.__module__.split(".")[-2:][0]
        )
        seconds[name or f"{prefix}.{call.__name__}"] = time.perf_counter() - start
        return result

    adata = timed(
        tvi.datasets.synthetic_study, 2, n_spots // 2, 300, 6, layout="cells", depth=100, seed=7
    )
    adata.write_h5ad(path := folder / "study.h5ad")
    timed(tvi.io.read, path)
    timed(tvi.pp.spatial_graph, adata, sample_key="section")

    timed(GAAEST.setup_anndata, adata, **STUDY)
    model = timed(GAAEST, adata, name="GAAEST()")
    timed(model.train, **QUIET)
    timed(model.find_domains, name="GAAEST.find_domains, automatic")
    timed(model.find_domains, 6)
    for method in ("gmm", "leiden"):
        timed(model.find_domains, 6, method=method, name=f"GAAEST.find_domains, {method}")
    for call in (
        model.predict,
        model.get_latent_representation,
        model.get_attention,
        model.get_reconstructed_expression,
    ):
        timed(call)
    other = adata[adata.obs["section"] == "s1"].copy()
    other.obs["section"] = "new"
    timed(model.predict, other, name="GAAEST.predict, new section")
    timed(model.save, folder / "gaaest")
    timed(GAAEST.load, folder / "gaaest", adata)
    for plot in (pl.attention, pl.training):
        timed(plot, model)
    timed(tl.spatial_domains, adata, train_kwargs=QUIET, **STUDY)
    for call in (tl.refine_labels, tl.domain_metrics, tl.domain_markers, tl.domain_composition):
        timed(call, adata)
    timed(tl.domain_metrics, adata, reference_key="domain", name="tl.domain_metrics, reference")
    for plot in (pl.domains, pl.confidence, pl.composition, pl.n_domains):
        timed(plot, adata)
    timed(pl.markers, adata)
    timed(tl.domain_pieces, adata)
    timed(tl.border_distance, adata, "0")
    timed(tl.domain_axis, adata, start="0")
    timed(tl.domain_pseudobulk, adata, "section")
    timed(model.learn_domains, adata.obs["domain"][::50])
    timed(model.split_domain, adata.obs["domain"].mode()[0], 2)
    for name in ("labels.csv", "labels.geojson"):
        timed(tvi.io.write_labels, adata, folder / name, name=f"io.write_labels, {name}")
        timed(tvi.io.read_labels, adata, folder / name, name=f"io.read_labels, {name}")
    mdata = timed(tvi.datasets.synthetic_multimodal, n_spots, seed=7)
    timed(tl.spatial_domains, mdata, 5, train_kwargs=QUIET, name="tl.spatial_domains, MuData")

    timed(tl.gamma_poisson_denoise, adata)
    vae = timed(tl.gene_patterns, adata, sample_key="section", train_kwargs=QUIET)
    for name in (
        "get_latent_representation",
        "get_normalized_expression",
        "get_spatial_genes",
        "find_modules",
        "get_module_scores",
        "get_pattern_forms",
        "get_saliency",
        "sample_prior",
    ):
        timed(getattr(vae, name))
    timed(vae.get_similar_genes, "gene1")
    timed(vae.get_latent_traversal, 0)
    timed(vae.save, folder / "vae")
    timed(SpatialConvVAE.load, folder / "vae", adata)
    timed(pl.denoised_gene, vae, "gene1")
    timed(pl.saliency, vae)
    for plot in (pl.modules, pl.gene_embedding, pl.module_domains):
        timed(plot, adata)
    timed(tvi.io.write_report, adata, folder / "own.html", name="io.write_report")

    timed(command, "--help", name="tissuevi --help")
    timed(
        command,
        "domains",
        path,
        "--out",
        folder,
        "--n-domains",
        6,
        "--batch-key",
        "section",
        name="tissuevi domains",
    )
    timed(command, "genes", path, "--out", folder, "--sample-key", "section", name="tissuevi genes")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[3000, 30_000, 300_000])
    plt.switch_backend("agg")
    columns = {}
    for n_spots in parser.parse_args().sizes:
        with TemporaryDirectory() as folder:
            columns[n_spots] = measure(n_spots, Path(folder))
    print(pd.DataFrame(columns).round(2).to_string())


if __name__ == "__main__":
    main()
