"""Vendor output, stores and studies, through `tvi.io` and the command line."""

import gzip
import json
import shutil

import anndata as ad
import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import io as scipy_io
from sklearn.metrics import adjusted_rand_score as ari

import tissuevi as tvi
from tissuevi.cli import main


def write_h5(adata, path):
    counts = adata.X.tocsr()
    with h5py.File(path, "w") as file:
        matrix = file.create_group("matrix")
        matrix.update(data=counts.data, indices=counts.indices, indptr=counts.indptr)
        matrix.update(shape=adata.shape[::-1], barcodes=adata.obs_names.to_numpy("S"))
        matrix.create_group("features").update(
            name=adata.var_names.to_numpy("S"),
            id=np.array([f"ENS{number}" for number in range(adata.n_vars)], "S"),
            feature_type=np.array(["Gene Expression"] * adata.n_vars, "S"),
            genome=np.array(["mm10"] * adata.n_vars, "S"),
        )


def write_mtx(adata, folder, suffix):
    folder.mkdir()
    opener = gzip.open if suffix else open
    features = (
        f"ENS{number}\t{name}\tGene Expression" for number, name in enumerate(adata.var_names)
    )
    for name, lines in (("barcodes", adata.obs_names), ("features", features)):
        with opener(folder / f"{name}.tsv{suffix}", "wt") as file:
            file.write("\n".join(lines) + "\n")
    with opener(folder / f"matrix.mtx{suffix}", "wb") as file:
        scipy_io.mmwrite(file, adata.X.T)


def space_ranger(
    adata, folder, matrix="filtered_feature_bc_matrix.h5", table="tissue_positions.csv", image=True
):
    (folder / "spatial").mkdir(parents=True)
    if matrix.endswith(".h5"):
        write_h5(adata, folder / matrix)
    else:
        write_mtx(adata, folder / matrix.removesuffix(".gz"), ".gz" * matrix.endswith(".gz"))
    x, y = adata.obsm["spatial"].T
    positions = pd.DataFrame({"barcode": adata.obs_names, "in_tissue": (np.arange(len(x)) > 2) * 1})
    positions[["array_row", "array_col"]] = np.rint(np.column_stack([y / 86.6, x / 50])).astype(int)
    positions = positions.assign(pxl_row_in_fullres=y, pxl_col_in_fullres=x)[::-1]
    if table.endswith(".parquet"):
        positions.to_parquet(folder / "spatial" / table)
    else:
        positions.to_csv(folder / "spatial" / table, index=False, header="list" not in table)
    (folder / "spatial/scalefactors_json.json").write_text(
        json.dumps({"tissue_lowres_scalef": 0.01})
    )
    if image:
        plt.imsave(folder / "spatial/tissue_lowres_image.png", np.full((20, 20, 3), 0.5))
    return folder


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("inner", "options"),
    [
        ("", {"table": "tissue_positions_list.csv"}),
        ("outs", {"matrix": "raw_feature_bc_matrix", "image": False}),
        ("outs", {"matrix": "filtered_feature_bc_matrix.gz"}),
        ("", {"matrix": "GSM1_filtered_feature_bc_matrix.h5"}),
        ("outs/binned_outputs/square_008um", {"table": "tissue_positions.parquet"}),
    ],
)
def test_space_ranger_folders(tissue, tmp_path, inner, options):
    tissue.var_names = ["NA", "NA", *tissue.var_names[2:]]
    space_ranger(tissue, tmp_path / "cortex" / inner, **options)
    found = tvi.io.read(tmp_path / "cortex")
    np.testing.assert_array_equal(found.X.toarray(), tissue.X.toarray())
    np.testing.assert_allclose(found.obsm["spatial"], tissue.obsm["spatial"])
    assert found.var_names.tolist() == tissue.var_names.tolist()
    assert found.var["gene_ids"].is_unique
    assert found.obs["in_tissue"].sum() == 397
    assert len(found.uns["spatial"]["cortex"]["images"]) == options.get("image", True)


