import numpy as np
import squidpy as sq
from anndata import AnnData
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import tissuevi as tvi
from tissuevi.spatial import morans_i
from tissuevi.spatial._autocorrelation import MAX_SMOOTHING, correlogram, measure_smoothing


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
