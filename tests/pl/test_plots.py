import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_rgba_array
from scipy.spatial.distance import pdist
from skimage.color import rgb2lab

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


def test_each_section_lies_over_its_own_low_resolution_image(tissue):
    study = ad.concat({"a": tissue, "b": tissue}, label="slide", index_unique="-")
    study.obs["library_id"] = np.repeat(["second", "first"], 400)
    study.uns["spatial"] = {
        name: {
            "images": {"lowres": np.full((30, 40, 3), shade)},
            "scalefactors": {"tissue_lowres_scalef": scale, "tissue_hires_scalef": 1},
        }
        for name, shade, scale in (("first", 0.25, 0.01), ("second", 0.75, 0.02))
    }
    axes = tvi.pl.domains(study, "domain", sample_key="slide", image_key=True)
    assert [ax.images[0].get_array()[0, 0, 0] for ax in axes] == [0.75, 0.25]
    assert [list(ax.images[0].get_extent()) for ax in axes] == [
        [0, 2000, 1500, 0],
        [0, 4000, 3000, 0],
    ]
    cut = study[400:].copy()
    assert tvi.pl.domains(cut, "domain", image_key="lowres").images[0].get_array().max() == 0.25
    del study.uns["spatial"]["second"]
    with pytest.raises(ValueError, match="nothing says which belongs to 'a'"):
        tvi.pl.domains(study, "domain", sample_key="slide", image_key=True)


def test_many_spots_are_drawn_as_pixels_in_the_right_places():
    adata = tvi.datasets.synthetic_tissue(22_500, 5, layout="square")
    adata.obs["domain_confidence"] = adata.obsm["spatial"] @ [1e-5, 4e-5]
    labels, sure = (
        tvi.pl.domains(adata, "domain").images[0],
        tvi.pl.confidence(adata, "domain").images[0],
    )
    assert labels.get_extent() == [0, 14_900, 14_900, 0]
    columns, rows = (
        np.rint(adata.obsm["spatial"] / 14_900 * (len(sure.get_array()) - 1)).astype(int).T
    )
    np.testing.assert_allclose(
        sure.get_array()[rows, columns], adata.obs["domain_confidence"], 1e-5
    )
    colors = to_rgba_array(adata.uns["domain_colors"])[adata.obs["domain"].cat.codes]
    np.testing.assert_allclose(labels.get_array()[rows, columns], colors, 1e-5)


def test_training_and_attention_plots_show_the_models_values(tissue, train_gaaest, train_vae):
    model = train_gaaest(tissue, 10)
    for ax in tvi.pl.training(model):
        np.testing.assert_array_equal(
            ax.lines[0].get_ydata(), model.history[ax.get_title()].iloc[:, 0]
        )
    assert {ax.get_title(): len(ax.lines) for ax in tvi.pl.training(train_vae(tissue, 2))}[
        "elbo"
    ] == 2

    lines = tvi.pl.attention(model, spot=210, n_spots=7).collections[0]
    shares = np.delete(model.get_attention()[210].toarray()[0], 210)
    from_centre = [(line[0] == tissue.obsm["spatial"][210]).all() for line in lines.get_segments()]
    np.testing.assert_allclose(
        2 ** lines.get_array()[from_centre], 6 * shares[shares > 0] / shares.sum(), 1e-5
    )


def test_a_study_set_up_through_the_class_is_drawn_by_section(train_gaaest):
    study = tvi.datasets.synthetic_study(3, 225, 40, 3)
    study.obs["spatial_domain"] = train_gaaest(study, 2, {"batch_key": "section"}).find_domains(3)
    assert len(tvi.pl.domains(study)) == len(tvi.tl.domain_composition(study)) == 3


def test_measurements_get_a_colour_bar_and_whole_numbers_stay_labels(tissue):
    tissue.obs["depth"], tissue.obs["cluster"] = np.linspace(0, 1, 400), [0, 1, 2, np.nan] * 100
    ax = tvi.pl.domains(tissue, "depth")
    np.testing.assert_allclose(ax.collections[0].get_array(), tissue.obs["depth"])
    assert ax.get_legend() is None
    assert len(tvi.pl.domains(tissue, "cluster").get_legend().get_texts()) == 3


def test_a_domain_keeps_its_colour_and_shares_it_with_its_reference_label(tissue):
    tissue.obs["found"] = (2 - tissue.obs["domain"].cat.codes).astype("category")
    alone = tvi.pl.domains(tissue, "found", palette={"1": "black"}).collections[0].get_facecolors()
    assert (alone[tissue.obs["found"] == 1] == [0, 0, 0, 1]).all()
    for ax in tvi.pl.domains(tissue, "found", reference_key="domain"):
        np.testing.assert_array_equal(ax.collections[0].get_facecolors(), alone)


def test_thirty_domains_and_unlabelled_spots_have_distinct_colours(tissue):
    tissue.obs["many"] = np.arange(400) % 30
    tvi.pl.domains(tissue, "many")
    lab = rgb2lab(to_rgba_array([*tissue.uns["many_colors"], "lightgray"])[:, :3])
    assert pdist(lab).min() > 15


def test_a_figure_for_a_paper(tissue, tmp_path):
    options = {"crop": (200, 1500, 100, 1400), "scale_bar": 0.5, "title": "Nucleus"}
    ax = tvi.pl.domains(tissue, "domain", highlight="nucleus", outlines=True, **options)
    assert (ax.get_xlim(), ax.get_ylim(), ax.get_title()) == ((200, 1500), (1400, 100), "Nucleus")
    discs, lines = ax.collections
    is_grey = (discs.get_facecolors() == to_rgba_array("lightgray")).all(axis=1)
    (outline,) = lines.get_paths()
    np.testing.assert_array_equal(outline.contains_points(discs.get_offsets()), ~is_grey)
    (bar,) = ax.artists
    assert bar.txt_label.get_text() == "100 µm"
    assert bar.size_bar.get_children()[0].get_width() == 200
    ax.figure.savefig(tmp_path / "map.pdf")
    content = (tmp_path / "map.pdf").read_bytes()
    assert b"/CIDFontType2" in content
    assert b"/Type3" not in content
    assert b"/Subtype /Image" in content


def test_modules_are_drawn_under_their_domains(planted):
    tvi.tl.gene_patterns(planted)
    planted.obs["spatial_domain"] = (planted.obsm["spatial"][:, 0] // 500).astype(int)
    drawn, table = (
        tvi.pl.module_domains(planted).images[0].get_array(),
        tvi.tl.module_domains(planted),
    )
    assert (np.diff(drawn.argmax(axis=1)) >= 0).all()
    np.testing.assert_allclose(np.sort(drawn, axis=0), np.sort(table, axis=0))
