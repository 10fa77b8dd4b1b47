import numpy as np
import scanpy as sc
import squidpy as sq
import torch
from anndata import AnnData
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.decomposition import PCA

import tissuevi as tvi
from tissuevi._sparse import SparseMatrix
from tissuevi.pp._autocorrelation import MAX_SMOOTHING, correlogram, measure_smoothing, morans_i


def graph_of(coordinates, *args, samples=None):
    adata = AnnData(shape=(len(coordinates), 0), obsm={"spatial": coordinates})
    adata.obs["section"] = 0 if samples is None else samples
    tvi.pp.spatial_graph(adata, *args, sample_key="section")
    return adata.obsp["spatial_connectivities"].toarray()


def test_graph_equals_squidpy_where_nothing_ties():
    adata = tvi.datasets.synthetic_tissue(200, 10, layout="cells")
    tvi.pp.spatial_graph(adata, 5, key_added="ours")
    sq.gr.spatial_neighbors_knn(adata, n_neighs=5)
    ours, theirs = (adata.obsp[f"{key}_distances"].toarray() for key in ("ours", "spatial"))
    np.testing.assert_allclose(ours[theirs > 0], theirs[theirs > 0], rtol=1e-5)
    assert np.count_nonzero(ours) <= np.count_nonzero(theirs) + 5


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    layout=st.sampled_from(["hex", "square", "cells"]),
    n_neighbors=st.integers(1, 12),
    unit=st.floats(1e-4, 1e4),
    angle=st.floats(0, 6.3),
)
def test_graph_ignores_units_rotation_and_order(layout, n_neighbors, unit, angle):
    points = tvi.datasets.synthetic_tissue(64, 5, layout=layout).obsm["spatial"]
    order = np.random.default_rng(0).permutation(64)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    moved = graph_of((unit * points @ rotation)[order], n_neighbors)
    np.testing.assert_array_equal(moved, graph_of(points, n_neighbors)[order][:, order])
    assert not moved.diagonal().any()


def test_graph_crosses_neither_sections_nor_gaps():
    points = np.random.default_rng(0).uniform(size=(60, 2))
    samples = np.arange(60) % 2
    assert not graph_of(points, samples=samples)[samples == 0][:, samples == 1].any()
    points[:2] = [[50, 50], [50, 50]]
    np.testing.assert_array_equal(graph_of(points)[:2], np.eye(60)[[1, 0]])


def test_sparse_product_and_its_gradients():
    matrix = SparseMatrix.from_scipy(sparse.random_array((7, 5), density=0.4, rng=0))
    values = matrix.values.clone().requires_grad_()
    dense = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    expected = matrix.to_scipy(matrix.values) @ dense.detach().numpy()
    np.testing.assert_allclose((matrix @ dense).detach(), expected)
    assert torch.autograd.gradcheck(matrix.times, (dense, values))
    assert torch.autograd.gradcheck(matrix.__matmul__, (dense,))


def scaled_genes(model):
    features, (expression,) = model.modalities_[0].features, model._tissue().modalities
    values = expression.rows(np.arange(expression.shape[0]))
    genes = features.standardize(features.logged(values, features.locate(expression.var)))
    return (genes @ torch.eye(genes.shape[1])).numpy()


def test_paper_preprocessing_equals_scanpy():
    adata = tvi.datasets.synthetic_tissue(900, 400, depth=60)
    tvi.GAAEST.setup_anndata(adata)
    model = tvi.GAAEST(adata, "paper", n_top_genes=300)
    expected = adata.copy()
    sc.pp.highly_variable_genes(expected, flavor="seurat_v3", n_top_genes=300)
    sc.pp.normalize_total(expected, target_sum=1e4)
    sc.pp.log1p(expected)
    genes = model.modalities_[0].features.model_genes
    # Compared by merit, since genes tie for the last place.
    merit = expected.var["variances_norm"]
    np.testing.assert_allclose(merit[genes].sort_values(), merit.nlargest(300)[::-1])
    scaled = sc.pp.scale(expected[:, genes].X.toarray(), max_value=10)
    assert scaled.max() == 10
    np.testing.assert_allclose(scaled_genes(model), scaled, rtol=1e-3, atol=1e-4)


def test_components_equal_scikit_learn():
    adata = tvi.datasets.synthetic_tissue(900, 200, depth=1000)
    tvi.GAAEST.setup_anndata(adata)
    model = tvi.GAAEST(adata)
    expected = PCA(4, svd_solver="full").fit(scaled_genes(model)).components_
    overlap = np.abs(expected @ model.modalities_[0].components.loadings[:, :4])
    np.testing.assert_allclose(overlap, np.eye(4), atol=0.01)


def test_morans_i_equals_squidpy():
    adata = tvi.datasets.synthetic_tissue(1100, 30, layout="cells")
    adata.X = adata.X.astype(np.float32)
    tvi.pp.spatial_graph(adata)
    found = morans_i(*map(sparse.csr_array, (adata.X, adata.obsp["spatial_connectivities"])))
    expected = sq.gr.spatial_autocorr(adata, copy=True).loc[adata.var_names, "I"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_measured_smoothing_follows_scale_and_noise_but_not_the_sections():
    points = tvi.datasets.synthetic_tissue(1600, 5).obsm["spatial"]
    sections = np.arange(1600) // 800
    graph = sparse.csr_array(graph_of(points, samples=sections))

    def measured(period, noise, offset=0):
        waves = np.sin(2 * np.pi * np.tile(points, 5) / period) + offset * sections[:, None]
        noisy = waves + np.random.default_rng(0).normal(0, noise, waves.shape)
        return measure_smoothing([noisy], graph, sections)

    assert measured(600, 0.05) == measured(600, 0.05, offset=5) == 0
    assert 0 < measured(1500, 0.05) < measured(1500, 1) < measured(6000, 1) <= MAX_SMOOTHING
    assert measured(6000, 3) > 0.8 * MAX_SMOOTHING


def test_correlogram_equals_the_mean_products_by_path_length():
    rng = np.random.default_rng(0)
    graph, values = graph_of(rng.uniform(size=(150, 2))), rng.normal(size=(150, 3))
    graph = sparse.csr_array(np.maximum(graph, graph.T))
    lengths, products = sparse.csgraph.shortest_path(graph, unweighted=True), values @ values.T
    squares = np.broadcast_to(products.diagonal()[:, None], products.shape)
    expected = [products[lengths == n].sum() / squares[lengths == n].sum() for n in (1, 2, 3)]
    np.testing.assert_allclose(correlogram(values, graph, 3), expected, atol=1e-6)
