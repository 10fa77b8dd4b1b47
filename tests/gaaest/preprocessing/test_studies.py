"""Several sections, new sections, and the way from labels to biology."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse, stats
from sklearn.metrics import adjusted_rand_score as ari

import tissuevi as tvi

QUIET = {"train_kwargs": {"enable_progress_bar": False}}
BY_BATCH = {"batch_key": "section"}


def part(study, *names):
    return study[study.obs["section"].isin(names)].copy()


@pytest.fixture(scope="module")
def study():
    return tvi.datasets.synthetic_study(5, 625, 150, 4, depth=400)


@pytest.fixture(scope="module")
def model(study):
    return tvi.tl.spatial_domains(part(study, "s1", "s2", "s4"), 4, **BY_BATCH, **QUIET)


def test_joint_domains_survive_batch_effects_and_keep_what_one_section_has(model):
    obs = model.adata.obs
    assert ari(obs["domain"], obs["spatial_domain"]) > 0.85
    nucleus = obs["spatial_domain"][obs["domain"] == "nucleus"].mode()[0]
    found = obs["spatial_domain"] == nucleus
    assert found[obs["domain"] == "nucleus"].mean() > 0.85
    assert found[obs["condition"] == "control"].mean() < 0.005


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_small_structure_gets_a_domain_before_a_band_along_a_border_does(seed):
    study = part(
        tvi.datasets.synthetic_study(5, 625, 150, 4, depth=400, seed=seed), "s1", "s2", "s4"
    )
    tvi.tl.spatial_domains(study, 4, **BY_BATCH, **QUIET)
    is_nucleus, labels = study.obs["domain"] == "nucleus", study.obs["spatial_domain"]
    assert is_nucleus[labels == labels[is_nucleus].mode()[0]].mean() > 0.6


def test_a_domain_that_fills_most_of_its_section_is_not_matched_to_healthy_tissue():
    study = tvi.datasets.synthetic_study(2, 1600, 150, 4, depth=400, seed=2)
    distance = np.linalg.norm(study.obsm["spatial"] - [2765, 1690], axis=1)
    biopsy = study[(study.obs["section"] == "s2") | (distance < 800)].copy()
    assert (part(biopsy, "s1").obs["domain"] == "nucleus").mean() > 0.55
    tvi.tl.spatial_domains(biopsy, 4, **BY_BATCH, **QUIET)
    case = part(biopsy, "s1").obs
    assert ari(biopsy.obs["domain"], biopsy.obs["spatial_domain"]) > 0.85
    nucleus = case["spatial_domain"][case["domain"] == "nucleus"].mode()[0]
    assert (part(biopsy, "s2").obs["spatial_domain"] == nucleus).mean() < 0.005


def test_without_batch_key_nothing_is_removed_and_the_user_is_warned(study):
    pair = part(study, "s1", "s2")
    with pytest.warns(UserWarning, match="follow the sections.*batch_key"):
        tvi.tl.spatial_domains(pair, 4, sample_key="section", **QUIET)
    assert ari(pair.obs["domain"], pair.obs["spatial_domain"]) < 0.6


@pytest.mark.filterwarnings("error")
def test_no_warning_where_sections_share_their_domains():
    study = tvi.datasets.synthetic_study(2, 400, 80, 3, batch_effect=0)
    tvi.tl.spatial_domains(study, 3, sample_key="section", **QUIET)
    assert ari(study.obs["domain"], study.obs["spatial_domain"]) > 0.7


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_sections_may_differ_in_units_or_be_tiny(study, preset):
    mixed = ad.concat([part(study, "s1", "s2"), part(study, "s3")[[0, 1, 2, 3, 25, 26, 27, 28]]])
    mixed.obsm["spatial"][625:1250] /= 1000
    mixed.obs["section"] = mixed.obs["section"].str[1].astype(int)
    options = {"train_kwargs": {"max_epochs": 60, "enable_progress_bar": False}}
    tvi.tl.spatial_domains(mixed, 4, preset=preset, **BY_BATCH, **options)
    assert ari(mixed.obs["domain"], mixed.obs["spatial_domain"]) > 0.7
    assert np.isfinite(mixed.obsm["X_gaaest"]).all()


def test_new_sections_get_the_same_domains_whatever_comes_with_them(model, study, tmp_path):
    model.save(tmp_path)
    loaded, unseen = tvi.GAAEST.load(tmp_path), part(study, "s3")
    everything = loaded.predict(study)
    assert ari(study.obs["domain"], everything) > 0.85
    pd.testing.assert_series_equal(everything[model.adata.obs_names], model.predict())

    nameless = ad.concat([unseen[:, ::-1], ad.AnnData(unseen.X[:, :7], unseen.obs)], axis=1)
    nameless.obsm["spatial"] = unseen.obsm["spatial"]
    together = loaded.get_latent_representation(study)[study.obs["section"] == "s3"]
    np.testing.assert_allclose(loaded.get_latent_representation(nameless), together, atol=1e-3)
    attached = tvi.GAAEST.load(tmp_path, nameless)
    assert attached.predict().tolist() == everything[unseen.obs_names].tolist()
    assert attached.predict(study).tolist() == everything.tolist()


def test_a_known_batch_keeps_its_stored_effect(model, study):
    corner = part(study, "s2")[:150]
    whole = model.get_latent_representation(part(study, "s2"))
    np.testing.assert_allclose(model.get_latent_representation(corner)[:75], whole[:75], atol=1e-4)


def test_the_reconstruction_is_free_of_the_batch_effect(model, study):
    logged = part(study, "s2", "s3")
    found = model.get_reconstructed_expression(logged)
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)

    def gap(table):
        in_layer = table[logged.obs["domain"] == "layer 1"]
        return in_layer.groupby(logged.obs["section"], observed=True).mean().diff().iloc[1].std()

    assert gap(found) < 0.1 * gap(logged.to_df())


def test_sections_of_one_batch_need_their_own_key(study):
    with pytest.raises(ValueError, match=r"on top of each other.*sample_key='section'"):
        tvi.GAAEST.setup_anndata(study.copy(), batch_key="condition")


def test_three_coordinate_columns_give_domains_that_only_depth_separates(tissue):
    depth = tissue.obs["domain"].cat.codes.to_numpy()
    points = np.random.default_rng(0).uniform(size=(400, 3))
    tissue.obsm["spatial"] = points + np.outer(depth, [0, 0, 1])
    model = tvi.tl.spatial_domains(tissue, 3, **QUIET)
    rows, columns = model.get_attention().nonzero()
    assert np.mean(depth[rows] == depth[columns]) > 0.85
    assert ari(depth, tissue.obs["spatial_domain"]) > 0.8


def test_markers_by_a_named_method_are_those_of_scanpy_on_logged_counts(tissue):
    tissue.layers["counts"], tissue.X = tissue.X, None
    tvi.tl.spatial_domains(tissue, 3, layer="counts", **QUIET)
    markers = tvi.tl.domain_markers(tissue, method="t-test")
    markers = markers.query("group == '1'").set_index("names")
    counts, inside = tissue.layers["counts"].toarray(), tissue.obs["spatial_domain"] == "1"
    totals = counts.sum(axis=1, keepdims=True)
    logged = np.log1p(counts / totals * np.median(totals))
    expected = stats.ttest_ind(logged[inside], logged[~inside], equal_var=False).statistic
    np.testing.assert_allclose(markers["scores"][tissue.var_names], expected, atol=1e-3)
    assert 0.7 < markers["logfoldchanges"].iloc[0] < 2
    assert tissue.X is None


def test_composition_follows_renaming(model):
    adata = model.adata.copy()
    adata.obs["spatial_domain"] = adata.obs["spatial_domain"].cat.add_categories("unused")
    expected = pd.crosstab(adata.obs["section"], adata.obs["spatial_domain"])
    counts = tvi.tl.domain_composition(adata, normalize=False)
    np.testing.assert_array_equal(counts, np.column_stack([expected, [0, 0, 0]]))
    shares = tvi.tl.domain_composition(adata, sample_key="condition")
    assert set(shares.index) == {"case", "control"}
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    widths = [bar.get_width() for bar in tvi.pl.composition(adata).patches]
    np.testing.assert_allclose(widths, counts.T.to_numpy().ravel() / 625)


@pytest.fixture
def two_planted():
    one = tvi.datasets.planted_patterns(400, 160, abundance=(1, 5), effect=(0.4, 0.6))
    rng, other = np.random.default_rng(0), one.copy()
    other.X = sparse.csr_matrix(rng.binomial(one.X.toarray(), rng.uniform(0.1, 1, 160)))
    one.X = one.X - other.X
    return ad.concat({"a": one, "b": other}, label="section", index_unique="-", merge="same")


def test_genes_get_one_latent_from_all_sections_and_a_level_in_each(two_planted):
    vae = tvi.tl.gene_patterns(two_planted, sample_key="section", **QUIET)
    var = two_planted.var
    assert two_planted.varm["X_convvae"].shape == (160, 20)
    is_flat = var["pattern"].isna()
    assert (var["spatial_qval"][~is_flat] < 0.05).mean() > 0.9
    assert var["spatial_score"][is_flat].max() < var["spatial_score"][~is_flat].median()
    expected = vae.get_normalized_expression(library_size="observed")
    by_section = (
        table.groupby(two_planted.obs["section"], observed=True).sum()
        for table in (expected, two_planted.to_df())
    )
    np.testing.assert_allclose(*by_section, rtol=1e-3, atol=0.01)
    adjacency = vae.spots_.grid.lattice.adjacency()
    assert adjacency[:400, 400:].nnz == 0 < adjacency[400:, 400:].nnz


def test_a_difference_between_sections_is_no_spatial_pattern(train_vae):
    study = tvi.datasets.synthetic_study(3, 400, 400, batch_effect=1, depth=600)
    order = np.concatenate([np.random.default_rng(0).permutation(400) + 400 * n for n in range(3)])
    study.obsm["spatial"] = study.obsm["spatial"][order]
    genes = train_vae(study, 1, setup={"sample_key": "section"}).get_spatial_genes()
    assert 0.01 < (genes["pval"] < 0.05).mean() < 0.08
