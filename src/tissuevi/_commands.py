"""What the commands do. Each writes all of its files or none."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from anndata import AnnData, read_h5ad
from sklearn.metrics import adjusted_rand_score

from tissuevi import _constants as keys
from tissuevi import datasets, pl, tl
from tissuevi._checks import check_key
from tissuevi._files import staged, write_h5ad
from tissuevi._inputs import gene_identifiers, off_tissue

DOMAIN_FILES = ["domains.h5ad", "domains.csv", "domains.png", "domains_model/model.pt"]
GENE_FILES = ["genes.h5ad", "genes.csv", "genes.png", "genes_model/model.pt"]


def _check_output(out: Path, names: list[str], overwrite: bool, source: Path | None) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file. Give a folder as --out.")
    for path in filter(Path.exists, (out / name for name in names)):
        if source is not None and source.exists() and path.samefile(source):
            raise ValueError(f"The output would replace the input {source}. Choose another --out.")
        if not overwrite:
            raise ValueError(f"{path} exists. Pass --overwrite or choose another --out.")


def _read(path: Path) -> AnnData:
    if not path.is_file():
        raise ValueError(f"{path} is not a file. Give an .h5ad file.")
    try:
        adata = read_h5ad(path)
    except (OSError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is not a readable .h5ad file: {error}") from error
    if (outside := off_tissue(adata)).any():
        print(f"Dropped {outside.sum()} spots with {keys.IN_TISSUE} == 0.")
        adata = adata[~outside].copy()
    return adata


def _write_csv(table: pd.DataFrame, path: Path, index_label: str) -> None:
    # A spreadsheet would run a name that starts like a formula.
    names = table.index.astype(str).str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    table.set_axis(names).to_csv(path, index_label=index_label)


def _write_figure(path: Path) -> None:
    plt.savefig(path, dpi=150, bbox_inches="tight")
    plt.close()


def _find_domains(adata: AnnData, out: Path, reference_key: str | None, **options: Any) -> None:
    if reference_key is not None:
        check_key("--reference-key", reference_key, adata.obs, "adata.obs")
    model = tl.spatial_domains(adata, **options)
    slots = {name: model.get_setup_arg(name) for name in ("spatial_key", "sample_key")}
    data_file, table_file, figure_file, model_file = (out / name for name in DOMAIN_FILES)
    pl.domains(adata, reference_key=reference_key, **slots)
    _write_figure(figure_file)
    _write_csv(adata.obs[[keys.DOMAIN]], table_file, "Barcode")
    write_h5ad(adata, data_file)
    model.save(model_file.parent)

    print(f"Found {adata.obs[keys.DOMAIN].nunique()} domains in {adata.n_obs} spots.")
    if reference_key is not None:
        score = tl.domain_metrics(adata, reference_key=reference_key)["ARI"]
        print(f"Domains against {reference_key!r}: ARI {score:.3f}")


def _find_patterns(adata: AnnData, out: Path, **options: Any) -> None:
    model = tl.gene_patterns(adata, **options)
    slots = {name: model.get_setup_arg(name) for name in ("spatial_key", "sample_key")}
    data_file, table_file, figure_file, model_file = (out / name for name in GENE_FILES)
    names = ["score", "pval", "qval", "module"]
    table = adata.var[[f"{keys.SPATIAL}_{name}" for name in names]].set_axis(names, axis=1)
    table = table.sort_values("score", ascending=False)
    if n_modules := table["module"].nunique():
        pl.modules(adata, **slots)
    else:
        strongest = adata.var[keys.SPATIAL + keys.SCORE_SUFFIX].argmax()
        pl.denoised_gene(model, gene_identifiers(adata.var)[strongest])
    _write_figure(figure_file)
    _write_csv(table, table_file, "gene")
    write_h5ad(adata, data_file)
    model.save(model_file.parent)
    print(f"Found {table['module'].count()} patterned genes in {n_modules} modules.")


def domains(input: Path, out: Path, overwrite: bool, **options: Any) -> None:
    """`tissuevi domains`."""
    _check_output(out, DOMAIN_FILES, overwrite, input)
    with staged(out) as scratch:
        _find_domains(_read(input), scratch, **options)
    print(f"Wrote {out}")


def genes(input: Path, out: Path, overwrite: bool, **options: Any) -> None:
    """`tissuevi genes`."""
    _check_output(out, GENE_FILES, overwrite, input)
    with staged(out) as scratch:
        _find_patterns(_read(input), scratch, **options)
    print(f"Wrote {out}")


def demo(out: Path, overwrite: bool, seed: int) -> None:
    """`tissuevi demo`."""
    _check_output(out, DOMAIN_FILES + GENE_FILES, overwrite, None)
    tissue, planted = datasets.synthetic_tissue(seed=seed), datasets.planted_patterns(seed=seed)
    with staged(out) as scratch:
        n_domains = tissue.obs[keys.TRUE_DOMAIN].nunique()
        _find_domains(tissue, scratch, keys.TRUE_DOMAIN, n_domains=n_domains, seed=seed)
        _find_patterns(planted, scratch, seed=seed)
    columns = (keys.TRUE_PATTERN, keys.SPATIAL + keys.MODULE_SUFFIX)
    score = adjusted_rand_score(*(planted.var[column].cat.codes for column in columns))
    print(f"Modules against {keys.TRUE_PATTERN!r}: ARI {score:.3f}")
    print(f"Wrote {out}")
