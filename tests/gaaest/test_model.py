import random
import warnings

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scvi
import squidpy as sq
import torch
from sklearn.metrics import adjusted_rand_score as ari

import tissuevi as tvi
from tissuevi.gaaest.domains import _embedded

PRESETS = ["default", "paper"]


@pytest.fixture(scope="module", params=PRESETS)
def model(request, train_gaaest):
    adata = tvi.datasets.synthetic_tissue(900, 120, 4, depth=250)
    return train_gaaest(adata, 60, preset=request.param)


@pytest.mark.parametrize("layout", ["hex", "square", "cells"])
def test_planted_domains_are_recovered_and_need_the_coordinates(train_gaaest, layout):
    adata = tvi.datasets.synthetic_tissue(1200, 200, 4, layout=layout, depth=70, seed=3)
    shuffled = adata.copy()
    shuffled.obsm["spatial"] = np.random.default_rng(0).permutation(adata.obsm["spatial"])
    intact, scrambled = (
        ari(adata.obs["domain"], train_gaaest(data).find_domains(4)) for data in (adata, shuffled)
    )
    assert intact > 0.8
    assert scrambled < intact - 0.2


@pytest.mark.parametrize(
    "method", ["consensus", "gmm", "leiden", pytest.param("mclust", marks=pytest.mark.r)]
)
def test_each_method_gives_numbered_domains_that_predict_repeats(model, method):
    labels = model.find_domains(4, method=method)
    assert list(labels.cat.categories) == ["0", "1", "2", "3"]
    assert labels.value_counts(sort=False).is_monotonic_decreasing
    assert labels.index.equals(model.adata.obs_names)
    assert ari(model.adata.obs["domain"], labels) > 0.6
    pd.testing.assert_series_equal(model.predict(), labels)
    soft = model.predict(soft=True)
    np.testing.assert_allclose(soft.sum(axis=1), 1)
    assert (soft.idxmax(axis=1) == labels).all()


def test_the_automatic_count_is_the_planted_one_and_confidence_marks_errors():
    adata = tvi.datasets.synthetic_tissue(1600, 200, 5, depth=80, seed=1)
    tvi.tl.spatial_domains(adata)
    obs = adata.obs
    assert obs["spatial_domain"].nunique() == 5
    meaning = pd.crosstab(obs["spatial_domain"], obs["domain"]).idxmax(axis=1).astype(str)
    wrong = obs["spatial_domain"].map(meaning).astype(str) != obs["domain"].astype(str)
    unsure = obs["spatial_domain_confidence"].rank(pct=True) <= 0.2
    assert wrong[unsure].mean() > 2 * wrong[~unsure].mean()


def test_layers_one_spot_thick_survive_unless_broad_regions_are_asked_for(train_gaaest):
    adata = tvi.datasets.synthetic_tissue(576, 100, 4, layout="square", depth=3000)
    by_domain = np.argsort(adata.obs["domain"].cat.codes.to_numpy(), kind="stable")
    row = adata.obsm["spatial"][:, 1] // 100
    adata.obsm["spatial"][by_domain] = adata.obsm["spatial"][np.argsort(row % 4, kind="stable")]
    model = train_gaaest(adata)
    assert model.recipe_.smoothing == 0
    assert ari(adata.obs["domain"], model.find_domains(4)) > 0.9
    assert ari(adata.obs["domain"], train_gaaest(adata, smoothing=12).find_domains(4)) < 0.4


def test_history_has_each_loss_and_their_weighted_sum(model):
    terms = ["reconstruction", "local", "global", "context"]
    total = sum(
        getattr(model.recipe_, f"{term}_weight") * model.history[f"{term}_loss"].to_numpy()
        for term in terms
    )
    np.testing.assert_allclose(model.history["train_loss"], total, rtol=1e-5)
    assert len(total) == 60
    assert total[-1] < total[0]


