"""Columns that are no genes, genes under other names, and other forms of the same data."""

import anndata as ad
import dask.array
import numpy as np
import pandas as pd
import pytest

import tissuevi as tvi

SHORT = {"train_kwargs": {"max_epochs": 4, "enable_progress_bar": False}}


def with_columns(tissue, names, kind):
    loud = np.random.default_rng(0).poisson(tissue.obsm["spatial"][:, :1] / 10, (400, len(names)))
    extra = ad.AnnData(loud, tissue.obs, pd.DataFrame({"feature_types": kind}, index=names))
    tissue.var["feature_types"] = "protein_coding"
    return ad.concat([tissue, extra], axis=1, merge="first")


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["CD3", "CD4"], "Antibody Capture"),
        (["a", "b"], "Unassigned Codeword"),
        (["NegPrb3", "Blank-12", "SystemControl7", "Negative1"], "protein_coding"),
    ],
)
def test_antibodies_and_controls_change_nothing_and_stay_in_the_object(tissue, names, kind):
    both = with_columns(tissue, names, kind)
    with pytest.warns(UserWarning, match=f"{len(names)} columns are antibodies or controls"):
        tvi.tl.spatial_domains(both, 3, **SHORT)
    tvi.tl.spatial_domains(tissue, 3, **SHORT)
    np.testing.assert_allclose(both.obsm["X_gaaest"], tissue.obsm["X_gaaest"], atol=1e-4)
    pd.testing.assert_frame_equal(*map(tvi.tl.domain_markers, (both, tissue)))
    with pytest.warns(UserWarning, match="left out"):
        tvi.tl.gene_patterns(both, **SHORT)
    assert both.var["spatial_pval"].isna().tolist() == [False] * 80 + [True] * len(names)
    assert both.var["spatial_module"][names].isna().all()
    assert both[:, names].X.sum() > 0


def test_antibodies_make_a_second_modality(tissue):
    mdata = tvi.io.split_modalities(with_columns(tissue, ["CD3", "CD4", "CD8"], "Antibody Capture"))
    model = tvi.tl.spatial_domains(mdata, 3, **SHORT)
    assert list(model.get_reconstructed_expression(modality="protein")) == ["CD3", "CD4", "CD8"]


@pytest.mark.parametrize("excluded", ["unwanted", pd.Index(["gene0", "gene1"])])
def test_excluded_genes_are_as_good_as_absent_also_after_loading(tissue, excluded, tmp_path):
    tissue.var["unwanted"] = np.arange(80) < 2
    without = tissue[:, 2:].copy()
    tvi.tl.spatial_domains(tissue, 3, exclude_genes=excluded, **SHORT).save(tmp_path)
    tvi.tl.spatial_domains(without, 3, **SHORT)
    assert "gene0" not in set(tvi.tl.domain_markers(tissue)["names"])
    without.var = without.var[[]]
    latent = tvi.GAAEST.load(tmp_path, without).get_latent_representation()
    np.testing.assert_allclose(latent, without.obsm["X_gaaest"], atol=1e-4)
    with pytest.raises(KeyError, match="Did you mean 'gene7'"):
        tvi.GAAEST.setup_anndata(tissue, exclude_genes=["gen7"])


def test_genes_are_matched_by_id_version_and_case_or_the_cause_is_named(tissue, train_gaaest):
    ids = [f"ENSG{number:05d}" for number in range(80)]
    nameless = train_gaaest(tissue.copy(), 2)
    tissue.var["gene_ids"] = ids
    model = train_gaaest(tissue, 2)
    for names in (tissue.var_names.str.upper(), [f"{name}.7" for name in ids]):
        other = tissue.copy()
        other.var = pd.DataFrame(index=names)
        found = model.get_latent_representation(other[:, ::-1])
        np.testing.assert_allclose(found, model.get_latent_representation(), atol=1e-5)
    with pytest.raises(ValueError, match="by Ensembl ID, and the other by symbol"):
        nameless.get_latent_representation(other)


def test_fields_of_view_on_top_of_each_other_are_refused_under_any_key(tissue):
    fields, local = np.divmod(tissue.obsm["spatial"], 1000)
    tissue.obs["FOV"], tissue.obs["slide"] = fields @ [1, 10], "one"
    tissue.obsm["on_slide"], tissue.obsm["spatial"] = tissue.obsm["spatial"], local
    with pytest.raises(ValueError, match=r"fields of view in obs\['FOV'\].*spatial_key='on_slide'"):
        tvi.GAAEST.setup_anndata(tissue, sample_key="slide")
    tvi.GAAEST.setup_anndata(tissue, sample_key="slide", spatial_key="on_slide")


def test_sparse_blocks_in_dask_give_the_same_result(tissue):
    lazy = tissue.copy()
    lazy.X = dask.array.from_array(tissue.X, chunks=(150, -1), asarray=False)
    for adata in (lazy, tissue):
        tvi.tl.spatial_domains(adata, 3, **SHORT)
    np.testing.assert_array_equal(lazy.obsm["X_gaaest"], tissue.obsm["X_gaaest"])
