from importlib.util import find_spec

import matplotlib.pyplot as plt
import pytest

import tissuevi as tvi

plt.switch_backend("agg")


def pytest_runtest_setup(item):
    if item.get_closest_marker("r"):
        if find_spec("rpy2") is None:
            pytest.skip("needs the r extra")
        if not pytest.importorskip("rpy2.robjects.packages").isinstalled("mclust"):
            pytest.skip("needs R's mclust")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def train_gaaest():
    def train(adata, max_epochs=None, setup=None, **options):
        tvi.GAAEST.setup_anndata(adata, **(setup or {}))
        model = tvi.GAAEST(adata, **options)
        model.train(max_epochs, enable_progress_bar=False)
        return model

    return train


@pytest.fixture(scope="session")
def train_vae():
    def train(adata, max_epochs=None, setup=None, **options):
        tvi.SpatialConvVAE.setup_anndata(adata, **(setup or {}))
        model = tvi.SpatialConvVAE(adata, **options)
        model.train(max_epochs, enable_progress_bar=False)
        return model

    return train


@pytest.fixture
def tissue():
    return tvi.datasets.synthetic_tissue(400, 80, 3, depth=150)


@pytest.fixture
def planted():
    return tvi.datasets.planted_patterns(225, 96, abundance=(0.5, 5), effect=(0.4, 0.6))