def test_a_positions_table_that_went_through_a_spreadsheet(tissue, tmp_path):
    table = space_ranger(tissue, tmp_path) / "spatial/tissue_positions.csv"
    pd.read_csv(table).to_csv(table, index=False, quoting=1, encoding="utf-8-sig")
    np.testing.assert_allclose(tvi.io.read(tmp_path).obsm["spatial"], tissue.obsm["spatial"])


def test_visium_hd_bins_are_chosen_by_size(tissue, tmp_path):
    for size, n_bins in (("002", 400), ("008", 300), ("016", 200)):
        space_ranger(tissue[:n_bins], tmp_path / f"binned_outputs/square_{size}um")
    assert tvi.io.read(tmp_path).n_obs == 300
    main(["genes", str(tmp_path), "--out", str(tmp_path / "out"), "--bin-size", "16"])
    assert ad.read_h5ad(tmp_path / "out/genes.h5ad").n_obs == 197
    with pytest.raises(ValueError, match=r"no bins of 4 µm.*\[2, 8, 16\]"):
        tvi.io.read(tmp_path, bin_size=4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace("spot7,", "other,"), "no position for 1 of 400 barcodes"),
        (lambda text: text.replace("spot7,1,", "spot7,yes,"), "row of 'spot7'"),
        (
            lambda text: text.replace(",", ";"),
            "comma-separated columns",
        ),
    ],
)
def test_a_damaged_positions_table_is_named(tissue, tmp_path, spoil, message):
    table = space_ranger(tissue, tmp_path) / "spatial/tissue_positions.csv"
    table.write_text(spoil(table.read_text()))
    with pytest.raises(ValueError, match=message):
        tvi.io.read(tmp_path)


def test_several_inputs_make_a_study_with_a_loupe_file_for_each(tmp_path, capsys):
    study, folders = tvi.datasets.synthetic_study(2, 400, 80, 3, depth=400), []
    for name, rows in (("case", slice(400)), ("=control", slice(400, None))):
        section = study[rows].copy()
        section.obs_names = [f"AAC{number}-1" for number in range(400)]
        folders.append(str(space_ranger(section, tmp_path / name / "outs")))
    out = tmp_path / "out"
    main(["domains", *folders, "--out", str(out), "--n-domains", "3"])
    assert "name the batches with --batch-key." in capsys.readouterr().err
    main(
        [
            "domains",
            *folders,
            "--out",
            str(out),
            "--n-domains=3",
            "--batch-key=section",
            "--overwrite",
        ]
    )

    result = ad.read_h5ad(out / "domains.h5ad")
    assert ari(study.obs["domain"][np.arange(800) % 400 > 2], result.obs["spatial_domain"]) > 0.8
    loupe = pd.read_csv(out / "domains_by_section/case.csv", dtype=str)
    assert loupe.columns.tolist() == ["Barcode", "spatial_domain"]
    assert loupe.iloc[0].tolist() == ["AAC3-1", result.obs["spatial_domain"].iloc[0]]
    assert pd.read_csv(out / "domains_composition.csv")["section"].tolist() == ["case", "'=control"]
    markers = pd.read_csv(out / "domains_markers.csv")
    expected = tvi.tl.domain_markers(result).query("pvals_adj <= 0.05")
    np.testing.assert_allclose(markers["scores"], expected["scores"], 1e-5)
    assert (markers["logfoldchanges"] > 0).all()
    assert [len(ax.images) for ax in tvi.pl.domains(result, image_key=True)] == [1, 1]


