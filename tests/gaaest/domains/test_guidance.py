"""Domains from a few marks, nested domains, and niches from cell types."""

import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score as ari

import tissuevi as tvi
from tissuevi.cli import main

QUIET = {"train_kwargs": {"enable_progress_bar": False}}


@pytest.fixture(scope="module")
def model(train_gaaest):
    return train_gaaest(tvi.datasets.synthetic_tissue(2000, 200, 5, depth=200))


def marks(truth, n=10):
    return truth.groupby(truth, observed=True).sample(n, random_state=0)


def test_a_few_marks_label_all_in_their_terms_and_are_saved(model, tmp_path):
    truth = model.adata.obs["domain"]
    given = marks(truth)
    given.iloc[::10] = given.iloc[::-10].to_numpy()
    labels = model.learn_domains(given)
    assert (labels == truth).mean() > 0.9
    confidence = model.predict(soft=True).max(axis=1)
    assert confidence[labels != truth].mean() < confidence[labels == truth].mean() - 0.1
    model.save(tmp_path)
    pd.testing.assert_series_equal(tvi.GAAEST.load(tmp_path).predict(model.adata.copy()), labels)


def test_one_patch_a_class_is_enough_and_the_unmarked_gets_a_new_name(model):
    truth, points = model.adata.obs["domain"], model.adata.obsm["spatial"]
    along = pd.Series(np.abs(points[:, 0] - 1000), truth.index)[truth != "nucleus"]
    scribbles = truth[along.groupby(truth, observed=True).nsmallest(8).index.get_level_values(1)]
    labels = model.learn_domains(scribbles, n_new=1)
    assert (labels.astype(str).replace("new 1", "nucleus") == truth).mean() > 0.85


def test_one_marked_section_labels_a_pooled_study():
    study = tvi.datasets.synthetic_study(3, 2500, 150, 4, depth=60)
    study.obs["marks"] = study.obs["domain"].cat.codes.where(study.obs["section"] == "s1")
    tvi.tl.spatial_domains(study, labels_key="marks", batch_key="section", pool_size=4, **QUIET)
    assert (study.obs["spatial_domain"] == study.obs["domain"].cat.codes.astype(str)).mean() > 0.88


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (pd.Series({"spot1": "a"}), "name 1 domains"),
        (pd.Series({"spot1": "a", "other": "b"}), "data lacks: 'other'"),
        ("domian", "Did you mean 'domain'"),
    ],
)
def test_unusable_marks_are_named(model, labels, message):
    with pytest.raises((ValueError, KeyError), match=message):
        model.learn_domains(labels)


def test_a_split_leaves_the_rest_and_the_tree_is_kept(model, tmp_path):
    truth = model.adata.obs["domain"]
    coarse = truth.astype(str).replace(
        {"layer 2": "low", "layer 1": "low", "layer 4": "up", "layer 3": "up"}
    )
    before = model.learn_domains(marks(coarse, 30))
    chances = model.predict(soft=True)
    once = model.split_domain("low", 2)
    assert once[before != "low"].tolist() == before[before != "low"].tolist()
    assert set(once[before == "low"]) == {"low.0", "low.1"}
    np.testing.assert_allclose(
        model.predict(soft=True).filter(like="low").sum(axis=1), chances["low"]
    )
    twice = model.split_domain("up")
    assert ari(truth, twice) > 0.8
    model.rename_domains({"low.1": "L1/2", "up.0": "L1/2"})
    labels = model.split_domain("L1/2", 2)
    assert ari(twice, labels) > 0.95
    model.save(tmp_path)
    pd.testing.assert_series_equal(tvi.GAAEST.load(tmp_path, model.adata.copy()).predict(), labels)
    with pytest.raises(KeyError, match="'low' is not in"):
        model.split_domain("low")


def test_niches_need_only_a_column_of_cell_types():
    cells, rng = tvi.datasets.synthetic_tissue(3000, 5, 3, layout="cells"), np.random.default_rng(0)
    mixes = np.array([[6, 1, 1, 2, 0], [1, 6, 1, 2, 0], [1, 1, 2, 0, 6]]) / 10
    types = rng.multinomial(1, mixes[cells.obs["domain"].cat.codes]).argmax(axis=1)
    bare = ad.AnnData(
        obs=cells.obs.assign(kind=np.array(list("ABCDE"))[types]), obsm=dict(cells.obsm)
    )
    model = tvi.tl.spatial_domains(bare, 3, cell_type_key="kind", **QUIET)
    assert ari(bare.obs["domain"], bare.obs["spatial_domain"]) > 0.7
    biopsy = bare[bare.obs["domain"] != "nucleus"].copy()
    assert "E" not in set(biopsy.obs["kind"])
    assert (model.predict(biopsy) == biopsy.obs["spatial_domain"]).mean() > 0.85


@pytest.mark.parametrize("name", ["marks.csv", "marks.geojson"])
def test_the_command_learns_from_a_viewers_file(tissue, tmp_path, name):
    tissue.write_h5ad(tmp_path / "in.h5ad")
    given, points = (
        marks(tissue.obs["domain"]),
        pd.DataFrame(tissue.obsm["spatial"], tissue.obs_names),
    )
    given.rename_axis("Barcode").to_csv(tmp_path / "marks.csv")
    square = 30 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])
    features = [
        {
            "geometry": {
                "type": "Polygon",
                "coordinates": [(points.loc[spot].to_numpy() + square).tolist()],
            },
            "properties": {"classification": {"name": label}},
        }
        for spot, label in given.items()
    ]
    (tmp_path / "marks.geojson").write_text(json.dumps({"features": features}))
    assert tvi.io.read_labels(tissue, tmp_path / name).dropna().to_dict() == given.to_dict()
    main(
        [
            "domains",
            str(tmp_path / "in.h5ad"),
            "--labels",
            str(tmp_path / name),
            "--out",
            str(tmp_path),
        ]
    )
    assert (
        pd.read_csv(tmp_path / "domains.csv")["spatial_domain"].to_numpy() == tissue.obs["domain"]
    ).mean() > 0.85
