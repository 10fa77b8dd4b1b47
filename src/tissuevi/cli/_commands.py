"""What the commands do. Each writes all of its files or none."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from anndata import AnnData, read_h5ad
from mudata import MuData
from sklearn.metrics import adjusted_rand_score

from tissuevi import datasets, io, pl, tl
from tissuevi.data import (
    Data,
    check_key,
    gene_identifiers,
    keys,
    off_tissue,
    spot_table,
    staged,
    write_csv,
)

from ._output import earlier_output, write_figure, write_labels, write_report, write_results

N_MARKERS, MARKER_FDR = 100, 0.05


def _read_study(inputs: list[Path], options: dict[str, Any], **reading: Any) -> Data:
    key = options["sample_key"] = options["sample_key"] or keys.SECTION
    data = io.read_study(inputs, sample_key=key, **reading)
    # A column of the user's stays as it is, and names the sections if it tells all inputs apart.
    if key != keys.SECTION and (own := key + keys.ORIGINAL_SUFFIX) in data.obs:
        kept = {keys.SECTION: keys.SECTION + keys.ORIGINAL_SUFFIX}
        data.obs = data.obs.rename(columns={key: keys.SECTION, own: key, **kept})
        if data.obs[key].nunique() < len(inputs):
            options["sample_key"] = keys.SECTION
    return data


def _read(inputs: list[Path], options: dict[str, Any]) -> Data:
    """Takes the options that concern reading out of `options`, and adds the sections to it."""
    reading = {"table_key": options.pop("table_key")}
    if any(map(io.has_bins, inputs)):
        reading["bin_size"] = options.pop("bin_size")
    if options.pop("backed"):
        if len(inputs) > 1 or inputs[0].suffix != ".h5ad":
            raise ValueError("--backed takes one .h5ad file.")
        data = read_h5ad(inputs[0], backed="r")
        options["sample_key"] = options["sample_key"] or io.sections_key(data)
    elif len(inputs) > 1:
        data = _read_study(inputs, options, **reading)
    else:
        data = io.read(inputs[0], **reading)
        options["sample_key"] = options["sample_key"] or io.sections_key(data)
    if (outside := off_tissue(spot_table(data).obs)).any():
        print(f"Dropped {outside.sum()} spots with {keys.IN_TISSUE} == 0.")
        data = data[~outside].to_memory() if data.isbacked else data[~outside].copy()
    if isinstance(data, AnnData) and (options.get("modalities") or options.get("modality")):
        data = io.split_modalities(data)
    print(f"Read {data.n_obs} spots and {data.n_vars} genes.", flush=True)
    return data


def _find_domains(
    data: Data, out: Path, reference_key: str | None, names: Path | None = None, **options: Any
) -> None:
    if options.pop("bin_size", None) is not None:
        raise ValueError("--bin-size is for Visium HD and Stereo-seq, and this input has no bins.")
    outlines, scale = options.pop("outlines", False), options.pop("scale", 1.0)
    if reference_key is not None:
        check_key("--reference-key", reference_key, spot_table(data).obs, "adata.obs")
    if (path := options.pop("labels", None)) is not None:
        slots = {
            "spatial_key": options["spatial_key"],
            "sample_key": options["sample_key"] or options["batch_key"],
        }
        options["labels_key"] = keys.DOMAIN + keys.MARKS_SUFFIX
        data.obs[options["labels_key"]] = io.read_labels(data, path, scale=scale, **slots).array
    model = tl.spatial_domains(data, **options)
    if names is not None:
        model.rename_domains(names)
        model.annotate(data)
    obs = spot_table(data).obs
    print(f"Found {obs[keys.DOMAIN].nunique()} domains in {len(obs)} spots.")
    pl.domains(data, reference_key=reference_key)
    write_figure(out / "domains.png")
    pl.confidence(data)
    write_figure(out / "domains_confidence.png")
    write_labels(data, out)
    leading = (model.get_setup_arg("modalities") if isinstance(data, MuData) else [None])[0]
    if obs[keys.DOMAIN].nunique() > 1 and not options.get("cell_type_key"):
        markers = tl.domain_markers(data, modality=leading, n_genes=N_MARKERS)
        write_csv(markers[markers["pvals_adj"] <= MARKER_FDR], out / "domains_markers.csv")
    write_csv(
        tl.domain_composition(data).reset_index(names=keys.SECTION), out / "domains_composition.csv"
    )
    if outlines:
        io.write_labels(data, out / "domains.geojson", scale=scale)
    write_results(data, model, out / "domains")
    if reference_key is not None:
        score = tl.domain_metrics(data, reference_key=reference_key)["ARI"]
        print(f"Domains against {reference_key!r}: ARI {score:.3f}")


def _find_patterns(data: Data, out: Path, **options: Any) -> None:
    model = tl.gene_patterns(data, **options)
    (genes,) = model._modalities()
    names = ["score", "pval", "qval", "module"]
    table = genes.var[[f"{keys.SPATIAL}_{name}" for name in names]].set_axis(names, axis=1)
    if n_modules := table["module"].nunique():
        pl.modules(data)
    else:
        pl.denoised_gene(model, gene_identifiers(genes.var)[np.nanargmax(table["score"])])
    write_figure(out / "genes.png")
    write_csv(
        table.sort_values("score", ascending=False).reset_index(names="gene"), out / "genes.csv"
    )
    write_results(data, model, out / "genes")
    print(f"Found {table['module'].count()} patterned genes in {n_modules} modules.")


def _analyse(
    name: str,
    work: Callable[..., None],
    inputs: list[Path],
    out: Path,
    overwrite: bool,
    **options: Any,
) -> None:
    sources = [*inputs, *filter(None, map(options.get, ["labels", "names"]))]
    earlier = partial(earlier_output, out, [name], overwrite, sources)
    earlier()
    data = _read(inputs, options)
    with staged(out, earlier) as scratch:
        work(data, scratch, **options)
        name_of = inputs[0].resolve().stem if len(inputs) == 1 else out.resolve().name
        write_report(data, name, scratch, out, title=f"Tissue report: {name_of}")
    print(f"Wrote {out}")


def domains(**options: Any) -> None:
    """`tissuevi domains`."""
    _analyse("domains", _find_domains, **options)


def genes(**options: Any) -> None:
    """`tissuevi genes`."""
    _analyse("genes", _find_patterns, **options)


def demo(out: Path, overwrite: bool, seed: int) -> None:
    """`tissuevi demo`."""
    earlier = partial(earlier_output, out, ["domains", "genes"], overwrite, [])
    earlier()
    tissue, planted = datasets.synthetic_tissue(seed=seed), datasets.planted_patterns(seed=seed)
    with staged(out, earlier) as scratch:
        n_domains = tissue.obs[keys.TRUE_DOMAIN].nunique()
        _find_domains(tissue, scratch, keys.TRUE_DOMAIN, n_domains=n_domains, seed=seed)
        _find_patterns(planted, scratch, seed=seed)
        io.write_report(tissue, scratch / "report.html", title="Demo: synthetic tissue")
        io.write_report(planted, scratch / "genes_report.html", title="Demo: planted patterns")
    columns = (keys.TRUE_PATTERN, keys.SPATIAL + keys.MODULE_SUFFIX)
    score = adjusted_rand_score(*(planted.var[column].cat.codes for column in columns))
    print(f"Modules against {keys.TRUE_PATTERN!r}: ARI {score:.3f}")
    print(f"Wrote {out}")
