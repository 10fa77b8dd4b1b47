"""Data that is valid but awkward works; data that is silently wrong is caught."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.stats import qmc
from sklearn.metrics import adjusted_rand_score as ari

import tissuevi as tvi
from tissuevi.data import read_expression

QUIET = {"train_kwargs": {"enable_progress_bar": False}}
SHORT = {"train_kwargs": {"enable_progress_bar": False, "max_epochs": 3}}


def assert_finite_results(adata, presets=("default",), **setup):
    for preset in presets:
        model = tvi.tl.spatial_domains(adata, 2, preset=preset, **setup, **SHORT)
        assert np.isfinite(model.get_reconstructed_expression()).all(axis=None)
        assert np.isfinite(adata.obs["spatial_domain_confidence"]).all()
    setup.pop("connectivity_key", None)
    vae = tvi.tl.gene_patterns(adata, **setup, **SHORT)
    tables = (
        vae.get_normalized_expression(),
        adata.var.filter(regex="score|val"),
        adata.varm["X_convvae"],
        adata.obsm["spatial_module_scores"],
    )
    assert all(np.isfinite(table).all(axis=None) for table in tables)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    kind=st.sampled_from(["csr", "csc", "dense", "split"]),
    dtype=st.sampled_from([np.uint8, np.int16, np.int64, np.uint64, np.float32, np.float64]),
    seed=st.integers(0, 1000),
)
def test_any_storage_of_the_counts_reads_the_same(kind, dtype, seed):
    rng = np.random.default_rng(seed)
    counts = (rng.poisson(0.7, (9, 6)) * 25).astype(dtype)
    if kind == "split":  # Every entry twice, backwards, with zeros stored.
        halves = np.hstack([counts // 2, counts - counts // 2])[:, ::-1]
        columns, pointers = np.tile(np.arange(6)[::-1], 18), np.arange(10) * 12
        stored = sparse.csr_matrix((halves.ravel(), columns, pointers), counts.shape)
    else:
        stored = counts if kind == "dense" else sparse.coo_array(counts).asformat(kind)
    adata = ad.AnnData(layers={"counts": stored}, shape=counts.shape)
    expression, groups = read_expression(adata, "counts"), np.arange(9) % 3
    np.testing.assert_array_equal(expression.rows(np.array([1, 4])).toarray(), counts[[1, 4]])
    expected = pd.DataFrame(counts.astype(float)).groupby(groups).sum()
    np.testing.assert_array_equal(expression.summed(groups).toarray(), expected)
    assert kind != "split" or stored.nnz == 108


@pytest.fixture(scope="module")
def fitted():
    study = tvi.datasets.synthetic_study(2, 225, 60, 3)
    return tvi.tl.spatial_domains(study, 3, batch_key="section", **SHORT)


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(unit=st.floats(1e-3, 1e3), seed=st.integers(0, 1000), is_new=st.booleans())
def test_the_embedding_ignores_units_and_the_order_of_spots_and_genes(fitted, unit, seed, is_new):
    rng, study = np.random.default_rng(seed), fitted.adata.copy()
    if is_new:
        study.obs["section"] = study.obs["section"].cat.rename_categories(["x", "y"])
    order = rng.permutation(study.n_obs)
    moved = study[order, rng.permutation(study.n_vars)].copy()
    moved.obsm["spatial"] = unit * (moved.obsm["spatial"] + 500)
    expected = fitted.get_latent_representation(study)[order]
    np.testing.assert_allclose(fitted.get_latent_representation(moved), expected, atol=1e-3)


def test_reordered_spots_agree_as_well_as_seeds_do(train_gaaest):
    adata, rng = tvi.datasets.synthetic_tissue(900, 150, 4), np.random.default_rng(0)
    first, *seeds = (train_gaaest(adata, seed=seed).find_domains(4) for seed in range(4))
    orders = [train_gaaest(adata[rng.permutation(900)].copy()).find_domains(4) for _ in seeds]
    by_seed, by_order = (
        np.median([ari(first, each[first.index]) for each in runs]) for runs in (seeds, orders)
    )
    assert by_order > by_seed - 0.03


@pytest.mark.parametrize(
    "label",
    [
        lambda x: x.astype(str),
        lambda x: 7 - x.cat.codes,
        lambda x: x.cat.set_categories(["z", "s2", "s1"]),
    ],
)
def test_any_kind_of_section_label_and_leftovers_of_other_analyses(fitted, label):
    study = fitted.adata.copy()
    study.obs["section"] = label(study.obs["section"])
    study.var["highly_variable"], study.uns["log1p"] = np.arange(60) < 5, {"base": None}
    study.obsm["X_pca"], study.raw = np.ones((450, 3)), study[:, :9].copy()
    study.obsp["spatial_connectivities"] = sparse.eye(450, format="csr")
    tvi.tl.spatial_domains(study, 3, batch_key="section", **SHORT)
    np.testing.assert_allclose(study.obsm["X_gaaest"], fitted.adata.obsm["X_gaaest"], atol=1e-5)


def test_empty_cells_are_less_certain(tissue):
    counts = tissue.X.toarray()
    counts[::20], counts[20::40, 3] = 0, 1
    tissue.X = counts
    tvi.tl.spatial_domains(tissue, 3, **QUIET)
    by_total = tissue.obs["spatial_domain_confidence"].groupby(counts.sum(axis=1).clip(max=2))
    empty, single, rest = by_total.median()
    assert empty < single < rest - 0.1


@pytest.mark.parametrize("n_genes", [3, 28])
def test_small_panels_with_a_constant_gene(tissue, n_genes):
    panel = tissue[:, :n_genes].copy()
    panel.X = np.column_stack([panel.X.toarray()[:, 1:], np.full(400, 5)])
    assert_finite_results(panel, ["default", "paper"])


def test_counts_on_which_loess_fails():
    rng = np.random.default_rng(0)
    rates = np.where(np.arange(30_000) < 4000, rng.lognormal(-4, 1, 30_000), 1e-3)
    adata = tvi.datasets.synthetic_tissue(600, 30_000, 2, layout="cells", depth=1)
    adata.X = sparse.csr_matrix(rng.poisson(rates, adata.shape))
    adata.obs["sample"] = pd.Categorical(np.arange(600) // 200)
    with pytest.raises(ValueError, match=r"singular|reciprocal|Extrapolation"):
        sc.pp.highly_variable_genes(adata, flavor="seurat_v3", batch=ad.acc.A.obs["sample"])
    assert_finite_results(adata, ["default", "paper"], sample_key="sample")


def test_a_tiny_core_a_single_cell_and_cells_without_neighbours(tissue):
    core = tissue[[row * 20 + column for row in range(4) for column in range(4)]]
    study = ad.concat(
        {"big": tissue, "core": core, "one": tissue[:1]}, label="slide", index_unique="-"
    )
    assert_finite_results(study, sample_key="slide")
    tvi.pp.spatial_graph(study, sample_key="slide")
    study.obsp["cut"] = (
        sparse.diags(1.0 * (np.arange(417) > 30)) @ study.obsp["spatial_connectivities"]
    )
    tvi.tl.spatial_domains(study, 3, batch_key="slide", connectivity_key="cut", **QUIET)
    assert ari(study.obs["domain"], study.obs["spatial_domain"]) > 0.6


def test_two_models_on_one_anndata_keep_their_own_setup(tissue):
    tissue.layers["half"] = tissue.X.multiply(np.arange(80) % 2).tocsr()
    first = tvi.tl.spatial_domains(tissue, 3, **SHORT)
    expected = first.get_latent_representation()
    tvi.tl.spatial_domains(tissue, 3, layer="half", **SHORT)
    tvi.tl.gene_patterns(tissue, **SHORT)
    np.testing.assert_array_equal(first.get_latent_representation(), expected)


def imaged(seed):
    """Cells that keep a distance from each other, as real ones do."""
    points = qmc.PoissonDisk(2, radius=0.03, seed=seed).fill_space()
    adata = tvi.datasets.synthetic_tissue(len(points), 20, seed=seed)
    adata.obsm["spatial"] = points
    return adata


@pytest.mark.parametrize("setup", [tvi.GAAEST.setup_anndata, tvi.SpatialConvVAE.setup_anndata])
def test_stacked_imaging_sections_are_caught_but_sorted_cells_are_not(setup):
    mice = ad.concat({"a": imaged(0), "b": imaged(1)}, label="mouse", index_unique="-")
    with pytest.raises(ValueError, match=r"cover the same area.*sample_key='mouse'"):
        setup(mice)
    with pytest.raises(ValueError, match=r"cover the same area.*sample_key=\."):
        setup(ad.AnnData(mice.X, obsm=dict(mice.obsm)))
    mice.obsm["spatial"][mice.obs["mouse"] == "b"] += 1
    setup(mice)

    arrays = tvi.datasets.synthetic_study(2, 400, 20)
    del arrays.obs["condition"]
    arrays.obsm["spatial"][400:] += [50, 29]
    with pytest.raises(ValueError, match="sample_key='section'"):
        setup(arrays)

    one = imaged(0)
    one = one[np.random.default_rng(0).permutation(one.n_obs)].copy()
    one.obs["cell_type"] = np.arange(one.n_obs) * 3 // one.n_obs
    setup(one)


def joined(first_genes, second_genes):
    study = tvi.datasets.synthetic_study(2, 400, 120, 3, batch_effect=0, depth=400)
    return [
        ad.concat([study[:400, first_genes], study[400:, second_genes]], join=join)
        for join in ("outer", "inner")
    ]


def test_sections_joined_on_the_union_of_their_genes_use_the_shared_ones():
    union, shared = joined(slice(100), slice(15, None))
    with pytest.warns(UserWarning, match="35 genes.* union .*Using the 85 that all have"):
        tvi.tl.spatial_domains(union, 3, sample_key="section", **SHORT)
    tvi.tl.spatial_domains(shared, 3, sample_key="section", **SHORT)
    np.testing.assert_allclose(union.obsm["X_gaaest"], shared.obsm["X_gaaest"], atol=1e-3)
    with pytest.warns(UserWarning, match="Using the 85"):
        tvi.tl.gene_patterns(union, sample_key="section", **SHORT)
    assert np.isfinite(union.obsm["spatial_module_scores"]).all(axis=None)
    for call in (tvi.tl.spatial_domains, tvi.tl.gene_patterns):
        with pytest.raises(ValueError, match="Only 5 genes are in all sections"):
            call(joined(slice(60), slice(55, None))[0], sample_key="section")


@pytest.mark.filterwarnings("error")
def test_markers_that_only_a_tumour_has_are_kept():
    study = tvi.datasets.synthetic_study(2, 400, 80, 3, batch_effect=0)
    counts = study.X.toarray()
    counts[:, :15] = np.random.default_rng(0).poisson(3, (800, 15))
    counts[study.obs["domain"] != "nucleus", :15] = 0
    study.X = counts
    model = tvi.tl.spatial_domains(study, 3, batch_key="section", **SHORT)
    assert set(study.var_names[:15]) <= set(model.get_reconstructed_expression())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("n_cells", "background"), [(16, 0), (400, 0.01)])
def test_a_section_of_another_tissue_is_not_taken_for_a_union(n_cells, background):
    study = tvi.datasets.synthetic_study(2, 400, 80, 3, batch_effect=0, depth=600)[
        : 400 + n_cells
    ].copy()
    counts = study.X.toarray()
    counts[400:, :30] = np.random.default_rng(0).poisson(background, (n_cells, 30))
    counts[400:, :4] = 0
    study.X = counts
    tvi.GAAEST.setup_anndata(study, sample_key="section")
    assert len(tvi.GAAEST(study).preprocessor_.modalities[0].scaler.selected) == 80


def test_the_column_that_is_suggested_separates_all_sections():
    study = tvi.datasets.synthetic_study(4, 400, 20, layout="cells")
    study = study[study.obs.sort_values(["condition", "section"]).index].copy()
    with pytest.raises(ValueError, match="sample_key='section'"):
        tvi.GAAEST.setup_anndata(study)
    study.obs["array_row"], study.obs["array_col"] = np.arange(1600) % 400, 0
    with pytest.raises(ValueError, match=r"array positions repeat.*sample_key='section'"):
        tvi.GAAEST.setup_anndata(study, sample_key="condition")


def test_a_section_without_any_counts():
    study = tvi.datasets.synthetic_study(2, 225, 40, 3)
    study.X = study.X.toarray() * (np.arange(450) < 225)[:, None]
    assert_finite_results(study, sample_key="section")
