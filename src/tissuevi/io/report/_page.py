"""Gather a report's tables and layers, and fill the page with them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import distribution, version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from jinja2 import Environment, PackageLoader
from matplotlib.colors import to_hex

from tissuevi import tl
from tissuevi.base import TissueModel, reading_once
from tissuevi.convvae import SpatialConvVAE
from tissuevi.data import (
    Data,
    Expression,
    Groups,
    announced,
    category_colors,
    check_key,
    gene_identifiers,
    keys,
    one_modality,
    read_expression,
    read_run_layout,
    run_setting,
    spot_table,
    staged,
)
from tissuevi.gaaest import GAAEST

from ._results import Domains, Modules
from ._sheet import Sheet

N_MARKERS, FDR = 6, 0.05
MAX_DOMAINS = 1000
# Further layers are left out once those before them take this many characters, or values.
MAX_LAYER_SIZE, MAX_MARKER_VALUES = 20_000_000, 40_000_000
_LIBRARIES = ("tissuevi", "scvi-tools", "torch", "anndata", "numpy", "scipy", "pandas")


def _expression(data: Data, key: str) -> Expression | None:
    """The values that the run `key` was made from; those that are no counts are taken as given."""
    name, source = one_modality(data, None)
    for data_type in (run_setting(source, key, "data_type"), "normalized"):
        with suppress(ValueError, KeyError):
            expression = read_expression(source, run_setting(source, key, "layer"), data_type, name)
            expression.check()
            return expression
    return None


def _markers(
    data: Data, key: str, labels: pd.Categorical, expression: Expression | None
) -> pd.DataFrame:
    """Each domain's best significant markers, the best of all domains first."""
    if expression is None or len(labels[expression.totals != 0].dropna().unique()) < 2:
        return pd.DataFrame(columns=["group", "names"])
    options: dict = {"n_genes": N_MARKERS, "data_type": expression.data_type, "labels": labels}
    table = tl.domain_markers(data, key, **options)
    table = table[(table["pvals_adj"] <= FDR) & (table["scores"] > 0)]
    return table.iloc[table.groupby("group", observed=True).cumcount().argsort(kind="stable")]


