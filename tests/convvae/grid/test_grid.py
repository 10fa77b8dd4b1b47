import anndata as ad
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import tissuevi as tvi
from tissuevi.base._manager import TissueFields
from tissuevi.convvae._layers import Convolution, TransposedConvolution
from tissuevi.convvae.grid._grid import make_grid
from tissuevi.convvae.grid._lattice import Lattice


def grid_of(adata, grid="auto", bin_size=None, sample_key=None):
    setup = {"layer": None, "spatial_key": "spatial", "sample_key": sample_key}
    tissue = TissueFields.of(setup, adata, is_transfer=False).read(adata)
    return make_grid(tissue, grid, bin_size), tissue


def touching(grid):
    return grid.lattice.adjacency()[grid.pixel_of_spot][:, grid.pixel_of_spot].toarray() > 0


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    layout=st.sampled_from(["hex", "square"]),
    unit=st.floats(1e-3, 1e3),
    angle=st.floats(0, 6.3),
    seed=st.integers(0, 100),
)
def test_arrays_are_recognised_from_coordinates_alone(layout, unit, angle, seed):
    rng = np.random.default_rng(seed)
    adata = tvi.datasets.synthetic_tissue(900, 5, layout=layout)[rng.permutation(900)[:750]].copy()
    points = adata.obsm["spatial"]
    expected = np.abs(cdist(points, points) - 120) < 30
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    adata.obsm["spatial"] = unit * (points * [1, 1.01] + rng.normal(0, 2, points.shape)) @ rotation
    grid, _ = grid_of(adata)
    assert grid.lattice.kind == layout
    np.testing.assert_array_equal(touching(grid), expected)


def test_visium_indices_give_six_neighbours_in_odd_and_even_rows():
    adata = tvi.datasets.synthetic_tissue(100, 5)
    points = adata.obsm["spatial"].copy()
    adata.obs["array_col"], adata.obs["array_row"] = np.rint(points / [50, 86.6]).T
    adata.obsm["spatial"] = np.random.default_rng(0).uniform(size=(100, 2))
    expected = np.isclose(cdist(points, points), 100)
    np.testing.assert_array_equal(touching(grid_of(adata)[0]), expected)


@pytest.mark.parametrize("bin_size", [None, 330])
def test_bins_keep_every_count(bin_size):
    adata = tvi.datasets.synthetic_tissue(1000, 7, layout="cells")
    grid, tissue = grid_of(adata, bin_size=bin_size)
    expected = adata.to_df().groupby(grid.pixel_of_spot).sum()
    np.testing.assert_array_equal(grid.pool(tissue.modalities[0]).toarray().T, expected)
    same_bin = grid.pixel_of_spot[:, None] == grid.pixel_of_spot
    widest = cdist(*[tissue.coordinates] * 2, "chebyshev")[same_bin].max()
    assert widest == pytest.approx(bin_size or 200, rel=0.1)


def test_no_kernel_crosses_sections(tissue):
    study = ad.concat({"a": tissue, "b": tissue}, label="slide", index_unique="-")
    grid, _ = grid_of(study, sample_key="slide")
    coarse, windows = grid.lattice.strided_windows()
    rows, pixels = windows.nonzero()
    sections = coarse.positions[rows % len(coarse), 0], grid.lattice.positions[pixels, 0]
    np.testing.assert_array_equal(*sections)
    assert set(pixels) == set(range(800))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"bin_size": 0.01}, "too few of them touch"), ({"grid": "hex"}, "do not lie on a hex grid")],
)
def test_impossible_grids_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        grid_of(tvi.datasets.synthetic_tissue(400, 5, layout="cells"), **options)


def test_convolutions_equal_torch_on_a_full_rectangle():
    torch.manual_seed(0)
    lattice = Lattice("square", np.indices((1, 8, 12)).reshape(3, -1).T)
    _, windows = lattice.strided_windows()

    def as_images(values, height):
        return values.permute(2, 0, 1).unflatten(2, (height, -1))

    down, images = Convolution(windows, 9, 2, 3), torch.randn(2, 96, 5)
    kernel = down.mix.weight.view(3, 2, 3, 3)
    expected = F.conv2d(as_images(images, 8), kernel, down.mix.bias, stride=2, padding=1)
    torch.testing.assert_close(as_images(down(images), 4), expected)

    up, images = TransposedConvolution(windows, 9, 3, 2), torch.randn(3, 24, 5)
    kernel = up.mix.weight.T.reshape(3, 2, 3, 3)
    expected = F.conv_transpose2d(as_images(images, 4), kernel, None, 2, 1, output_padding=1)
    torch.testing.assert_close(as_images(up(images), 8), expected)


@pytest.mark.parametrize(("side", "n_inputs"), [(64, 32 * 16 * 16), (300, 32 * 19 * 19)])
def test_paper_network_is_the_notebooks_until_the_grid_is_large(side, n_inputs):
    adata = tvi.datasets.synthetic_tissue(side**2, 4, layout="square")
    tvi.SpatialConvVAE.setup_anndata(adata)
    encoder = tvi.SpatialConvVAE(adata, "paper").module.network.encoder
    shapes = [tuple(p.shape) for name, p in encoder.named_parameters() if "weight" in name]
    assert shapes == [(16, 9), (32, 16 * 9), (1024, n_inputs), (512, 1024)]
