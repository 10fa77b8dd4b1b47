import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score as ari

import tissuevi as tvi
from tissuevi.convvae.analysis import Residuals, pattern_forms
from tissuevi.convvae.grid import Lattice


@pytest.fixture(scope="module")
def layers():
    """All genes share one strong contrast, and four small groups also rise in a band each."""
    adata = tvi.datasets.synthetic_tissue(1600, 400, 2, layout="square")
    rng, row = np.random.default_rng(0), np.arange(1600) // 40
    band = np.where(np.arange(400) < 60, np.arange(400) % 4, -1)
    contrast = np.where(np.arange(400) < 200, 1, -1) * rng.uniform(0.5, 1, 400)
    log_folds = np.outer(row < 28, contrast) + 0.8 * (row[:, None] // 7 == band)
    adata.X = sparse.csr_matrix(rng.poisson(np.exp(log_folds)))
    adata.var["band"], adata.obs["band"] = band, pd.Categorical(np.minimum(row // 7, 4))
    return adata, tvi.tl.gene_patterns(adata)


def test_a_strong_contrast_does_not_hide_finer_modules(layers):
    adata, _ = layers
    var = adata.var[adata.var["band"] >= 0]
    assert ari(var["band"], var["spatial_module"].cat.codes) > 0.9
    homes = tvi.tl.module_domains(adata, "band").idxmax(axis=1)
    assert np.mean(homes[var["spatial_module"]].to_numpy() == var["band"]) > 0.9
    module = var["spatial_module"].iloc[0]
    scores = adata.obsm["spatial_module_scores"][module][adata.obs["band"] == 0]
    assert tvi.tl.module_domains(adata, "band").loc[module, 0] == pytest.approx(scores.mean(), 1e-4)
    described = adata.uns["spatial_modules"].set_index("module").loc[module]
    assert described["form"] == "layered"
    assert described["reproducibility"] > 0.6
    assert described["n_genes"] == (adata.var["spatial_module"] == module).sum()
    assert (adata.var["band"][described["leading_genes"].split(", ")] == 0).all()


def test_modules_depend_on_neither_seed_nor_gene_order_and_are_saved(layers, tmp_path):
    adata, vae = layers
    other = adata[:, ::-1].copy()
    tvi.tl.gene_patterns(other, seed=5)
    assert other.var["spatial_module"][::-1].equals(adata.var["spatial_module"])
    vae.save(tmp_path)
    again = tvi.SpatialConvVAE.load(tmp_path, adata.copy())
    pd.testing.assert_frame_equal(again.get_module_genes(), vae.get_module_genes())
    pd.testing.assert_frame_equal(again.describe_modules(), vae.describe_modules())


def test_faint_genes_join_their_module_with_less_strength_and_flat_ones_do_not():
    adata = tvi.datasets.planted_patterns(1600, 600, effect=(0.05, 0.5), abundance=(0.1, 5))
    tvi.tl.gene_patterns(adata)
    var = adata.var
    faint = var[(var["spatial_qval"] > 0.05) & var["spatial_module"].notna()]
    names = var.groupby("spatial_module", observed=True)["pattern"].agg(lambda each: each.mode()[0])
    assert len(faint) > 15
    assert np.mean(names[faint["spatial_module"]].to_numpy() == faint["pattern"]) > 0.8
    assert faint["spatial_strength"].max() < var["spatial_strength"].median()
    assert var["spatial_module"][var["pattern"].isna()].notna().mean() < 0.06


def test_a_module_that_is_asked_for_but_absent_is_not_reproducible(train_vae):
    vae = train_vae(tvi.datasets.planted_patterns(900, 400, effect=(0.4, 0.6), abundance=(1, 5)), 1)
    vae.find_modules(8)
    assert vae.describe_modules()["reproducibility"].min() > 0.9
    vae.find_modules(16)
    assert vae.describe_modules()["reproducibility"].median() < 0.8


def test_sparse_z_scores_equal_those_of_dense_residuals_within_sections():
    rng = np.random.default_rng(0)
    lattice, sizes = (
        Lattice("square", np.indices((2, 6, 5)).reshape(3, -1).T),
        rng.uniform(1, 9, 60),
    )
    counts = rng.poisson(sizes * np.repeat([1, 3], 30), (7, 60))
    expected = [
        np.outer(c.sum(1), s / s.sum())
        for c, s in zip(np.hsplit(counts, 2), np.split(sizes, 2), strict=True)
    ]
    plain = (counts - np.hstack(expected)) / np.sqrt(sizes / sizes.mean() + 0.1)
    plain /= np.sqrt((plain**2).mean(axis=1, keepdims=True))
    residuals, patterns = (
        Residuals(sparse.csr_array(counts, dtype="f"), sizes, lattice),
        rng.normal(size=(60, 3)),
    )
    np.testing.assert_allclose(residuals.dense().T, plain, atol=1e-3)
    np.testing.assert_allclose(residuals.z_scores(patterns), plain @ patterns, atol=1e-2)


@pytest.mark.parametrize("kind", ["hex", "square"])
@pytest.mark.parametrize("angle", [0, 0.7, 2])
def test_forms_hold_at_any_place_and_angle(kind, angle):
    lattice = Lattice(kind, np.indices((1, 60, 60)).reshape(3, -1).T)
    points = lattice.centres() @ [1, 1j]
    points = (points - points.mean() + 5 * angle) * np.exp(1j * angle)
    foci = (abs(points) < 4) | (abs(points - 12) < 4)
    maps = [foci, abs(points.imag) < 3, abs(abs(points) - 15) < 2, points.real]
    forms = pattern_forms(np.array(maps, float), lattice)
    assert forms.tolist() == ["focal", "layered", "layered", "diffuse"]
