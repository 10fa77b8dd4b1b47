"""Ordinary input gives the clean result; bad input is named before any training."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import tissuevi as tvi

ONE_CALL = [tvi.tl.spatial_domains, tvi.tl.gene_patterns]


def set_values(change):
    def spoil(adata):
        adata.layers["raw"] = adata.X.copy()
        adata.X = change(adata.X.toarray().astype(float))

    return spoil


def set_coordinates(change):
    return lambda adata: adata.obsm.update(spatial=change(adata.obsm["spatial"]))


def set_obs(**columns):
    return lambda adata: setattr(adata, "obs", adata.obs.assign(**columns))


def coordinates_in_obs(adata):
    adata.obs[["center_x", "center_y"]] = adata.obsm.pop("spatial")


def nothing(adata):
    pass


HALVES = np.repeat(["a", "b"], 200)
BAD_INPUT = [
    (set_values(np.log1p), {}, "non-integer.*layer='raw'.*data_type"),
    (set_values(lambda x: x - 1), {}, "negative"),
    (set_values(lambda x: np.where(x > 5, np.nan, x)), {}, "NaN"),
    (set_values(np.zeros_like), {}, "only zeros"),
    (set_coordinates(lambda xy: np.where(xy > 1800, np.inf, xy)), {}, "infinite for 'spot"),
    (set_coordinates(np.ones_like), {}, "same position"),
    (set_coordinates(lambda xy: xy[:, :1]), {}, "2 or 3"),
    (set_coordinates(lambda xy: np.full(xy.shape, "left")), {}, "numbers only"),
    (coordinates_in_obs, {}, "'center_x', 'center_y' look like coordinates"),
    (set_obs(in_tissue=np.arange(400) > 9), {}, "10 spots .*in_tissue"),
    (set_obs(array_row=np.arange(400) % 200, array_col=0, slide=HALVES), {}, "sample_key='slide'"),
    (set_obs(slide=[None, *HALVES[1:]]), {"sample_key": "slide"}, "no sample for 'spot0'"),
    (nothing, {"layer": "counts"}, "layer='counts' is not in adata.layers"),
    (nothing, {"spatial_key": "spacial"}, "Did you mean 'spatial'"),
    (nothing, {"preset": "papr"}, "Did you mean 'paper'"),
    (nothing, {"n_latent": 0}, "n_latent must be"),
    (nothing, {"train_kwargs": {"max_epochs": 0}}, "max_epochs must be"),
]


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(
        "tissuevi.base._training.TrainRunner", lambda *a, **k: pytest.fail("trained")
    )


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("call", ONE_CALL)
@pytest.mark.parametrize(("spoil", "options", "message"), BAD_INPUT)
def test_bad_input_is_named_and_the_data_is_left_alone(tissue, call, spoil, options, message):
    spoil(tissue)
    before = tissue.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        call(tissue, 3, **options)
    pd.testing.assert_frame_equal(tissue.obs, before.obs)
    pd.testing.assert_frame_equal(tissue.var, before.var)
    pd.testing.assert_frame_equal(tissue.to_df(), before.to_df())
    assert set(tissue.obsm) == set(before.obsm)
    assert all(key.startswith("_scvi") for key in tissue.uns)


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_domains": 500}, "too many for 400 spots"),
        ({"n_domains": 2.5}, "whole number"),
        ({"method": "leidn"}, "Did you mean 'leiden'"),
        ({"data_type": "normalised"}, "Did you mean 'normalized'"),
        ({"connectivity_key": "loops"}, "has no edges"),
        ({"connectivity_key": "chain", "pool_size": 4}, "Pools have their own graph"),
        ({"modalities": ["rna"]}, "Only a MuData"),
        ({"preset": "paper", "n_heads": 7}, "must divide"),
    ],
)
def test_bad_domain_options(tissue, options, message):
    tissue.obsp["loops"] = sparse.eye(400, format="csr")
    tissue.obsp["chain"] = sparse.eye(400, k=1, format="csr")
    with pytest.raises(ValueError, match=message):
        tvi.tl.spatial_domains(tissue, **options)


def with_repeated_names(adata):
    adata.var["gene_ids"] = adata.var_names
    adata.var_names = ["gene0", "gene0", *adata.var_names[2:]]
    return adata[:, ::-1].copy()


def with_matrix(convert):
    return lambda adata: ad.AnnData(convert(adata.X), adata.obs, adata.var, obsm=dict(adata.obsm))


def with_coordinates(convert):
    def change(adata):
        adata.obsm["spatial"] = convert(pd.DataFrame(adata.obsm["spatial"], adata.obs_names))
        return adata

    return change


@pytest.mark.parametrize(
    "variant",
    [
        with_matrix(lambda x: x.toarray().astype(np.uint8)),
        with_matrix(lambda x: x.toarray().astype(np.float16)),
        with_matrix(lambda x: sparse.csc_array(x, dtype=float)),
        with_coordinates(lambda table: table.astype(str)),
        with_coordinates(lambda table: table.to_numpy() / 1000 + 7),
        lambda adata: adata[:, ::-1],
        with_repeated_names,
    ],
)
@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning", "ignore:Variable names")
def test_ordinary_variants_give_the_clean_result(tissue, variant):
    changed = variant(tissue.copy())
    for adata in (tissue, changed):
        tvi.tl.spatial_domains(adata, 3, train_kwargs={"max_epochs": 5})
    np.testing.assert_allclose(changed.obsm["X_gaaest"], tissue.obsm["X_gaaest"], atol=0.02)
    assert changed.obs["spatial_domain"].tolist() == tissue.obs["spatial_domain"].tolist()


def test_empty_spots_and_genes_get_finite_results_and_no_domain_of_their_own(tissue):
    counts = tissue.X.toarray()
    counts[::37], counts[:, :5] = 0, 0
    counts[37, 9] = 1
    tissue.X = counts
    tissue.obsm["spatial"][1] = tissue.obsm["spatial"][2]
    tvi.tl.spatial_domains(tissue, 3)
    assert tvi.tl.domain_metrics(tissue, reference_key="domain")["ARI"] > 0.7
    vae = tvi.tl.gene_patterns(tissue)
    for result in (
        tissue.obsm["X_gaaest"],
        tissue.varm["X_convvae"],
        vae.get_normalized_expression(),
    ):
        assert np.isfinite(result).all(axis=None)
    assert (tissue.var["spatial_pval"][:5] == 1).all()
    assert (tissue.var["spatial_score"][:5] == 0).all()


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("data_type", ["intensities", "normalized"])
def test_other_data_types(tissue, preset, data_type):
    values = tissue.X.toarray()
    tissue.X = 0.37 * values if data_type == "intensities" else np.sqrt(values) - 3
    options = {"preset": preset, "data_type": data_type, "train_kwargs": {"max_epochs": 60}}
    tvi.tl.spatial_domains(tissue, 3, **options)
    assert tvi.tl.domain_metrics(tissue, reference_key="domain")["ARI"] > 0.5


@pytest.mark.filterwarnings("ignore:Observation names")
def test_stacked_sections_need_and_respect_sample_key(tissue):
    study = ad.concat({"a": tissue, "b": tissue}, label="slide")
    with pytest.raises(ValueError, match=r"barcodes repeat.*sample_key='slide'"):
        tvi.tl.spatial_domains(study, 3)
    model = tvi.tl.spatial_domains(study, 3, sample_key="slide")
    assert model.get_attention()[:400, 400:].nnz == 0
    labels = study.obs["spatial_domain"].tolist()
    assert labels[:400] == labels[400:]
    assert model.predict(tissue).tolist() == labels[:400]
