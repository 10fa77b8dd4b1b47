"""Small, many and fine structures, and sections that the model was not trained on."""

import anndata as ad
import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score as ari

import tissuevi as tvi
from tissuevi.gaaest.domains import _embedded
from tissuevi.gaaest.preprocessing import _preprocessor


def planted(layout, n_spots=3000, *, cells=False, depth=500, fold=3.0, seed=0):
    """A unit square whose domains, given by `layout(x, y)`, each raise their own genes."""
    rng, side = np.random.default_rng(seed), round(n_spots**0.5)
    points = (np.indices((side, side)).reshape(2, -1).T + 0.5) / side
    points = rng.random(points.shape) if cells else points
    domain = layout(*points.T)
    rates = rng.gamma(1, size=300) * np.where(rng.random((domain.max() + 1, 300)) < 0.12, fold, 1)
    rates /= rates.sum(axis=1, keepdims=True)
    counts = rng.poisson(depth * rng.lognormal(sigma=0.4, size=(len(points), 1)) * rates[domain])
    adata = ad.AnnData(sparse.csr_matrix(counts), obsm={"spatial": points})
    adata.obs["domain"] = domain
    return adata


def rings_with_a_spot(share):
    def layout(x, y):
        rings = np.digitize(np.hypot(x, y), [0.6, 0.95])
        return np.where(np.hypot(x - 0.3, y - 0.7) < np.sqrt(share / np.pi), 3, rings)

    return layout


def best_overlap(labels, members):
    labels, members = labels.cat.codes.to_numpy(), np.asarray(members)
    found = labels == np.bincount(labels[members]).argmax()
    return (found & members).sum() / (found | members).sum()


def thinned(adata, shares):
    other = adata.copy()
    other.X = sparse.csr_matrix(np.random.default_rng(1).binomial(adata.X.toarray(), shares))
    return other


@pytest.mark.parametrize("cells", [False, True])
def test_a_clear_structure_of_one_percent_gets_its_own_domain(train_gaaest, cells):
    adata = planted(rings_with_a_spot(0.01), cells=cells)
    model = train_gaaest(adata)
    for labels in (model.find_domains(4), model.find_domains()):
        assert best_overlap(labels, adata.obs["domain"] == 3) > 0.7
        assert ari(adata.obs["domain"], labels) > 0.9


def test_a_small_structure_is_not_lost_where_only_a_sample_is_fitted(train_gaaest, monkeypatch):
    monkeypatch.setattr(_preprocessor, "MAX_FITTED_SPOTS", 8000)
    monkeypatch.setattr(_embedded, "MAX_CLUSTERED_SPOTS", 8000)
    adata = planted(rings_with_a_spot(0.01), 90_000, depth=200)
    assert best_overlap(train_gaaest(adata).find_domains(), adata.obs["domain"] == 3) > 0.8


@pytest.mark.parametrize(("across", "down"), [(5, 4), (8, 7)])
def test_the_automatic_count_reaches_dozens(train_gaaest, across, down):
    def layout(x, y):
        return (across * x).astype(int) * down + (down * y).astype(int)

    adata = planted(layout, 100 * across * down)
    labels = train_gaaest(adata).find_domains()
    assert abs(labels.nunique() - across * down) <= 0.1 * across * down
    assert ari(adata.obs["domain"], labels) > 0.85


def test_scattered_foci_are_not_swallowed_by_the_tissue_around_them(train_gaaest):
    kinds = np.random.default_rng(0).choice(3, (20, 20), p=[0.7, 0.15, 0.15])
    adata = planted(lambda x, y: kinds[(20 * x).astype(int), (20 * y).astype(int)], 1600, fold=1.7)
    model = train_gaaest(adata)
    assert model.recipe_.smoothing < 0.5
    assert ari(adata.obs["domain"], model.find_domains(3)) > 0.8


