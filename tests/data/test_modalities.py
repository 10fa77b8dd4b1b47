"""MuData and SpatialData."""

import mudata as md
import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from sklearn.metrics import adjusted_rand_score as ari
from spatialdata.models import ShapesModel, TableModel
from spatialdata.transformations import Scale

import tissuevi as tvi

QUIET = {"train_kwargs": {"enable_progress_bar": False}}


@pytest.fixture
def mdata():
    return tvi.datasets.synthetic_multimodal(900, 150, 24, 4)


def score(mdata, n_domains=4, **options):
    tvi.tl.spatial_domains(mdata, n_domains, **{**QUIET, **options})
    return ari(mdata.obs["domain"], mdata.obs["spatial_domain"])


def test_domains_need_both_modalities(mdata):
    def overlap_with_nucleus():
        inside, found = mdata.obs["domain"] == "nucleus", mdata.obs["spatial_domain"]
        best = found == found[inside].mode()[0]
        return (best & inside).sum() / (best | inside).sum()

    assert score(mdata, modalities=["protein"]) < 0.4
    score(mdata, modalities=["rna"])
    assert overlap_with_nucleus() < 0.6
    assert score(mdata) > 0.85
    assert overlap_with_nucleus() > 0.75


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_the_units_of_a_modality_do_not_change_its_weight(mdata, preset):
    logged, latents = np.log1p(mdata["protein"].X.toarray()), []
    for unit in (1, 1024):
        mdata["protein"].layers["embedding"] = unit * logged
        slots = {"layer": {"protein": "embedding"}, "data_type": {"protein": "normalized"}}
        score(mdata, preset=preset, train_kwargs={"max_epochs": 5}, **slots)
        latents.append(mdata.obsm["X_gaaest"])
    np.testing.assert_allclose(*latents, atol=1e-3)


def test_a_modality_of_noise_does_not_drown_the_other(mdata):
    # RNA shows three domains, and a fourth would be arbitrary.
    alone = score(mdata, 3, modalities=["rna"])
    mdata["protein"].X = np.random.default_rng(0).poisson(20, (900, 24))
    assert score(mdata, 3) > alone - 0.05


def test_a_model_is_saved_with_its_mudata(mdata, tmp_path):
    mdata["rna"].obsm["spatial"] = mdata.obsm.pop("spatial")
    mdata["protein"].obs["slide"] = np.where(mdata["rna"].obsm["spatial"][:, 0] < 1500, "a", "b")
    model = tvi.tl.spatial_domains(mdata, 4, batch_key="slide", **QUIET)
    model.save(tmp_path, save_anndata=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mdata.h5mu", "model.pt"]
    loaded = tvi.GAAEST.load(tmp_path)
    assert loaded.predict().tolist() == mdata.obs["spatial_domain"].tolist()
    protein = loaded.get_reconstructed_expression(modality="protein")
    inside = (mdata.obs["domain"] == "nucleus").to_numpy()
    rise = protein[inside].mean() - protein[~inside].mean()
    assert set(rise.nlargest(4).index) == set(mdata["protein"].var_names[::6])
    markers = tvi.tl.domain_markers(mdata, "domain", modality="protein", n_genes=4)
    assert set(markers.query("group == 'nucleus'")["names"]) == set(rise.nlargest(4).index)
    assert len(tvi.pl.domains(mdata)) == 2
    with pytest.raises(ValueError, match="needs a MuData"):
        loaded.predict(mdata["rna"])


def test_gene_patterns_of_one_modality(mdata, tmp_path):
    vae = tvi.tl.gene_patterns(mdata, modality="protein", **QUIET)
    var = mdata["protein"].var
    assert set(var["spatial_score"].nlargest(4).index) == set(var.index[::6])
    assert len(tvi.pl.modules(mdata)) == var["spatial_module"].nunique()
    vae.save(tmp_path, save_anndata=True)
    latent = tvi.SpatialConvVAE.load(tmp_path).get_latent_representation()
    np.testing.assert_array_equal(latent, mdata["protein"].varm["X_convvae"])


def test_mistakes_with_modalities_are_named(mdata):
    with pytest.raises(KeyError, match="Did you mean 'protein'"):
        tvi.GAAEST.setup_mudata(mdata, modalities={"rna_layer": "rna", "protein_layer": "protien"})
    with pytest.raises(ValueError, match="use setup_mudata"):
        tvi.GAAEST.setup_anndata(mdata)
    unpaired = md.MuData({"rna": mdata["rna"], "protein": mdata["protein"][::-1].copy()})
    with pytest.raises(ValueError, match=r"mdata\['protein'\] does not have the MuData's spots"):
        tvi.GAAEST.setup_mudata(unpaired)
    mdata["protein"].X = mdata["protein"].X / 3
    with pytest.raises(ValueError, match=r"mdata\['protein'\].X should hold counts"):
        tvi.GAAEST.setup_mudata(mdata)


def test_a_spatialdata_table_works_and_its_results_survive_the_store(tissue, tmp_path):
    points = tissue.obsm.pop("spatial")
    tissue.obs["region"], tissue.obs["id"] = pd.Categorical(["spots"] * 400), np.arange(400)[::-1]
    moved = {"slide": Scale([2, 3], ("x", "y"))}
    sdata = sd.SpatialData(
        shapes={
            "spots": ShapesModel.parse(points[::-1], geometry=0, radius=5, transformations=moved)
        },
        tables={"table": TableModel.parse(tissue, "spots", "region", "id")},
    )
    sdata.write(tmp_path / "bare.zarr")
    np.testing.assert_allclose(
        tvi.io.read(tmp_path / "bare.zarr").obsm["spatial"], points, atol=1e-6
    )

    tvi.io.attach_positions(sdata)
    model = tvi.tl.spatial_domains(sdata["table"], **QUIET)
    tvi.tl.gene_patterns(sdata["table"], **QUIET)
    sdata.write(tmp_path / "done.zarr")
    again = sd.read_zarr(tmp_path / "done.zarr")["table"]
    assert again.obs["spatial_domain"].tolist() == model.predict(again).tolist()
    assert ari(again.obs["domain"], again.obs["spatial_domain"]) > 0.6
    np.testing.assert_array_equal(again.varm["X_convvae"], sdata["table"].varm["X_convvae"])
    assert len(tvi.pl.modules(again)) == again.var["spatial_module"].nunique()
