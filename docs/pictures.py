"""Draw the manual's pictures from the benchmarks' data, and its plot from `benchmarks.md`."""

import argparse
import io
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import matplotlib.pyplot as plt
from PIL import Image
from playwright.sync_api import sync_playwright

from tissuevi import datasets, pl, tl
from tissuevi.io import write_report

DOCS = Path(__file__).parent


def save(name, png=None):
    if png is None:
        plt.savefig(buffer := io.BytesIO(), dpi=100, bbox_inches="tight")
        plt.close()
        png = buffer.getvalue()
    image = Image.open(io.BytesIO(png)).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
    image.save(DOCS / "pictures" / f"{name}.png", optimize=True)


def row(n_panels, width=4.2, height=3.6):
    return plt.subplots(ncols=n_panels, figsize=(width * n_panels, height), layout="constrained")[1]


def screenshot(adata, title):
    with TemporaryDirectory() as folder, sync_playwright() as browsers:
        write_report(adata, path := Path(folder) / "report.html", title=title)
        browser = browsers.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(path.as_uri())
        page.wait_for_selector("#map[data-paints]")
        return page.screenshot()


def cortex(data):
    adata = ad.read_h5ad(data / "labelled/dlpfc_151673.h5ad")
    adata.obs["published"] = adata.obs.pop("domain")
    model = tl.spatial_domains(adata, 7)
    pl.domains(adata, reference_key="published", image_key=True)
    save("cortex")
    save("report", screenshot(adata, "Human cortex"))

    marks = adata.obs["published"].groupby(adata.obs["published"], observed=True)
    adata.obs["marks"] = marks.sample(10, random_state=0)
    model.learn_domains("marks")
    model.annotate()
    tl.domain_axis(adata, start="WM")
    for key, ax in zip(("marks", "spatial_domain", "spatial_axis"), row(3), strict=True):
        pl.domains(adata, key, ax=ax)
    save("findings")

    other = ad.read_h5ad(data / "labelled/dlpfc_151675.h5ad")
    study = ad.concat({"151673": adata, "151675": other}, label="section", index_unique="-")
    tl.spatial_domains(study, 7, batch_key="section")
    pl.domains(study)
    save("study")


def organs(data):
    tumour = ad.read_h5ad(data / "labelled/her2st_H1.h5ad")
    tumour.obs["pathologist"] = tumour.obs.pop("domain")
    tl.spatial_domains(tumour, tumour.obs["pathologist"].nunique())
    pl.domains(tumour, reference_key="pathologist")
    save("tumour")
    left, right = row(2)
    pl.domains(tumour, ax=left)
    pl.confidence(tumour, ax=right)
    save("confidence")

    kidney = ad.read_h5ad(data / "tissues/kidney_hd_crop.h5ad")
    tl.spatial_domains(kidney)
    pl.domains(kidney)
    save("kidney")

    cells = ad.read_h5ad(data / "labelled/merfish_hypothalamus_0.14.h5ad")
    model = tl.spatial_domains(cells, 8)
    for smoothing, ax in zip((0, None, 12), row(3), strict=True):
        cells.obs["found"] = model.find_domains(8, smoothing=smoothing)
        pl.domains(cells, "found", ax=ax, title=f"smoothing={smoothing}")
    save("smoothing")


def genes(data):
    adata = ad.read_h5ad(data / "other/dlpfc_151673_crop.h5ad")
    pl.denoised_gene(tl.gene_patterns(adata), "PCP4")
    save("denoised")
    adata.obs["layer"] = adata.obs["domain"]
    pl.module_domains(adata, "layer")
    save("modules")


def demo(data):
    adata = datasets.synthetic_tissue()
    tl.spatial_domains(adata, 5)
    pl.domains(adata, reference_key="domain")
    save("demo")


def comparison(data):
    """From the first table: each method's seconds and its two mean ARIs."""
    table = re.search(r"\|---.*\n((?:\|.*\n)+)", (DOCS / "benchmarks.md").read_text())[1]
    axes = row(2, width=4.6, height=3.2)
    for line in table.replace("*", "").splitlines():
        name, other, brain, seconds = (cell.strip() for cell in line.split("|")[1:5])
        for ax, score in zip(axes, (other, brain), strict=True):
            if score and seconds:
                point = float(seconds), float(score)
                ax.scatter(*point, color="C3" if name.startswith("tissuevi") else "0.4")
                ax.annotate(name, point, (0, 6), textcoords="offset points", ha="center")
    for ax, title in zip(axes, ("Tumours and other organs", "Mostly brain"), strict=True):
        ax.set(xscale="log", xlim=(0.8, 2000), ylim=(0, 0.7), title=title, ylabel="mean ARI")
        ax.set_xlabel("seconds for a Visium section")
        ax.spines[["top", "right"]].set_visible(False)
    save("comparison")


PICTURES = {f.__name__: f for f in (cortex, organs, genes, demo, comparison)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds labelled/, tissues/ and other/")
    parser.add_argument("--pictures", nargs="+", choices=PICTURES, default=list(PICTURES))
    args = parser.parse_args()
    for name in args.pictures:
        PICTURES[name](args.data)
