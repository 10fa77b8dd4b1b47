import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import tissuevi as tvi


def cohort(conditions, folds=None, patients=None, seed=0, own=0.3):
    """Six domains. Patients differ in their shares, and in their numbers of spots."""
    rng, parts = np.random.default_rng(seed), []
    patients = range(len(conditions)) if patients is None else patients
    levels = np.geomspace(1, 20, 6) * rng.lognormal(sigma=own, size=(len(conditions), 6))
    for patient, condition in zip(patients, conditions, strict=True):
        shares = levels[patient] * (folds or {}).get(condition, 1)
        domains = rng.choice(list("abcdef"), rng.integers(2000, 9000), p=shares / shares.sum())
        parts.append(
            pd.DataFrame({"patient": patient, "condition": condition, "spatial_domain": domains})
        )
    return ad.AnnData(obs=pd.concat(parts, ignore_index=True).rename(index=str))


def test_patients_that_differ_are_no_effect():
    tables = [
        tvi.tl.compare_conditions(cohort("xxxyyyyzz", seed=n), "condition") for n in range(60)
    ]
    assert stats.kstest(pd.concat(tables)["pval"], "uniform").statistic < 0.08
    assert (pd.concat(tables)["pval"] < 0.05).mean() < 0.08


def test_a_domain_that_grows_does_not_make_the_others_shrink():
    adata = cohort("xxxxxyyyyy", {"y": [1, 1, 1, 1, 1, 4]}, own=0.15)
    table = tvi.tl.compare_conditions(adata, "condition", patient_key="patient")
    assert table.index[table["qval"] < 0.05].tolist() == ["f"]
    assert table["effect"]["f"] == pytest.approx(2, abs=0.4)
    flipped = tvi.tl.compare_conditions(adata, "condition", reference="y")
    np.testing.assert_allclose(flipped[["effect", "pval"]], table[["effect", "pval"]] * [-1, 1])
    shares = pd.crosstab(adata.obs["patient"], adata.obs["spatial_domain"], normalize="index")
    np.testing.assert_allclose(table["share y"], shares[5:].mean())
    points = tvi.pl.comparison(adata, "condition")[5].collections[0].get_offsets()
    np.testing.assert_allclose(points[:, 1], 100 * shares["f"])


def test_pairs_reveal_what_the_patients_own_differences_hide():
    adata = cohort("xxxxxyyyyy", {"y": [1, 1, 1, 1, 1.6, 1]}, [*range(5)] * 2, own=1)
    assert tvi.tl.compare_conditions(adata, "condition")["qval"]["e"] < 0.05
    adata.obs["sample"] = adata.obs["patient"].astype(str) + adata.obs["condition"]
    assert tvi.tl.compare_conditions(adata, "condition", "sample")["qval"]["e"] > 0.1


@pytest.mark.parametrize("conditions", ["xy", "xxxxy"])
def test_one_patient_a_side_is_refused(conditions):
    with pytest.raises(ValueError, match=r"fewer than two patients.*not replicates"):
        tvi.tl.compare_conditions(cohort(conditions), "condition")


def test_pseudobulk_sums_whole_counts_and_keeps_what_describes_a_row():
    study = tvi.datasets.synthetic_study(4, 100, 20, 3)
    study.obs["patient"] = study.obs["section"].map({"s1": "p", "s3": "p", "s2": "q", "s4": "r"})
    study.obs.loc[study.obs_names[:5], "domain"] = np.nan
    bulk = tvi.tl.domain_pseudobulk(study, "patient", "domain")
    groups = study.to_df().groupby([study.obs["patient"], study.obs["domain"]], observed=True)
    np.testing.assert_array_equal(bulk.X, groups.sum())
    assert bulk.X.dtype == np.int64
    assert bulk.obs["n_spots"].tolist() == groups.size().tolist()
    assert set(bulk.obs) == {"patient", "domain", "condition", "n_spots"}
    assert bulk.obs_names.is_unique