def test_xenium_gives_a_file_for_its_explorer(tmp_path):
    cells = tvi.datasets.synthetic_tissue(400, 80, 3, layout="cells", depth=400)
    cells.obs_names = [f"cell{number}-1" for number in range(400)]
    (run := tmp_path / "run").mkdir()
    write_h5(cells, run / "cell_feature_matrix.h5")
    x, y = cells.obsm["spatial"].T
    columns = {"cell_id": cells.obs_names, "x_centroid": x, "y_centroid": y, "cell_area": 50.0}
    pd.DataFrame(columns).to_parquet(run / "cells.parquet")
    main(["domains", str(run), "--out", str(tmp_path / "out"), "--n-domains", "3"])
    table = pd.read_csv(tmp_path / "out/domains.csv")
    assert table.columns.tolist() == ["cell_id", "group"]
    assert table["cell_id"].tolist() == cells.obs_names.tolist()
    assert ari(cells.obs["domain"], table["group"]) > 0.7


def test_mudata_files_and_zarr_stores(tissue, tmp_path):
    mdata, out = tvi.datasets.synthetic_multimodal(400, 80, 12, 3), tmp_path / "out"
    mdata["protein"].X = mdata["protein"].X / 7
    mdata.write(tmp_path / "both.h5mu")
    main(
        [
            "domains",
            str(tmp_path / "both.h5mu"),
            "--out",
            str(out),
            "--data-type=protein=intensities",
        ]
    )
    main(["genes", str(tmp_path / "both.h5mu"), "--out", str(out)])
    result = tvi.io.read(out / "domains.h5mu")
    labels = tvi.GAAEST.load(out / "domains_model", result).predict()
    assert labels.tolist() == result.obs["spatial_domain"].tolist()

    tissue.write_zarr(store := tmp_path / "tissue.zarr")
    pd.testing.assert_frame_equal(tvi.io.read(store).to_df(), tissue.to_df())
    with pytest.raises(SystemExit, match="inside an input"):
        main(["domains", str(store), "--out", str(store / "out")])


def segmented(cells, folder):
    cells.obs_names = [f"cellid_{number + 5:09d}-1" for number in range(cells.n_obs)]
    (folder := folder / "outs/segmented_outputs").mkdir(parents=True)
    write_h5(cells, folder / "filtered_feature_cell_matrix.h5")
    corners = np.array([[-2, -1], [1, -1], [1, 2], [-2, -1]])
    features = [
        {
            "geometry": {"type": "Polygon", "coordinates": [(point + corners).tolist()]},
            "properties": {"cell_id": number + 5},
        }
        for number, point in enumerate(cells.obsm["spatial"])
    ]
    for name in ("cell", "graphclust_annotated_cell"):
        (folder / f"{name}_segmentations.geojson").write_text(
            json.dumps({"features": features[::-1]})
        )


