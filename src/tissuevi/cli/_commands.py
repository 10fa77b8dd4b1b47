"""What the commands do. Each writes all of its files or none."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import matplotlib.pyplot as plt
import pandas as pd
from mudata import MuData
from sklearn.metrics import adjusted_rand_score

from tissuevi import datasets, io, pl, tl
from tissuevi.base import TissueModel
from tissuevi.data import (
    Data,
    check_key,
    gene_identifiers,
    keys,
    off_tissue,
    run_setting,
    spot_table,
    staged,
    write_data,
)

N_MARKERS, MARKER_FDR = 100, 0.05
# What follows the command's name in the names of its files.
_ENDINGS = [".h5ad", ".h5mu", ".csv", ".png", "_model/model.pt"]
_ENDINGS += ["_confidence.png", "_markers.csv", "_composition.csv", "_by_section"]


def _check_output(out: Path, commands: list[str], overwrite: bool, inputs: list[Path]) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file. Give a folder as --out.")
    sources = [source.resolve() for source in inputs]
    if any(source.suffix == ".zarr" and out.resolve().is_relative_to(source) for source in sources):
        raise ValueError(f"{out} lies inside an input. Choose another --out.")
    for path in filter(Path.exists, (out / (name + end) for name in commands for end in _ENDINGS)):
        if path.resolve() in sources:
            raise ValueError(f"The output would replace the input {path}. Choose another --out.")
        if not overwrite:
            raise ValueError(f"{path} exists. Pass --overwrite or choose another --out.")


def _read(inputs: list[Path], options: dict[str, Any]) -> Data:
    """Takes the options that concern reading out of `options`, and adds the sections to it."""
    reading = {"table_key": options.pop("table_key")}
    if any(map(io.bin_sizes, inputs)):
        reading["bin_size"] = options.pop("bin_size")
    if len(inputs) > 1:
        options["sample_key"] = options["sample_key"] or keys.SECTION
        data = io.read_study(inputs, sample_key=options["sample_key"], **reading)
    else:
        data = io.read(inputs[0], **reading)
        regions = data.uns.get(keys.SPATIALDATA, {}).get("region_key")
        if regions in data.obs and data.obs[regions].nunique() > 1:
            options["sample_key"] = options["sample_key"] or regions
    if (outside := off_tissue(spot_table(data).obs)).any():
        print(f"Dropped {outside.sum()} spots with {keys.IN_TISSUE} == 0.")
        data = data[~outside].copy()
    return data


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    def as_text(names: pd.Series) -> pd.Series:
        # A spreadsheet would run a name that starts like a formula.
        return names.astype("string").str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)

    table = table.apply(lambda cells: cells if cells.dtype.kind in "fiu" else as_text(cells))
    table.to_csv(path, index=False, header=as_text(table.columns.to_series()).tolist())


def _write_figure(path: Path) -> None:
    plt.savefig(path, dpi=150, bbox_inches="tight")
    plt.close()


def _write_results(data: Data, model: TissueModel, stem: Path) -> None:
    write_data(data, stem.with_suffix(".h5mu" if isinstance(data, MuData) else ".h5ad"))
    model.save(f"{stem}_model")


def _write_labels(obs: pd.DataFrame, sample_key: str | None, out: Path) -> None:
    """As Xenium Explorer imports them if the cells have its IDs, and else as Loupe does."""
    header = [keys.CELL_ID, "group"] if keys.CELL_ID in obs else ["Barcode", keys.DOMAIN]
    names = obs.get(keys.CELL_ID, obs.get(keys.BARCODE, obs.index))
    table = pd.DataFrame(dict(zip(header, (list(names), obs[keys.DOMAIN].array), strict=True)))
    if sample_key is not None:
        (out / "domains_by_section").mkdir()
        for section, rows in table.groupby(obs[sample_key].array, observed=True):
            _write_csv(rows, out / "domains_by_section" / f"{quote(str(section), safe=' ')}.csv")
        table[keys.SECTION] = obs[sample_key].array
    _write_csv(table, out / "domains.csv")


def _find_domains(data: Data, out: Path, reference_key: str | None, **options: Any) -> None:
    if options.pop("bin_size", None) is not None:
        raise ValueError("--bin-size chooses among Visium HD's bins, and this input has none.")
    if reference_key is not None:
        check_key("--reference-key", reference_key, spot_table(data).obs, "adata.obs")
    model = tl.spatial_domains(data, **options)
    obs, sample_key = spot_table(data).obs, run_setting(data, keys.DOMAIN, "sample_key")
    print(f"Found {obs[keys.DOMAIN].nunique()} domains in {len(obs)} spots.")
    pl.domains(data, reference_key=reference_key)
    _write_figure(out / "domains.png")
    pl.confidence(data)
    _write_figure(out / "domains_confidence.png")
    _write_labels(obs, sample_key, out)
    leading = (model.get_setup_arg("modalities") if isinstance(data, MuData) else [None])[0]
    if obs[keys.DOMAIN].nunique() > 1:
        markers = tl.domain_markers(data, modality=leading, n_genes=N_MARKERS)
        _write_csv(markers[markers["pvals_adj"] <= MARKER_FDR], out / "domains_markers.csv")
    _write_csv(
        tl.domain_composition(data).reset_index(names=keys.SECTION), out / "domains_composition.csv"
    )
    _write_results(data, model, out / "domains")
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
        pl.denoised_gene(model, gene_identifiers(genes.var)[table["score"].argmax()])
    _write_figure(out / "genes.png")
    _write_csv(
        table.sort_values("score", ascending=False).reset_index(names="gene"), out / "genes.csv"
    )
    _write_results(data, model, out / "genes")
    print(f"Found {table['module'].count()} patterned genes in {n_modules} modules.")


def _analyse(
    name: str,
    work: Callable[..., None],
    inputs: list[Path],
    out: Path,
    overwrite: bool,
    **options: Any,
) -> None:
    _check_output(out, [name], overwrite, inputs)
    data = _read(inputs, options)
    with staged(out) as scratch:
        work(data, scratch, **options)
    print(f"Wrote {out}")


def domains(**options: Any) -> None:
    """`tissuevi domains`."""
    _analyse("domains", _find_domains, **options)


def genes(**options: Any) -> None:
    """`tissuevi genes`."""
    _analyse("genes", _find_patterns, **options)


def demo(out: Path, overwrite: bool, seed: int) -> None:
    """`tissuevi demo`."""
    _check_output(out, ["domains", "genes"], overwrite, [])
    tissue, planted = datasets.synthetic_tissue(seed=seed), datasets.planted_patterns(seed=seed)
    with staged(out) as scratch:
        n_domains = tissue.obs[keys.TRUE_DOMAIN].nunique()
        _find_domains(tissue, scratch, keys.TRUE_DOMAIN, n_domains=n_domains, seed=seed)
        _find_patterns(planted, scratch, seed=seed)
    columns = (keys.TRUE_PATTERN, keys.SPATIAL + keys.MODULE_SUFFIX)
    score = adjusted_rand_score(*(planted.var[column].cat.codes for column in columns))
    print(f"Modules against {keys.TRUE_PATTERN!r}: ARI {score:.3f}")
    print(f"Wrote {out}")
