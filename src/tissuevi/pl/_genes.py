"""Plots of gene patterns."""

from typing import Unpack

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from sklearn.preprocessing import normalize

from tissuevi import tl
from tissuevi.convvae import SpatialConvVAE
from tissuevi.data import (
    Data,
    check_key,
    gene_identifiers,
    keys,
    positions_of,
    run_setting,
    spot_table,
)

from ._canvas import Canvas, MapOptions, as_text, one_or_all, panels
from ._colors import chosen_colors, draw_legend, paint

MAX_EMBEDDED_GENES = 3000


def _signed(values: np.ndarray) -> dict:
    limit = np.quantile(np.abs(values), 0.99) or 1.0
    return {"cmap": "RdBu_r", "norm": CenteredNorm(halfrange=limit)}


def _modality_with(data: Data, column: str) -> Data:
    found = next((part for part in getattr(data, "mod", {}).values() if column in part.var), data)
    check_key("key", column, found.var, "adata.var")
    return found


def denoised_gene(
    model: SpatialConvVAE, gene: str, adata: Data | None = None, **options: Unpack[MapOptions]
) -> list[Axes]:
    """Map one gene three ways, on one scale: observed, denoised without space, and by `model`."""
    (expression,) = model._tissue(adata).modalities
    column = positions_of(gene, gene_identifiers(expression.var), "the data's genes")
    observed = expression.columns(column).toarray()[:, 0] / expression.totals.clip(min=1)
    naive = tl.gamma_poisson_denoise(expression.source, layer=expression.layer, gene_list=[gene])
    spatial = model.get_normalized_expression(adata, gene_list=[gene])
    maps = pd.DataFrame(
        np.column_stack([1e4 * observed, naive, spatial]),
        columns=[f"{gene}: {kind}" for kind in ("observed", "Gamma–Poisson", "SpatialConvVAE")],
    )
    top = np.quantile(maps.iloc[:, 1:], 0.995)
    style = {"cmap": "magma", "clim": (0, top)}
    return Canvas.of_model(model, adata, **options).draw_maps(
        maps, "per 10,000 counts", lambda _: style
    )


def modules(
    adata: Data,
    key: str = keys.SPATIAL,
    *,
    spatial_key: str | None = None,
    sample_key: str | None = None,
    **options: Unpack[MapOptions],
) -> list[Axes]:
    """Map the score of each gene module. `key` is the `key_added` of `tl.gene_patterns`."""
    genes = _modality_with(adata, key + keys.MODULE_SUFFIX)
    check_key("key", key + keys.MODULE_SCORES_SUFFIX, genes.obsm, "adata.obsm")
    scores = genes.obsm[key + keys.MODULE_SCORES_SUFFIX]
    if scores.shape[1] == 0:
        raise ValueError("No gene has a spatial pattern, so there are no modules to draw.")
    sizes = genes.var[key + keys.MODULE_SUFFIX].value_counts()
    maps = scores.rename(columns=lambda name: f"module {name} ({sizes.get(name, 0)} genes)")
    return Canvas.of(adata, key, spatial_key, sample_key, **options).draw_maps(
        maps, "log2 fold change", _signed
    )


def module_domains(
    adata: Data, key: str = keys.DOMAIN, module_key: str = keys.SPATIAL, *, ax: Axes | None = None
) -> Axes:
    """Draw `tl.module_domains`, with each module under the domain in which it is highest."""
    table = tl.module_domains(adata, key, module_key)
    if table.empty:
        raise ValueError("No gene has a spatial pattern, so there are no modules to draw.")
    table = table.iloc[table.to_numpy().argmax(axis=1).argsort(kind="stable")]
    names = list(table.index)
    if (described := spot_table(adata).uns.get(module_key + keys.MODULES_SUFFIX)) is not None:
        leading = described.set_index(keys.MODULE)["leading_genes"][names].str.split(", ")
        names = [f"{', '.join(genes[:3])} ({name})" for name, genes in leading.items()]
    (ax,) = panels(1, ax, size=(4.5 + 0.3 * table.shape[1], 1.5 + 0.25 * len(table)))
    drawn = ax.imshow(table, aspect="auto", **_signed(table.to_numpy()))
    ax.set_xticks(range(table.shape[1]), map(as_text, table.columns), rotation=45, ha="right")
    ax.set_yticks(range(len(table)), map(as_text, names))
    ax.set(xlabel="domain", ylabel="module")
    ax.figure.colorbar(drawn, ax=ax, label="log2 fold change")
    return ax


def saliency(
    model: SpatialConvVAE,
    latent_dim: int | None = None,
    gene: str | None = None,
    adata: Data | None = None,
    *,
    ax: Axes | None = None,
) -> Axes | list[Axes]:
    """Map `model.get_saliency`; several sections give a list of axes."""
    values = model.get_saliency(latent_dim, gene, adata)
    title = "length of the latent" if latent_dim is None else f"latent {latent_dim}"
    maps = values.to_frame(title if gene is None else f"{gene}: {title}")
    return one_or_all(Canvas.of_model(model, adata).draw_maps(maps, "saliency", _signed, ax))


def gene_embedding(adata: Data, key: str = keys.SPATIAL, *, ax: Axes | None = None) -> Axes:
    """Draw a t-SNE of the latents of the genes in modules, at most the 3,000 strongest.

    `key` is the `key_added` of `tl.gene_patterns`.
    """
    from sklearn.manifold import TSNE

    column = key + keys.MODULE_SUFFIX
    adata = _modality_with(adata, column)
    labels = pd.Categorical(adata.var[column])
    strongest = np.argsort(-adata.var[key + keys.SCORE_SUFFIX].to_numpy())
    genes = strongest[labels.codes[strongest] >= 0][:MAX_EMBEDDED_GENES]
    if len(genes) < 4:
        raise ValueError(f"Only {len(genes)} genes have a pattern, too few to draw an embedding.")
    layout = TSNE(perplexity=min(30, len(genes) / 4), max_iter=500, init="random", random_state=0)
    latent = adata.varm[run_setting(adata, key, "use_rep", keys.GENE_LATENT)]
    points = layout.fit_transform(normalize(latent[genes]))

    (ax,) = panels(1, ax)
    colors = chosen_colors(adata, column, labels)
    size = min(30, 10_000 / len(genes))
    x, y = points.T
    ax.scatter(x, y, c=paint(labels[genes], colors), s=size, linewidths=0, rasterized=True)
    ax.set(xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[], title="genes by module")
    draw_legend(ax, labels, colors)
    return ax