def geo(cells, folder):
    inner = space_ranger(cells, folder / "inner", "filtered_feature_bc_matrix")
    for path in [path for path in inner.rglob("*") if path.is_file()]:
        (folder / f"GSM7_a_{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    shutil.rmtree(inner)


def cosmx(cells, folder):
    names = pd.DataFrame(
        {"fov": np.arange(cells.n_obs) % 3 + 1, "cell_ID": np.arange(cells.n_obs) // 3 + 1}
    )
    counts = names.join(cells.to_df().reset_index(drop=True))
    pd.concat([counts[:1].assign(cell_ID=0), counts]).to_csv(
        folder / "s_exprMat_file.csv.gz", index=False
    )
    names[["CenterX_global_px", "CenterY_global_px"]] = cells.obsm["spatial"]
    names[::-1].to_csv(folder / "s_metadata_file.csv.gz", index=False)


def merscope(cells, folder):
    names = pd.Index(
        4_000_000_000_000_000_000_000 + np.arange(cells.n_obs).astype(object), name="cell"
    )
    cells.to_df().set_axis(names).to_csv(folder / "cell_by_gene.csv")
    table = pd.DataFrame(cells.obsm["spatial"], names.rename("EntityID"), ["center_x", "center_y"])
    table[::-1].to_csv(folder / "cell_metadata.csv")


def gem(cells, folder, **columns):
    counts = cells.X.tocoo()
    x, y = 2 * cells.obsm["spatial"][counts.row].T
    table = pd.DataFrame(
        {"geneID": cells.var_names[counts.col], "x": x, "y": y, "MIDCount": counts.data}
    )
    table = table.assign(**(columns or {"CellID": counts.row + 1001}))
    (folder / "chip.tissue.gem").write_text(
        "#FileFormat=GEMv0.1\n" + table.to_csv(sep="\t", index=False)
    )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("write", [segmented, geo, cosmx, merscope, gem])
def test_each_layout_gives_its_counts_and_positions(tissue, tmp_path, write, monkeypatch):
    write(tissue, tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    found = tvi.io.read("~")
    np.testing.assert_array_equal(found[:, tissue.var_names].X.toarray(), tissue.X.toarray())
    np.testing.assert_allclose(found.obsm["spatial"], tissue.obsm["spatial"], atol=1e-6)


def test_molecules_are_summed_in_bins(tissue, tmp_path):
    gem(tissue, tmp_path, ExonCount=1)
    found = tvi.io.read(tmp_path, bin_size=500)
    expected = tissue.to_df().groupby(list((tissue.obsm["spatial"] // 500).T)).sum()
    np.testing.assert_array_equal(found.to_df()[tissue.var_names], expected)
    np.testing.assert_allclose(found.obsm["spatial"], 500 * expected.index.to_frame() + 250)


def test_an_aggregate_names_its_libraries(tissue, tmp_path):
    tissue.obs_names = [f"AC{number % 200}-{number // 200 + 1}" for number in range(400)]
    table = space_ranger(tissue, tmp_path) / "spatial/tissue_positions.csv"
    table.rename(tmp_path / "aggr_tissue_positions.csv")
    (tmp_path / "aggregation.csv").write_text("library_id,molecule_h5\n11,a.h5\n1,b.h5\n")
    found = tvi.io.read(tmp_path)
    assert found.obs[tvi.io.sections_key(found)].tolist() == ["11"] * 200 + ["1"] * 200


def test_a_folder_that_does_not_fit_is_described(tissue, tmp_path):
    geo(tissue, tmp_path)
    (tmp_path / "GSM7_a_tissue_lowres_image.png.gz").write_bytes(b"cut")
    for path in list(tmp_path.iterdir()):
        shutil.copy(path, path.with_name(path.name.replace("7_a", "8_b")))
    with pytest.raises(ValueError, match=r"several samples.*Name one of these files"):
        tvi.io.read(tmp_path)
    with pytest.warns(UserWarning, match="GSM8_b_tissue_lowres_image.png.gz is damaged"):
        assert tvi.io.read(tmp_path / "GSM8_b_matrix.mtx.gz").shape == tissue.shape
    (folder := tmp_path / "run").mkdir()
    (folder / "notes.txt").touch()
    with pytest.raises(ValueError, match=r"holds 'notes\.txt', and is neither"):
        tvi.io.read(folder)
    (folder / "cell_by_gene.csv").touch()
    with pytest.raises(ValueError, match=r"as from MERSCOPE, but lacks 'cell_metadata"):
        tvi.io.read(folder)


def test_a_study_is_joined_by_any_name_of_its_genes_and_a_loss_is_told(tissue, tmp_path):
    other = tissue[:, ::-1].copy()
    other.var = pd.DataFrame(
        {"feature_name": other.var_names.str.upper()}, [f"ENSG{n}.2" for n in range(80)]
    )
    paths = [tmp_path / f"{name}.h5ad" for name in "abc"]
    for adata, path in zip((tissue, other, tissue[:, :9]), paths, strict=True):
        adata.copy().write_h5ad(path)
    np.testing.assert_array_equal(
        tvi.io.read_study(paths[:2]).X[400:].toarray(), tissue.X.toarray()
    )
    with pytest.warns(UserWarning, match="9 genes in common, of up to 80; 'c'"):
        tvi.io.read_study(paths)
