import matplotlib.pyplot as plt
import pytest

import tissuevi as tvi

plt.switch_backend("agg")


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
