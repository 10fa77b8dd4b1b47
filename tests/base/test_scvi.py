"""What a user or developer of scvi-tools would type."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from scvi.model.base import BaseModelClass
from scvi.module.base import BaseModuleClass, LossOutput
from scvi.train import SaveCheckpoint

import tissuevi as tvi
from tissuevi.base import Stage
from tissuevi.base._manager import TissueFields

QUIET = {"enable_progress_bar": False}
MODELS = [tvi.GAAEST, tvi.SpatialConvVAE]


@pytest.fixture(params=MODELS)
def untrained(request):
    study = tvi.datasets.synthetic_study(2, 225, 80, 3)
    request.param.setup_anndata(study, sample_key="section")
    return request.param(study)


@pytest.fixture
def model(untrained):
    untrained.train(2, **QUIET)
    return untrained


def test_the_base_forward_runs_the_hooks(untrained):
    module = untrained.module
    assert type(module).forward is BaseModuleClass.forward
    tensors = {"X": torch.tensor(untrained.adata.X.toarray().T).float()}
    if isinstance(untrained, tvi.GAAEST):
        untrained.train(1, **QUIET)
        tensors = next(iter(untrained.trainer.train_dataloader))
    inferred, _, output = module(tensors)
    assert isinstance(output, LossOutput)
    assert output.n_obs_minibatch == len(tensors["X"]) == inferred["z"].shape[-2]
    assert output.loss > 0


def test_held_out_items_give_a_validation_loss(untrained):
    untrained.train(3, train_size=0.7, validation_size=0.2, **QUIET)
    parts = untrained.train_indices, untrained.validation_indices, untrained.test_indices
    n_items = 450 if isinstance(untrained, tvi.GAAEST) else 80
    assert [len(part) / n_items for part in parts] == pytest.approx([0.7, 0.2, 0.1])
    assert sorted(np.concatenate(parts)) == list(range(n_items))
    assert len(untrained.history["validation_loss"]) == 3
    assert len(tvi.pl.training(untrained)[0].lines) == 2
    with pytest.raises(ValueError, match="validation_size must be"):
        untrained.train(train_size=0.9, validation_size=0.2)


def test_early_stopping_ends_on_the_best_weights(untrained, tmp_path):
    best = SaveCheckpoint(tmp_path, monitor="validation_loss")
    stopping = {"early_stopping": True, "early_stopping_patience": 2}
    untrained.train(200, **stopping, plan_kwargs={"lr": 0.05}, callbacks=[best], **QUIET)
    losses = untrained.history["validation_loss"].to_numpy()[:, 0]
    assert losses.argmin() == len(losses) - 3 < 190
    saved = type(untrained).load(best.best_model_path, untrained.adata)
    np.testing.assert_allclose(*(m.get_latent_representation() for m in (saved, untrained)), 1e-5)


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
@pytest.mark.parametrize("kind", MODELS)
def test_another_precision_trains_alike(kind, precision, preset, tissue):
    kind.setup_anndata(tissue)
    usual, other = kind(tissue, preset), kind(tissue, preset)
    usual.train(3, **QUIET)
    other.train(3, precision=precision, **QUIET)
    np.testing.assert_allclose(other.history["train_loss"], usual.history["train_loss"], rtol=0.1)
    assert other.get_latent_representation().dtype == np.float32


def test_the_registry_checks_and_serves_other_data(tissue, train_gaaest, capsys):
    tissue.obs["slide"] = "[red]first"
    tvi.pp.spatial_graph(tissue)
    model = train_gaaest(
        tissue, 1, {"batch_key": "slide", "connectivity_key": "spatial_connectivities"}
    )
    assert dict(model.summary_stats) == {"n_cells": 400, "n_vars": 80, "n_sample": 1, "n_batch": 1}
    model.view_anndata_setup()
    assert "[red]first" in capsys.readouterr().out
    for call in (model._validate_anndata, model.transfer_fields):
        with pytest.raises(ValueError, match="genes are missing"):
            call(tissue[:, :5].copy())
    other = tissue[:300, ::-1].copy()
    del other.obs["slide"]
    model._validate_anndata(other)
    np.testing.assert_array_equal(
        model.get_from_registry(other, "coordinates"), other.obsm["spatial"]
    )
    other.obsm["spatial"][0] = np.nan
    with pytest.raises(ValueError, match="NaN or infinite"):
        model._validate_anndata(other)


def test_every_public_method_of_scvi_works_or_says_why_not(model, tmp_path, capsys):
    model.save(tmp_path, save_kwargs={"pickle_protocol": 2})
    other = model.adata.copy()
    arguments = {
        "convert_legacy_save": (tmp_path, tmp_path),
        "data_registry": ("X",),
        "get_anndata_manager": (model.adata,),
        "get_from_registry": (model.adata, "sample"),
        "get_setup_arg": ("sample_key",),
        "get_state_registry": ("sample",),
        "load": (tmp_path,),
        "load_registry": (tmp_path,),
        "register_manager": (model.adata_manager,),
        "save": (tmp_path / "again",),
        "setup_anndata": (other, None, "spatial", "section"),
        "to_device": ("cpu",),
        "train": (1,),
        "transfer_fields": (other,),
        "update_setup_method_args": ({},),
        "view_setup_args": (tmp_path,),
    }
    refused = set()
    for name in (name for name in dir(BaseModelClass) if not name.startswith("_")):
        try:
            if callable(value := getattr(model, name)):
                value(*arguments.get(name, ()))
        except NotImplementedError as error:
            refused.add(name if len(str(error).split(". ")) > 1 else f"{name}, without a reason")
    assert refused <= {
        "convert_legacy_save",
        "differential_abundance",
        "get_normalized_expression",
        "setup_annbatch",
        "update_setup_method_args",
    }
    assert capsys.readouterr().out.count("'sample_key': 'section'") == 4
    expected = model.get_latent_representation()
    model.adata = other
    model.save(tmp_path / "other", save_anndata=True)
    np.testing.assert_array_equal(
        type(model).load(tmp_path / "other").get_latent_representation(), expected
    )


def test_a_missing_model_is_fetched_from_its_backup(model, tmp_path):
    model.save(tmp_path / "published")
    url = (tmp_path / "published" / "model.pt").as_uri()
    loaded = type(model).load(tmp_path / "mine", model.adata, backup_url=url)
    np.testing.assert_array_equal(*(m.get_latent_representation() for m in (loaded, model)))


def test_a_stage_is_migrated_from_its_own_version(model, tmp_path, monkeypatch):
    model.save(tmp_path / "old")
    stage = Stage(
        model._stages["analysis"].kinds, [lambda content: content["attr_dict"].update(seed_=7)]
    )
    with monkeypatch.context() as later:
        later.setitem(model._stages, "analysis", stage)
        migrated = type(model).load(tmp_path / "old")
        migrated.save(tmp_path / "new")
    assert migrated.seed_ == 7
    with pytest.raises(ValueError, match="analysis is of a newer version"):
        type(model).load(tmp_path / "new")


def test_the_posterior_and_the_elbo_of_genes(planted, train_vae):
    vae = train_vae(planted, 20)
    mean, variance = vae.get_latent_representation(return_dist=True)
    drawn = vae.get_latent_representation(give_mean=False)
    assert np.std((drawn - mean) / np.sqrt(variance)) == pytest.approx(1, abs=0.1)
    elbo, errors = vae.get_elbo(return_mean=False), vae.get_reconstruction_error(return_mean=False)
    assert (-elbo > errors["reconstruction_loss"]).all()
    assert vae.get_elbo(indices=range(10)).item() == pytest.approx(
        elbo[:10].mean().item(), rel=0.01
    )
    assert vae.get_elbo() > train_vae(planted, 1, preset="paper").get_elbo()


@pytest.mark.parametrize("call", [tvi.tl.spatial_domains, tvi.tl.gene_patterns])
def test_one_call_reads_the_tissue_once_and_a_dropped_model_frees_it(call):
    adata = tvi.datasets.synthetic_tissue(400, 80, 3)
    with mock.patch.object(
        TissueFields, "_read", autospec=True, side_effect=TissueFields._read
    ) as read:
        model = call(adata, 3, train_kwargs={"max_epochs": 2, **QUIET})
    assert read.call_count == 1
    reference = weakref.ref(adata)
    del adata, model, read
    gc.collect()
    assert reference() is None


def test_an_untrained_model_can_be_copied_and_sent_to_another_process(untrained):
    for twin in (copy.deepcopy(untrained), pickle.loads(pickle.dumps(untrained))):
        assert twin.adata_manager.adata is twin.adata is not untrained.adata