def test_the_scale_changes_without_a_new_training_and_is_kept(train_gaaest, tmp_path):
    adata = planted(lambda x, y: (30 * x).astype(int) % 2 + 2 * (y < 0.5), 900, depth=2000)
    stripes, halves = adata.obs["domain"], adata.obs["domain"] // 2
    model = train_gaaest(adata, smoothing=10)
    latent = model.get_latent_representation()
    assert ari(halves, model.find_domains(2)) > 0.85
    assert ari(stripes, model.find_domains(4)) < 0.6
    fine = model.find_domains(4, smoothing=0)
    assert ari(stripes, fine) > 0.95
    np.testing.assert_array_equal(model.get_latent_representation(), latent)
    model.save(tmp_path)
    assert tvi.GAAEST.load(tmp_path).predict(adata).tolist() == fine.tolist()
    with pytest.raises(ValueError, match="smoothing must be a number from 0"):
        model.find_domains(4, smoothing=-1)


@pytest.mark.parametrize("smoothing", [0, 0.4, 8])
def test_one_recipe_serves_every_scale(tissue, smoothing):
    tvi.GAAEST.setup_anndata(tissue)
    narrow, wide = (tvi.GAAEST(tissue, smoothing=smoothing, n_hidden=n) for n in (8, 24))
    sizes = [sum(map(len, each.module.encoder.stem.parameters())) for each in (narrow, wide)]
    assert sizes[1] == 3 * sizes[0] > 0
    usual = vars(tvi.GAAEST(tissue, n_hidden=8).recipe_)
    changed = {name for name, value in vars(narrow.recipe_).items() if value != usual[name]}
    assert changed <= {"smoothing", "self_weight"}


@pytest.fixture(scope="module", params=["hex", "cells"])
def reference(request, train_gaaest):
    """A model trained without any key, its labels, and a second measurement of its section."""
    whole = tvi.datasets.synthetic_tissue(2000, 400, 5, layout=request.param, depth=1200, seed=4)
    other = thinned(whole, 0.5)
    whole.X = whole.X - other.X
    model = train_gaaest(whole)
    return model, model.find_domains(5), other


@pytest.mark.parametrize("shares", [0.1, np.random.default_rng(0).uniform(0.05, 0.6, 400)])
def test_a_shallower_section_or_another_batch_keeps_the_domains(reference, shares):
    model, labels, other = reference
    assert (model.predict(thinned(other, shares)) == labels).mean() > 0.88


@pytest.mark.parametrize("kept", [["layer 1"], ["layer 3", "nucleus"]])
def test_a_biopsy_of_some_domains_keeps_their_labels(reference, kept):
    model, labels, other = reference
    biopsy = other[other.obs["domain"].isin(kept)].copy()
    assert (model.predict(biopsy) == labels[biopsy.obs_names]).mean() > 0.9


def test_the_training_sections_are_known_without_their_names(train_gaaest):
    study = tvi.datasets.synthetic_study(2, 400, 80, 3)
    model = train_gaaest(study, 5, setup={"sample_key": "section"})
    is_second = (study.obs["section"] == "s2").to_numpy()
    nameless = study[np.flatnonzero(is_second)[::-1], study.var_names[::-1]].copy()
    del nameless.obs["section"]
    expected = model.get_latent_representation()[is_second][::-1]
    np.testing.assert_allclose(model.get_latent_representation(nameless), expected, atol=1e-4)


def test_cell_types_as_a_matrix_give_niches_though_sections_lack_some_types():
    study = tvi.datasets.synthetic_study(3, 900, 5, 3, layout="cells")
    rng, region = np.random.default_rng(0), study.obs["domain"].cat.codes.to_numpy()
    types = np.where(rng.random(2700) < 0.4, region, rng.integers(3, 9, 2700))
    types[(study.obs["section"] == "s2") & (types > 5)] -= 3
    cells = ad.AnnData(np.eye(9)[types], study.obs, obsm={"spatial": study.obsm["spatial"]})
    model = tvi.tl.spatial_domains(cells, 3, sample_key="section", data_type="normalized")
    assert model.recipe_.smoothing >= 2
    assert len(model.preprocessor_.modalities[0].scaler.selected) == 9
