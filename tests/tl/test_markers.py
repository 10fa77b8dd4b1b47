import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import tissuevi as tvi


def drawn(labels, folds=1, depths=1, *, shape=3.0, n_genes=1000, seed=0):
    """Negative binomial counts of genes from very rare to abundant."""
    rng = np.random.default_rng(seed)
    depths = depths * rng.lognormal(sigma=0.5, size=len(labels))
    means = np.outer(depths, np.geomspace(0.005, 20, n_genes)) * folds
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(rng.gamma(shape, means / shape))))
    adata.obs["group"] = pd.Categorical(labels)
    return adata


def called(adata, group, **options):
    table = tvi.tl.domain_markers(adata, "group", **options)
    return set(table["names"][(table["group"] == group) & (table["pvals_adj"] < 0.05)].astype(int))


@pytest.mark.parametrize("shape", [0.5, 100])
@pytest.mark.parametrize("size", [3, 20, 500])
def test_neither_depth_nor_a_small_group_makes_markers(size, shape):
    inside = np.arange(1500) < size
    adata = drawn(inside, depths=np.where(inside, 0.2 if size > 100 else 3, 1), shape=shape)
    table = tvi.tl.domain_markers(adata, "group")
    assert (table["pvals"] < 0.05).mean() < 0.065
    assert (table["pvals_adj"] < 0.05).sum() <= 2


def test_poisson_counts_give_the_binomial_test():
    inside = np.arange(2000) < 300
    adata = drawn(inside, shape=1e9, n_genes=15)
    adata.X = sparse.csr_matrix(np.random.default_rng(0).binomial(adata.X.toarray(), 0.5))
    counts = adata.X.toarray()
    table = tvi.tl.domain_markers(adata, "group").query("group == 'True'").set_index("names")
    share = counts[inside].sum() / counts.sum()
    expected = stats.binom.sf(counts[inside].sum(axis=0) - 1, counts.sum(axis=0), share)
    np.testing.assert_allclose(table["pvals"][adata.var_names][:10], expected[:10], atol=0.04)


def test_markers_come_first_with_their_fold_and_shares_and_flat_genes_are_none():
    inside, is_marker = np.arange(1200) < 400, np.arange(1000) % 10 == 0
    adata = drawn(inside, np.where(np.outer(inside, is_marker), 4, 1))
    table = tvi.tl.domain_markers(adata, "group", n_genes=40).query("group == 'True'")
    genes = table["names"].astype(int).to_numpy()
    assert len(genes) == 40
    assert is_marker[genes].all()
    assert table["scores"].is_monotonic_decreasing
    assert (table["scores"] < table["logfoldchanges"]).all()
    assert table["logfoldchanges"].median() == pytest.approx(np.log2(4 / 1.3), abs=0.15)
    is_seen = adata.X[:, genes].toarray() > 0
    np.testing.assert_allclose(table["pct_nz_group"], is_seen[inside].mean(axis=0), 1e-6)
    np.testing.assert_allclose(table["pct_nz_reference"], is_seen[~inside].mean(axis=0), 1e-6)
    assert len(called(adata, "False")) <= 2


def test_a_marker_holds_across_sections_and_a_batch_effect_is_none():
    section = np.arange(2000) // 500
    inside = np.arange(2000) % 500 < np.where(section == 0, 400, 100)
    folds = np.random.default_rng(1).lognormal(sigma=0.5, size=(4, 1000))[section]
    folds[inside, 900:910] *= 3
    folds[inside & (section == 1), 800:810] *= 8
    adata = drawn(inside, folds)
    adata.obs["section"] = section
    assert called(adata, "True", sample_key="section") == set(range(900, 910))
    assert len(called(adata, "True")) > 100


def test_a_domain_that_fills_its_section_is_compared_with_the_others():
    inside = np.arange(900) < 300
    adata = drawn(inside, np.where(np.outer(inside, np.arange(1000) // 10 == 80), 3, 1))
    adata.obs["section"] = np.arange(900) // 300
    assert called(adata, "True", sample_key="section") >= set(range(800, 810))


def test_values_used_as_given_are_tested_by_their_means():
    inside, values = np.arange(600) < 150, np.random.default_rng(0).normal(size=(600, 200))
    values[inside, :5] += 1
    adata = ad.AnnData(values, pd.DataFrame({"group": inside}, map(str, range(600))))
    table = tvi.tl.domain_markers(adata, "group", data_type="normalized").query("group == 'True'")
    assert set(table["names"][:5]) == set("01234")
    expected = stats.ttest_ind(values[inside], values[~inside], alternative="greater").pvalue
    np.testing.assert_allclose(
        table.set_index("names")["pvals"][adata.var_names], expected, atol=0.02
    )


def test_the_dot_plot_shows_the_best_markers_in_every_domain(tissue):
    ax = tvi.pl.markers(tissue, "domain", n_genes=2)
    table = tvi.tl.domain_markers(tissue, "domain")
    genes = [label.get_text() for label in ax.get_xticklabels()]
    assert set(genes) == set(table.groupby("group", observed=True).head(2)["names"])
    folds = table.pivot(index="group", columns="names", values="logfoldchanges")[genes].to_numpy()
    dots = ax.collections[0]
    columns, rows = np.asarray(dots.get_offsets()).astype(int).T
    assert len(rows) == folds.size
    red, _, blue, _ = dots.get_facecolors().T
    np.testing.assert_array_equal(red > blue, folds[rows, columns] > 0)


@pytest.mark.parametrize("sample_key", [None, "section"])
def test_a_backed_file_read_in_blocks_gives_the_same_markers(tmp_path, monkeypatch, sample_key):
    study = tvi.datasets.synthetic_study(3, 225, 40, 3)
    expected = tvi.tl.domain_markers(study, "domain", sample_key=sample_key)
    study.write_h5ad(tmp_path / "study.h5ad")
    monkeypatch.setattr("tissuevi.tl._markers.BLOCK_ENTRIES", 2000)
    backed = ad.read_h5ad(tmp_path / "study.h5ad", backed="r")
    found = tvi.tl.domain_markers(backed, "domain", sample_key=sample_key)
    pd.testing.assert_frame_equal(found, expected, rtol=1e-6)
