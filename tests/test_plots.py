import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_rgba_array

import tissuevi as tvi


def test_domains_are_drawn_in_their_colours_the_right_way_up(tissue):
    tissue.obs["domain"] = tissue.obs["domain"].cat.rename_categories({"nucleus": r"$\oops$"})
    tissue.obs.loc["spot0", "domain"] = np.nan
    tissue.uns["domain_colors"] = ["red", "green", "blue"]
    _, given = plt.subplots()
    ax = tvi.pl.domains(tissue, "domain", ax=given)
    ax.figure.canvas.draw()
    assert ax is given
    assert ax.yaxis_inverted()
    assert ax.get_aspect() == 1
    colors = to_rgba_array(["red", "green", "blue", "lightgray"])[tissue.obs["domain"].cat.codes]
    np.testing.assert_array_equal(ax.collections[0].get_facecolors(), colors)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), tissue.obsm["spatial"])


def test_each_section_gets_a_panel_beside_its_reference(tissue):
    study = ad.concat({"a": tissue, "b": tissue[:100]}, label="slide", index_unique="-")
    study.obs["many"] = np.arange(500) % 51
    axes = tvi.pl.domains(study, "many", reference_key="domain", sample_key="slide")
    assert [ax.get_title() for ax in axes] == ["a: many", "a: domain", "b: many", "b: domain"]
    assert [len(ax.collections[0].get_offsets()) for ax in axes] == [400, 400, 100, 100]
    assert len(set(study.uns["many_colors"])) == 51
    with pytest.raises(ValueError, match="2 panels"):
        tvi.pl.domains(study, "many", sample_key="slide", ax=axes[0])


def test_gene_plots_show_the_models_values(planted):
    vae = tvi.tl.gene_patterns(planted, 3)

    def drawn(ax):
        return ax.collections[0].get_array()

    observed, naive, spatial = tvi.pl.denoised_gene(vae, "gene1")
    counts = planted.to_df()
    np.testing.assert_allclose(drawn(observed), 1e4 * counts["gene1"] / counts.sum(axis=1), 1e-5)
    np.testing.assert_allclose(drawn(naive), tvi.tl.gamma_poisson_denoise(planted)["gene1"], 1e-4)
    np.testing.assert_allclose(drawn(spatial), vae.get_normalized_expression()["gene1"], 1e-4)
    maps = np.column_stack([drawn(ax) for ax in tvi.pl.modules(planted)])
    np.testing.assert_allclose(maps, vae.get_module_scores())
    np.testing.assert_allclose(drawn(tvi.pl.saliency(vae, 0)), vae.get_saliency(0))
    points = tvi.pl.gene_embedding(planted).collections[0].get_offsets()
    assert len(points) == planted.var["spatial_module"].count()