@pytest.mark.parametrize(
    "options", [{"preset": "paper"}, {"smoothing": 0}, {"n_layers": 3, "n_heads": 2}]
)
def test_every_parameter_gets_a_gradient(tissue, options):
    tvi.GAAEST.setup_anndata(tissue)
    model = tvi.GAAEST(tissue, **options)
    model.train(1, enable_progress_bar=False)
    model.module.train().zero_grad()
    model.module(model.trainer.datamodule._batch(np.arange(400)))[2].loss.backward()
    for name, parameter in model.module.named_parameters():
        assert parameter.grad.abs().max() > 1e-7, name


def test_seeds(tissue, train_gaaest, monkeypatch):
    def latent(**options):
        return train_gaaest(tissue, 3, **options).get_latent_representation()

    np.testing.assert_array_equal(latent(), latent(seed=0))
    assert not np.allclose(latent(seed=0), latent(seed=1), atol=1e-2)
    monkeypatch.setattr(scvi.settings, "_seed", 1)
    np.testing.assert_array_equal(latent(), latent(seed=1))


def test_a_second_training_runs_in_training_mode_and_drops_the_domains(tissue, train_gaaest):
    model = train_gaaest(tissue, 3, preset="paper")
    model.find_domains(3)
    model.train(2, enable_progress_bar=False)
    assert model.module.decoder.hidden[1][0].num_batches_tracked == 5
    assert list(model.history["local_loss"].index) == list(range(5))
    with pytest.raises(RuntimeError, match="find_domains"):
        model.predict()


def test_a_failed_second_training_leaves_the_model_trained(tissue, train_gaaest):
    model = train_gaaest(tissue, 3)
    before, labels = model.get_latent_representation(), model.find_domains(3)
    with pytest.raises(TypeError, match="max_epoch"):
        model.train(max_epoch=2)
    np.testing.assert_array_equal(model.get_latent_representation(), before)
    pd.testing.assert_series_equal(model.predict(), labels)


def test_divergence_raises(tissue):
    tvi.GAAEST.setup_anndata(tissue)
    model = tvi.GAAEST(tissue)
    with pytest.raises(FloatingPointError, match="diverged"):
        model.train(10, plan_kwargs={"lr": 1e20}, enable_progress_bar=False)
    with pytest.raises(RuntimeError, match="not trained"):
        model.get_latent_representation()


def test_tiles_and_indices_give_the_whole_graph_result(model):
    whole, spots = model.get_latent_representation(), [5, 3, 700]
    np.testing.assert_allclose(model.get_latent_representation(batch_size=50), whole, atol=1e-4)
    np.testing.assert_array_equal(model.get_latent_representation(indices=spots), whole[spots])
    last = model.recipe_.n_layers - 1
    tiled, full = (model.get_attention(layer=last, batch_size=size) for size in (50, None))
    np.testing.assert_allclose(tiled.toarray(), full.toarray(), atol=1e-5)


def test_training_on_tiles_and_clustering_a_sample_recover_the_domains(monkeypatch):
    monkeypatch.setattr(_embedded, "MAX_CLUSTERED_SPOTS", 1500)
    adata = tvi.datasets.synthetic_tissue(3600, 150, 4)
    tvi.tl.spatial_domains(adata, 4, train_kwargs={"batch_size": 1000, "max_epochs": 20})
    assert ari(adata.obs["domain"], adata.obs["spatial_domain"]) > 0.85


def test_attention_is_a_distribution_over_the_registered_graph(tissue, train_gaaest):
    sq.gr.spatial_neighbors_delaunay(tissue)
    model = train_gaaest(tissue, 10, setup={"connectivity_key": "spatial_connectivities"})
    attention = model.get_attention().toarray()
    edges = tissue.obsp["spatial_connectivities"].toarray() + np.eye(400)
    np.testing.assert_array_equal(attention > 0, edges > 0)
    np.testing.assert_allclose(attention.sum(axis=1), 1, rtol=1e-5)
    assert not np.allclose(attention, edges / edges.sum(axis=1, keepdims=True), atol=1e-3)


