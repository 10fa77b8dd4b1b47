import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import tissuevi as tvi


def shapes(layout):
    """A disc of radius 600, and an ellipse with half axes 900 and 300."""
    adata = tvi.datasets.synthetic_tissue(6400, 2, layout=layout)
    x, y = adata.obsm["spatial"].T
    is_nest = (np.hypot(x - 2000, y - 2000) < 600) | (np.hypot((x - 5000) / 3, y - 5000) < 300)
    adata.obs["region"] = np.where(is_nest, "nest", "stroma")
    return adata


@pytest.mark.parametrize("layout", ["hex", "square", "cells"])
def test_pieces_have_the_area_and_shape_of_their_outline(layout):
    adata = shapes(layout)
    study = ad.concat({"a": adata, "b": adata}, label="slide", index_unique="-")
    study.obs.loc[study.obs_names[0], "region"] = np.nan
    table = tvi.tl.domain_pieces(study, "region", sample_key="slide")
    nests = table.query("domain == 'nest' and section == 'b' and n_spots > 5").sort_values("x")
    np.testing.assert_allclose(nests["area"], np.pi * np.array([600**2, 900 * 300]), rtol=0.15)
    np.testing.assert_allclose(
        nests["elongation"], [1, 3], rtol=0.25 if layout == "cells" else 0.15
    )
    np.testing.assert_allclose(nests[["x", "y"]], [[2000] * 2, [5000] * 2], atol=80)
    assert study.obs["region_piece"].value_counts().to_dict() == table["n_spots"].to_dict()
    assert study.obs["region_piece"].isna().sum() == 1


@pytest.mark.parametrize("layout", ["hex", "cells"])
def test_border_distance_is_signed_and_ignores_holes_and_the_edge(layout):
    adata = tvi.datasets.synthetic_tissue(3600, 2, layout=layout)
    adata = adata[np.linalg.norm(adata.obsm["spatial"] - 1200, axis=1) > 500].copy()
    expected = adata.obsm["spatial"][:, 0] - 3020
    adata.obs["region"] = np.where(expected < 0, "tumour", "stroma")
    study = ad.concat({"a": adata, "b": adata[expected > 0]}, label="slide", index_unique="-")
    tvi.tl.border_distance(study, "tumour", "region", sample_key="slide")
    np.testing.assert_allclose(
        study.obs["border_distance"][: adata.n_obs], expected, atol=200 if layout == "cells" else 60
    )
    assert study.obs["border_distance"][adata.n_obs :].isna().all()
    with pytest.raises(KeyError, match="Did you mean 'tumour'"):
        tvi.tl.border_distance(adata, "tumor", "region")


def test_the_axis_follows_bent_layers_and_trends_recover_the_rates():
    adata, rng = tvi.datasets.synthetic_tissue(2500, 100), np.random.default_rng(0)
    radius = np.linalg.norm(adata.obsm["spatial"], axis=1)
    depth = stats.rankdata(radius) / 2500
    rates = 1 + 5 * np.exp(-(((depth[:, None] - np.linspace(0, 1, 100)) / 0.15) ** 2))
    adata.X, adata.obs["layer"] = rng.poisson(rates), pd.cut(depth, 5, labels=list("abcde"))
    tvi.tl.domain_axis(adata, "e", "layer")
    assert stats.spearmanr(adata.obs["spatial_axis"], -depth).statistic > 0.98
    assert (adata.obs["spatial_axis"].min(), adata.obs["spatial_axis"].max()) == (0, 1)

    adata.obs["depth"] = depth
    ax = tvi.pl.gene_trends(adata, "gene50", "depth")
    shares = (
        pd.Series(1e4 * rates[:, 50] / rates.sum(axis=1))
        .groupby(pd.qcut(depth, 20), observed=True)
        .mean()
    )
    band = pd.DataFrame(ax.collections[0].get_paths()[0].vertices).groupby(0)[1]
    assert np.mean((band.min().to_numpy() < shares) & (shares < band.max().to_numpy())) >= 0.8
    assert (band.max() - band.min()).mean() < 0.3 * shares.mean()
