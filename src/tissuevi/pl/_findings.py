"""Plots of what the domains show: markers, trends along an axis, and conditions."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy import stats

from tissuevi.data import (
    Data,
    check_count,
    check_key,
    gene_identifiers,
    keys,
    members,
    membership,
    one_modality,
    positions_of,
    read_expression,
    read_groups,
    run_setting,
    spot_table,
)
from tissuevi.tl import compare_conditions, domain_markers, patient_counts

from ._canvas import PaperFigure, as_text, one_or_all, panels

N_BINS = 20
# With so many sections, an interval is that between them, since their spots are not independent.
MIN_SECTIONS = 3


def markers(
    adata: Data, key: str = keys.DOMAIN, n_genes: int = 4, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw each domain's best markers with scanpy's dot plot. `options` go to `tl.domain_markers`.

    A dot's size is the share of spots that express the gene, and its colour the fold change.
    """
    from scanpy.plotting import DotPlot

    check_count("n_genes", n_genes)
    table = domain_markers(adata, key, **options)
    best = table[table["pvals_adj"] <= 0.05].groupby("group", observed=True).head(n_genes)
    if not len(genes := best["names"].unique()):
        raise ValueError("No domain has a significant marker, so there is nothing to draw.")
    shown = table[table["names"].isin(genes)].pivot(index="group", columns="names")
    folds, shares = (
        shown[name][genes].rename(index=as_text, columns=as_text)
        for name in ("logfoldchanges", "pct_nz_group")
    )
    # scanpy takes the table as it is, and needs no spots.
    names = folds.index.astype(str)
    frame = AnnData(
        folds.to_numpy(),
        pd.DataFrame({key: pd.Categorical(names, names)}, names),
        pd.DataFrame(index=folds.columns),
    )
    limit = float(np.quantile(folds.abs(), 0.95))
    if ax is None:
        inches = 3.5 + 0.3 * len(genes), 2.2 + 0.3 * len(names)
        figure = plt.figure(figsize=inches, FigureClass=PaperFigure)
        figure.subplots_adjust(0.1, 1.1 / inches[1], 0.98, 0.98)
        ax = figure.add_subplot()
    plot = DotPlot(
        frame,
        list(folds),
        key,
        dot_color_df=folds,
        dot_size_df=shares,
        vmin=-limit,
        vmax=limit,
        ax=ax,
    )
    plot.style(cmap="RdBu_r", dot_min=0, dot_max=1)
    plot.legend(colorbar_title="log2 fold change", size_title="% of spots")
    return plot.get_axes()["mainplot_ax"]


def _rates(
    counts: np.ndarray, depth: np.ndarray, units: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's share of the counts, and half the width of its 95% interval between `units`."""
    summing = membership(pd.factorize(units)[0])
    counts, depth, n = summing @ counts, summing @ depth, summing.shape[0]
    rates = counts.sum(axis=0) / max(depth.sum(), 1)
    squares = np.square(counts - depth[:, None] * rates).sum(axis=0) * n / max(n - 1, 1)
    return rates, stats.t.ppf(0.975, n - 1) * np.sqrt(squares) / max(depth.sum(), 1)


def gene_trends(
    adata: Data,
    genes: str | Sequence[str],
    along: str | None = None,
    *,
    key: str = keys.DOMAIN,
    layer: str | None = None,
    sample_key: str | None = None,
) -> Axes | list[Axes]:
    """Plot the raw counts of genes along an axis, with a 95% interval.

    Parameters
    ----------
    adata
        Left unchanged.
    genes
        One panel each.
    along
        A numeric `obs` column: by default that of `tl.domain_axis`, or else `tl.border_distance`.
    key, layer, sample_key
        The last two are by default those of the run `key`. With three sections or more, the
        interval is that between sections.
    """
    table, (name, source) = spot_table(adata), one_modality(adata, None)
    along = along or (
        keys.BORDER_DISTANCE
        if keys.AXIS not in table.obs and keys.BORDER_DISTANCE in table.obs
        else keys.AXIS
    )
    check_key("along", along, table.obs, "adata.obs")
    expression = read_expression(
        source, layer or run_setting(source, key, "layer"), "intensities", name
    )
    columns = positions_of(genes, gene_identifiers(source.var), "the data's genes")
    sections = read_groups(
        table.obs, "sample_key", sample_key or run_setting(table, key, "sample_key")
    )
    units = sections.codes if len(sections.names) >= MIN_SECTIONS else np.arange(table.n_obs)
    position, counts = table.obs[along].to_numpy(float), expression.columns(columns).toarray()
    if not len(known := np.flatnonzero(np.isfinite(position))):
        raise ValueError(f"adata.obs[{along!r}] has no values.")
    edges = np.quantile(position[known], np.linspace(0, 1, N_BINS + 1)[1:-1])
    bins = [known[spots] for spots in members(np.searchsorted(edges, position[known]))]
    x = [position[spots].mean() for spots in bins]
    measured = [_rates(counts[spots], expression.totals[spots], units[spots]) for spots in bins]
    rates, margins = 1e4 * np.transpose(measured, (1, 2, 0))
    axes = panels(len(columns), size=(3.2, 2.6))
    for ax, gene, rate, margin in zip(axes, source.var_names[columns], rates, margins, strict=True):
        ax.fill_between(x, (rate - margin).clip(min=0), rate + margin, alpha=0.25, linewidth=0)
        ax.plot(x, rate, marker=".")
        if min(x) < 0:
            ax.axvline(0, color="grey", linewidth=0.8)
        ax.set(
            title=as_text(gene), xlabel=as_text(along), ylabel="per 10,000 counts", ylim=(0, None)
        )
    return one_or_all(axes)


def comparison(
    adata: Data, condition_key: str, patient_key: str = "patient", key: str = keys.DOMAIN
) -> list[Axes]:
    """Draw `tl.compare_conditions`: a panel per domain, and a point per patient."""
    tests = compare_conditions(adata, condition_key, patient_key, key)
    counts = patient_counts(adata, condition_key, patient_key, key)
    conditions, patients = (
        counts.index.unique(1).sort_values(),
        pd.factorize(counts.index.get_level_values(0))[0],
    )
    columns = conditions.get_indexer(counts.index.get_level_values(1))
    x = columns + np.random.default_rng(0).uniform(-0.15, 0.15, patients.max() + 1)[patients]
    axes = panels(len(tests), size=(1.4 + 0.5 * len(conditions), 2.8))
    for ax, (domain, shares) in zip(
        axes, (100 * counts.div(counts.sum(axis=1), axis=0)).items(), strict=True
    ):
        for own in members(patients):
            if len(own) > 1:
                ax.plot(x[own], shares.iloc[own], color="lightgrey", zorder=0)
        ax.scatter(x, shares, c=[f"C{column}" for column in columns], clip_on=False)
        ax.set_xticks(range(len(conditions)), map(as_text, conditions), rotation=30, ha="right")
        title = f"{as_text(domain)}: q = {tests['qval'][domain]:.2g}"
        ax.set(
            title=title,
            xlim=(-0.5, len(conditions) - 0.5),
            ylim=(0, 1.08 * shares.max()),
            ylabel="% of spots",
        )
    return axes