def _layers(
    expression: Expression | None, domains: Domains | None, modules: Modules | None, genes: pd.Index
) -> Iterator[tuple]:
    if domains is not None and domains.confidence is not None:
        yield (
            "confidence",
            "Confidence",
            domains.confidence,
            "chance that a repeat agrees",
            "viridis",
        )
    unit = "counts" if expression is not None and expression.data_type == "counts" else "value"
    if expression is not None and expression.data_type != "normalized":
        yield "depth", "Depth", expression.totals, f"total {unit}", "viridis"
    for name, scores in modules.scores.items() if modules else ():
        yield "module", str(name), scores.to_numpy(), "log2 fold change", "RdBu_r"
    if expression is not None and len(genes := genes[: MAX_MARKER_VALUES // expression.shape[0]]):
        names = gene_identifiers(expression.var)
        genes = genes[genes.isin(names)]
        values = expression.columns(names.get_indexer(genes)).tocsc()
        for column, gene in enumerate(genes):
            yield "gene", gene, values[:, [column]].toarray()[:, 0], unit, "magma_r"


def _within_budget(layers: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    size = 0
    for layer in layers:
        if (size := size + len(layer["values"])) > MAX_LAYER_SIZE:
            return
        yield layer


def _domain_tables(
    data: Data, key: str, domains: Domains, sections: Groups, markers: pd.DataFrame
) -> dict[str, Any]:
    labels, table = domains.labels, spot_table(data)
    names, is_labelled = labels.categories.astype(str), labels.codes >= 0
    counts = np.zeros((len(sections.names), len(names)), int)
    np.add.at(counts, (sections.codes[is_labelled], labels.codes[is_labelled]), 1)
    confidence = np.nan if domains.confidence is None else domains.confidence
    rows = pd.DataFrame(
        {
            "name": names,
            "color": list(map(to_hex, category_colors(data, key, len(names)))),
            "size": counts.sum(axis=0),
            "share": counts.sum(axis=0) / max(counts.sum(), 1),
            "reproducibility": pd.Series(confidence, range(len(labels)))
            .groupby(labels, observed=False)
            .mean()
            .array,
            "markers": [markers["names"][markers["group"] == name].tolist() for name in names],
        }
    )
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    found = {
        "domains": rows.to_dict("records"),
        "shares": list(zip(sections.names, shares, strict=True)),
    }
    if key in table.obs and (asked := table.uns.get(key + keys.COMPARISON_SUFFIX)):
        compared = tl.compare_conditions(AnnData(obs=table.obs), key=key, **asked)
        found |= {"comparison": compared.rename(index=str), "compared": asked}
    return found | {"n_unlabelled": int(np.sum(~is_labelled))}


def _leaflet(name: str) -> str:
    path = distribution("XStatic-Leaflet").locate_file(f"xstatic/pkg/leaflet/data/{name}")
    return Path(str(path)).read_text("utf-8").partition("//# sourceMappingURL")[0]


@reading_once()
@announced("Writing the report")
def write_report(
    adata: Data,
    path: str | PathLike[str],
    model: TissueModel | Sequence[TissueModel] | None = None,
    key: str = keys.DOMAIN,
    *,
    module_key: str = keys.SPATIAL,
    title: str = "Tissue report",
    spatial_key: str | None = None,
    sample_key: str | None = None,
) -> None:
    """Write one HTML file with the map and all that was found. It opens without a network.

    Parameters
    ----------
    adata
        Gains `uns[key + "_colors"]` if it lacks them.
    path
        The file; an earlier one is replaced.
    model
        A model, or a list of both, whose results are not in `adata` yet.
    key, module_key
        The `obs` column of domains, and the `key_added` of `tl.gene_patterns`. One may be missing.
    title
        The page's heading.
    spatial_key, sample_key
        The coordinates and the sections; by default those with which the results were made.
    """
    models = list(model) if isinstance(model, Sequence) else [model]
    table, path = spot_table(adata), Path(path).expanduser()
    domains = Domains.find(adata, key, next((m for m in models if isinstance(m, GAAEST)), None))
    vae = next((each for each in models if isinstance(each, SpatialConvVAE)), None)
    modules = Modules.find(adata, module_key, vae)
    if domains is None and (modules is None or key != keys.DOMAIN):
        check_key("key", key, table.obs, "adata.obs")
    if domains is not None and len(domains.labels.categories) > MAX_DOMAINS:
        raise ValueError(f"adata.obs[{key!r}] has over {MAX_DOMAINS} values: too many for domains.")
    run_key = module_key if domains is None else key
    points, sections = read_run_layout(table, run_key, spatial_key, sample_key)
    sheet, content, genes = Sheet(table, points[:, :2], sections), {}, pd.Index([])
    expression = _expression(adata, run_key)
    if domains is not None:
        markers = _markers(adata, key, domains.labels, expression)
        content = _domain_tables(adata, key, domains, sections, markers)
        genes = pd.Index(markers["names"].unique())
    if domains is not None and modules is not None and modules.scores.shape[1]:
        means = modules.scores.groupby(domains.labels.codes).mean()
        content["homes"] = means.drop(-1, errors="ignore").idxmax()
    elif modules is not None:
        genes = pd.Index(modules.table["leading_genes"].str.split(", ").str[:2].explode().unique())
    described = _layers(expression, domains, modules, genes)
    layers = list(_within_budget(sheet.layer(*each) for each in described))

    loader = PackageLoader("tissuevi.io.report", "page")
    page = Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("report.html")
    text = page.render(
        title=title,
        n_spots=table.n_obs,
        sections=sections.names,
        found=domains,
        modules=modules,
        runs=[each.run for each in (domains, modules) if each is not None],
        layers={(layer["group"], layer["name"]): number for number, layer in enumerate(layers)},
        data={
            **sheet.layout,
            "layers": layers,
            "domains": [
                {name: row[name] for name in ("name", "color")}
                for row in content.get("domains", [])
            ],
            "codes": sheet.codes(
                np.full(table.n_obs, -1) if domains is None else domains.labels.codes
            ),
        },
        versions={name: version(name) for name in _LIBRARIES},
        leaflet={name: _leaflet(f"leaflet.{name}") for name in ("js", "css")},
        **content,
    )
    with staged(path.parent) as scratch:
        (scratch / path.name).write_text(text, "utf-8")
