import fractions
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
import scvi
import torch
from huggingface_hub import ModelCard
from scvi.hub import HubMetadata, HubModel

import tissuevi as tvi

RELOAD = """
import sys, anndata, numpy, tissuevi
folder, results = sys.argv[1], {}
for name in ("default", "paper"):
    for data in ("same", "moved"):
        model = tissuevi.GAAEST.load(f"{folder}/{name}", anndata.read_h5ad(f"{folder}/{data}.h5ad"))
        results[f"{name} {data} latent"] = model.get_latent_representation()
        results[f"{name} {data} labels"] = model.predict().to_numpy(str)
numpy.savez(f"{folder}/results.npz", **results)
"""


@pytest.fixture
def model(tissue, train_gaaest):
    model = train_gaaest(tissue, 5)
    model.find_domains(3)
    return model


def test_a_new_process_gives_the_same_results(tissue, train_gaaest, tmp_path):
    rng = np.random.default_rng(0)
    order = rng.permutation(400)
    moved = tissue[order, rng.permutation(80)].copy()
    moved.obs_names = [f"cell{number}" for number in range(400)]
    moved.write_h5ad(tmp_path / "moved.h5ad")
    tissue.write_h5ad(tmp_path / "same.h5ad")
    models = {name: train_gaaest(tissue, 10, preset=name) for name in ("default", "paper")}
    for name, model in models.items():
        model.find_domains(3)
        model.rename_domains({"1": "cortex"})
        model.save(tmp_path / name)

    subprocess.run([sys.executable, "-c", RELOAD, tmp_path], check=True)
    results = np.load(tmp_path / "results.npz")
    for name, model in models.items():
        latent, labels = model.get_latent_representation(), model.predict().to_numpy(str)
        np.testing.assert_array_equal(results[f"{name} same latent"], latent)
        np.testing.assert_array_equal(results[f"{name} same labels"], labels)
        np.testing.assert_allclose(results[f"{name} moved latent"], latent[order], atol=1e-4)
        np.testing.assert_array_equal(results[f"{name} moved labels"], labels[order])


def test_the_file_is_plain_data_and_holds_the_whole_model(model, tmp_path):
    model.find_domains()
    model.save(tmp_path, save_anndata=True)
    content = torch.load(tmp_path / "model.pt", weights_only=True)
    assert content["var_names"] == model.adata.var_names.tolist()
    assert {"model_state_dict", "attr_dict"} < content.keys()

    again = tvi.GAAEST.load(tmp_path)
    assert again.recipe_ == model.recipe_
    pd.testing.assert_frame_equal(again.history["train_loss"], model.history["train_loss"])
    pd.testing.assert_frame_equal(again.stability_, model.stability_)
    pd.testing.assert_frame_equal(again.predict(soft=True), model.predict(soft=True))
    for each in (model, again):
        each.train(2, enable_progress_bar=False)
    np.testing.assert_array_equal(*(each.get_latent_representation() for each in (model, again)))


@pytest.mark.parametrize("options", [{}, {"preset": "paper"}, {"gene_likelihood": "nb"}])
def test_vae_round_trip(planted, train_vae, tmp_path, options):
    vae = train_vae(planted, 2, **options)
    vae.find_modules(3)
    vae.save(tmp_path)
    again = tvi.SpatialConvVAE.load(tmp_path, planted.copy())
    for method in ("get_normalized_expression", "get_module_scores", "sample_prior"):
        pd.testing.assert_frame_equal(getattr(again, method)(), getattr(vae, method)())
    np.testing.assert_array_equal(again.validation_indices, vae.validation_indices)
    with pytest.raises(ValueError, match=r"Use SpatialConvVAE\.load"):
        tvi.GAAEST.load(tmp_path)
    with pytest.raises(ValueError, match="only on its own spots"):
        tvi.SpatialConvVAE.load(tmp_path, planted[:200].copy())


def test_inference_reads_its_numbers_from_the_file(model, tmp_path):
    model.save(tmp_path)
    content = torch.load(tmp_path / "model.pt")
    stage = content["attr_dict"]["preprocessor_"]
    recipe, (modality,) = stage["settings"], stage["modalities"]
    seen = [model.predict(soft=True)]
    for part, name, value in (
        (recipe["neighborhoods"], "diffusion_rate", 0.2),
        (modality["scaler"], "clip", 1.0),
        (recipe, "enough_counts", 200),
    ):
        part[name] = value
        torch.save(content, tmp_path / "model.pt")
        seen.append(tvi.GAAEST.load(tmp_path, model.adata).predict(soft=True))
        assert not np.allclose(*seen[-2:], atol=1e-3), name


def test_loading_without_data(model, tmp_path):
    model.save(tmp_path / "first")
    tvi.GAAEST.load(tmp_path / "first").save(tmp_path / "second")
    again = tvi.GAAEST.load(tmp_path / "second")
    with pytest.raises(ValueError, match="without data"):
        again.predict()
    pd.testing.assert_series_equal(again.predict(model.adata), model.predict())


def test_data_left_by_an_overwritten_model_is_not_attached(model, train_gaaest, tmp_path):
    model.save(tmp_path, save_anndata=True)
    other = tvi.datasets.synthetic_tissue(100, 80, 3, seed=5)
    train_gaaest(other, 1).save(tmp_path, overwrite=True)
    assert tvi.GAAEST.load(tmp_path).adata is None


def test_a_failed_save_leaves_the_earlier_model_whole(model, tmp_path):
    model.save(tmp_path, save_anndata=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model.train(1, enable_progress_bar=False)
    with pytest.raises(ValueError, match="overwrite=True"):
        model.save(tmp_path)
    model.adata.uns["unwritable"] = object()
    with pytest.raises(Exception, match="No method registered"):
        model.save(tmp_path, overwrite=True, save_anndata=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def rewrite(**changes):
    return lambda path: torch.save(torch.load(path) | changes, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
        (lambda path: path.unlink(), "no saved model"),
        (rewrite(tissuevi_format=99), "Upgrade tissuevi"),
        (rewrite(extra=fractions.Fraction(1, 3)), "more than plain data"),
        (lambda path: torch.save({}, path), "not saved by tissuevi"),
    ],
)
def test_damaged_files_are_refused(model, tmp_path, damage, message):
    model.save(tmp_path)
    damage(tmp_path / "model.pt")
    with pytest.raises(ValueError, match=message):
        tvi.GAAEST.load(tmp_path)


@pytest.mark.parametrize("call", [tvi.tl.spatial_domains, tvi.tl.gene_patterns])
def test_a_local_hub_model_round_trips(call, tissue, tmp_path):
    model = call(tissue, 3, train_kwargs={"max_epochs": 2})
    model.save(tmp_path, save_anndata=True)
    versions = scvi.__version__, version("anndata")
    metadata = HubMetadata(*versions, type(model).__name__, model_parent_module="tissuevi")
    card = ModelCard("---\nlibrary_name: scvi-tools\n---\nA test model.")
    HubModel(str(tmp_path), metadata=metadata, model_card=card).save()
    again = HubModel(str(tmp_path)).model
    np.testing.assert_array_equal(*(each.get_latent_representation() for each in (model, again)))
