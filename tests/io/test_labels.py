import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import shapely

import tissuevi as tvi


@pytest.mark.parametrize("suffix", ["csv", "geojson"])
@pytest.mark.parametrize("layout", ["hex", "square", "cells"])
def test_every_spot_keeps_its_label_even_where_they_are_scattered(tmp_path, layout, suffix):
    adata = tvi.datasets.synthetic_tissue(2500, 2, layout=layout)
    rng, labels = np.random.default_rng(0), adata.obs["domain"].astype(object)
    labels[rng.random(2500) < 0.1], labels[rng.random(2500) < 0.02] = "=odd, one", np.nan
    adata.obs["region"] = labels
    with pytest.warns(UserWarning, match="not unique"):
        study = ad.concat({"a": adata, "b": adata[:900]}, label="slide")
    study.obs.iloc[2500:, study.obs.columns.get_loc("region")] = "b only"
    path, options = tmp_path / f"labels.{suffix}", {"sample_key": "slide", "scale": 4.7}
    tvi.io.write_labels(study, path, "region", **options)
    found = tvi.io.read_labels(study, path, **options)
    assert found.astype(object).fillna("").tolist() == study.obs["region"].fillna("").tolist()
    tvi.io.write_labels(study, path, "region", section="b", **options)
    found = tvi.io.read_labels(study, path, section="b", **options)
    assert found.notna().tolist() == (study.obs["slide"] == "b").tolist()


def test_outlines_are_valid_annotations_with_holes_parts_and_the_right_area(tmp_path):
    adata = tvi.datasets.synthetic_tissue(3600, 2, layout="square")
    points = adata.obsm["spatial"] @ [1, 1j]
    is_nest = (abs(points - 1500 - 1500j) < 600) | (abs(points - 4000 - 1500j) < 600)
    adata.obs["spatial_domain"] = np.where(is_nest, "nest", "stroma")
    adata = adata[abs(points - 3000 - 4000j) > 700].copy()
    tvi.io.write_labels(adata, tmp_path / "out.geojson", scale=2)
    features = json.loads((tmp_path / "out.geojson").read_text())["features"]
    nest, stroma = (shapely.geometry.shape(feature["geometry"]) for feature in features)
    assert features[0]["properties"]["classification"]["name"] == "nest"
    assert shapely.is_valid([nest, stroma]).all()
    assert (len(nest.geoms), len(stroma.geoms), len(stroma.geoms[0].interiors)) == (2, 1, 3)
    assert nest.area == pytest.approx(is_nest.sum() * 200**2, rel=0.01)


def test_qupaths_nested_outlines_derived_classes_and_strokes(tissue, tmp_path):
    shapes = {
        "Tumor: Positive": shapely.box(440, 300, 960, 800),
        "Stroma": shapely.box(-10, -10, 1500, 1500),
        "Vessel": shapely.LineString([(0, 1645), (1900, 1645)]),
    }
    features = [
        {
            "geometry": shape.__geo_interface__,
            "properties": {"classification": {"names": name.split(": ")}},
        }
        for name, shape in shapes.items()
    ]
    (tmp_path / "marks.geojson").write_text(json.dumps(features))
    labels, (x, y) = (
        tvi.io.read_labels(tissue, tmp_path / "marks.geojson"),
        tissue.obsm["spatial"].T,
    )
    assert (labels == "Tumor: Positive").tolist() == (
        (abs(x - 700) < 260) & (abs(y - 550) < 250)
    ).tolist()
    assert (labels == "Vessel").tolist() == (y > 1600).tolist()
    tissue.obsm["spatial"] += 10_000
    with pytest.raises(ValueError, match=r"outlines span x -10 to 19.*spots x 10000 to .*scale="):
        tvi.io.read_labels(tissue, tmp_path / "marks.geojson")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Barcode,region\nspot1,3.0\nspot2,3.1\nspot4,Größe\n", "utf-8"),
        ("Barcode;region;\r\nspot1;3;\r\nspot2;3,1;\r\n;;\r\nspot4;Größe ;\r\n", "cp1252"),
        (
            "My marks\n\nBarcode\tregion\nspot1\t3\nspot2\t3.1\nspot4\tGröße\nspot4\tGröße\n",
            "utf-16",
        ),
        (',cell_id,group\n0,"spot1",3.0\n1,spot2,3.1\n2,spot4,Größe\n3,spot5,\n', "utf-8-sig"),
        ("region,Barcode\n3.0,spot1\n3.1\xa0,spot2\nGro\u0308ße,spot4", "utf-8"),
        ("spot1,3.0\nspot2,3.1\nspot4,Größe", "utf-8"),
    ],
)
def test_tables_from_a_spreadsheet_read_like_clean_ones(tissue, tmp_path, text, encoding):
    tissue.obs["spatial_domain"] = ["3.0", "3.1"] * 200
    (tmp_path / "marks.csv").write_bytes(text.encode(encoding))
    labels = tvi.io.read_labels(tissue, tmp_path / "marks.csv").dropna()
    assert labels.to_dict() == {"spot1": "3.0", "spot2": "3.1", "spot4": "Größe"}


def test_xenium_cells_go_by_their_ids_and_a_mismatch_shows_both_kinds(tissue, tmp_path):
    tissue.obs["cell_id"] = [f"aaab{number}-1" for number in range(400)]
    tvi.io.write_labels(tissue, path := tmp_path / "groups.csv", "domain")
    assert pd.read_csv(path).columns.tolist() == ["cell_id", "group"]
    assert tvi.io.read_labels(tissue, path).tolist() == tissue.obs["domain"].tolist()
    del tissue.obs["cell_id"]
    with pytest.raises(ValueError, match=r"It names 'aaab0-1'.*data has 'spot0'"):
        tvi.io.read_labels(tissue, path)