def test_reconstruction_is_in_log_normalised_units(model):
    logged = model.adata.copy()
    sc.pp.normalize_total(logged, target_sum=model.recipe_.target_sum)
    sc.pp.log1p(logged)
    found = model.get_reconstructed_expression()
    assert found.columns.equals(logged.var_names)
    expected = logged.to_df().groupby(logged.obs["domain"], observed=True).mean()
    means = found.groupby(logged.obs["domain"], observed=True).mean()
    assert ((means - expected) ** 2).mean(axis=None) < 0.25 * expected.var(ddof=0).mean()
    chosen = model.get_reconstructed_expression(indices=[4, 2], gene_list=["gene7", "gene10"])
    pd.testing.assert_frame_equal(chosen, found.iloc[[4, 2], [7, 10]], atol=1e-5)


def test_predict_on_a_section_that_the_model_has_not_seen(train_gaaest):
    whole = tvi.datasets.synthetic_tissue(2400, 150, 4, layout="cells", depth=200)
    model = train_gaaest(whole[::2].copy())
    seen = model.find_domains(4)
    other = whole[1::2, ::-1]
    unseen = model.predict(other)
    assert other.is_view
    assert ari(pd.concat([whole[::2].obs, other.obs])["domain"], pd.concat([seen, unseen])) > 0.8
    with pytest.warns(UserWarning, match="3 of the model's .* genes are missing"):
        assert ari(model.predict(other[:, 3:]), unseen) > 0.9
    with pytest.raises(ValueError, match="genes are missing: 'gene"):
        model.predict(other[:, 50:])


def test_renaming_merges_labels_and_probabilities(model):
    labels, soft = model.find_domains(4), model.predict(soft=True)
    model.rename_domains({"0": "WM", "3": "WM"})
    assert model.predict().tolist() == labels.astype(str).replace(["0", "3"], "WM").tolist()
    np.testing.assert_allclose(model.predict(soft=True)["WM"], soft["0"] + soft["3"])
    with pytest.raises(KeyError, match="'0' is not in"):
        model.rename_domains({"0": "L1"})


@pytest.mark.parametrize("call", [tvi.tl.spatial_domains, tvi.tl.gene_patterns])
def test_one_call_leaves_the_data_and_the_process_alone(call, tissue, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    before = tissue.copy()
    state = torch.get_rng_state(), np.random.get_state()[1], random.getstate()  # noqa: NPY002
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        call(tissue, 3, train_kwargs={"enable_progress_bar": False})
    assert (tissue.X != before.X).nnz == 0
    assert tissue.X.dtype == before.X.dtype
    np.testing.assert_array_equal(tissue.obsm["spatial"], before.obsm["spatial"])
    assert torch.equal(torch.get_rng_state(), state[0])
    np.testing.assert_array_equal(np.random.get_state()[1], state[1])  # noqa: NPY002
    assert random.getstate() == state[2]
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_results_survive_a_file_and_go_into_squidpy(tissue, tmp_path, capfd):
    tvi.tl.spatial_domains(tissue)
    (line,) = "".join(capfd.readouterr()).splitlines()
    assert "48/48" in line
    tvi.pp.spatial_graph(tissue)
    tissue.write_h5ad(tmp_path / "tissue.h5ad")
    again = ad.read_h5ad(tmp_path / "tissue.h5ad")
    assert again.obs["spatial_domain"].tolist() == tissue.obs["spatial_domain"].tolist()
    assert len(tvi.pl.n_domains(again).lines[0].get_xdata()) == 14

    sq.gr.nhood_enrichment(
        again, cluster_key="spatial_domain", n_perms=20, rng=0, show_progress_bar=False
    )
    assert (np.diag(again.uns["spatial_domain_nhood_enrichment"]["zscore"]) > 3).all()
    ax = sq.pl.spatial_scatter(again, color="spatial_domain", shape=None, return_ax=True)
    assert len(ax.collections[0].get_offsets()) == 400
