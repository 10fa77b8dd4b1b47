"""Noise, unseen tissue, gaps and artefacts: where the honest answer is "no" or "unsure"."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score as ari

import tissuevi as tvi
from tissuevi.cli import main
from tissuevi.gaaest.domains._repeats import Repeats

QUIET = {"train_kwargs": {"enable_progress_bar": False}}


def with_counts(adata, counts):
    changed = adata.copy()
    changed.X = sparse.csr_matrix(counts)
    return changed


def halves(adata):
    half = np.random.default_rng(0).binomial(adata.X.toarray(), 0.5)
    return with_counts(adata, half), with_counts(adata, adata.X.toarray() - half)


@pytest.mark.parametrize(("layout", "depth"), [("hex", 3000), ("cells", 40)])
def test_noise_with_a_pattern_of_depth_gets_one_domain(train_gaaest, layout, depth):
    adata, rng = tvi.datasets.synthetic_tissue(900, 300, 3, layout=layout), np.random.default_rng(0)
    depths = depth * 3.0 ** -adata.obs["domain"].cat.codes.to_numpy()
    adata = with_counts(adata, rng.poisson(np.outer(depths, rng.dirichlet([0.5] * 300))))
    model = train_gaaest(adata)
    with pytest.warns(UserWarning, match="No spatial structure.*one domain"):
        assert model.find_domains().nunique() == 1
    with pytest.warns(UserWarning, match="No spatial structure.*arbitrary"):
        assert model.find_domains(4).nunique() == 4
    assert model.predict(soft=True).max(axis=None) < 0.3


def test_shuffled_tissue_gets_one_domain_and_the_command_still_writes(tissue, tmp_path, capsys):
    tissue.obsm["spatial"] = np.random.default_rng(0).permutation(tissue.obsm["spatial"])
    tissue.write_h5ad(tmp_path / "in.h5ad")
    main(["domains", str(tmp_path / "in.h5ad"), "--out", str(tmp_path)])
    assert "No spatial structure" in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "domains.csv")["spatial_domain"].nunique() == 1
    assert tvi.GAAEST.load(tmp_path / "domains_model").predict(tissue).nunique() == 1


@pytest.mark.filterwarnings("error")
def test_faint_structure_is_not_taken_for_noise():
    adata = tvi.datasets.synthetic_tissue(2500, 100, 3, layout="cells", depth=8)
    tvi.tl.spatial_domains(adata, 3, **QUIET)
    assert ari(adata.obs["domain"], adata.obs["spatial_domain"]) > 0.3


def test_confidence_falls_with_the_agreement_of_a_repeat(train_gaaest):
    parts = halves(tvi.datasets.synthetic_tissue(1200, 200, 3, depth=400))
    first, second = (train_gaaest(part, seed=seed) for seed, part in enumerate(parts))
    found = {}
    for count in (3, 9):
        labels, repeat = (each.find_domains(count).cat.codes for each in (first, second))
        table = pd.crosstab(labels, repeat).to_numpy()
        agreement = table[linear_sum_assignment(table, maximize=True)].sum() / table.sum()
        found[count] = first.predict(soft=True).max(axis=1).mean(), agreement
        assert found[count][0] == pytest.approx(agreement, abs=0.05 if count == 3 else 0.25)
    assert found[9][0] < found[3][0] - 0.1
    confidence = first.predict(soft=True).max(axis=1)
    np.testing.assert_allclose(first.get_reproducibility(), confidence.groupby(labels).mean())


def test_repeats_recover_a_planted_confusion_and_keep_the_own_domain_first():
    rng, confusion = np.random.default_rng(0), np.array([[1, 0, 0], [0, 0.7, 0.3], [0, 0.2, 0.8]])
    labels = rng.integers(3, size=3000)
    others = [torch.tensor(rng.multinomial(1, confusion[labels]).argmax(axis=1)) for _ in range(8)]
    fitted = Repeats.fit(torch.tensor(60 * np.eye(3)[labels]), [(each + 1) % 3 for each in others])
    np.testing.assert_allclose(fitted.confusion, confusion, atol=0.03)
    logits = rng.normal(size=(500, 4))
    chances = Repeats(2.0, rng.dirichlet([0.3] * 4, 4)).chances(logits)
    np.testing.assert_array_equal(chances.argmax(axis=1), logits.argmax(axis=1))
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    assert chances.min() >= 0


@pytest.fixture(scope="module", params=["hex", "cells"])
def healthy(request, train_gaaest):
    """A model that never saw the nucleus, and a second measurement of the whole section."""
    seen, other = halves(
        tvi.datasets.synthetic_tissue(2000, 400, 4, layout=request.param, depth=1600)
    )
    model = train_gaaest(seen[seen.obs["domain"] != "nucleus"].copy())
    model.find_domains(3)
    return model, other


@pytest.mark.parametrize("shares", [1, 0.3, np.random.default_rng(0).uniform(0.2, 1, 400)])
def test_an_unseen_region_gets_no_label_and_the_rest_keeps_one(healthy, shares):
    model, other = healthy
    other = with_counts(other, np.random.default_rng(1).binomial(other.X.toarray(), shares))
    with pytest.warns(UserWarning, match=r"\d+ of 2000 spots are unlike the training tissue"):
        is_blank = model.predict(other).isna()
    assert is_blank[other.obs["domain"] == "nucleus"].mean() > 0.7
    assert is_blank[other.obs["domain"] != "nucleus"].mean() < 0.03
    pd.testing.assert_series_equal(model.get_novelty(other) >= 0.5, is_blank, check_names=False)


def test_another_tissue_gets_no_label_but_an_edited_copy_is_not_the_training_data(
    healthy, tmp_path
):
    model, _ = healthy
    model.save(tmp_path)
    foreign = tvi.datasets.synthetic_tissue(900, 400, 4, depth=800, seed=9)
    assert tvi.GAAEST.load(tmp_path, foreign).predict().isna().mean() > 0.95
    assert not model.get_novelty(model.adata[::-1].copy()).any()
    counts, x = model.adata.X.toarray(), model.adata.obsm["spatial"][:, 0]
    is_edited = x > np.quantile(x, 0.85)
    counts[is_edited, :40] *= 5
    assert model.predict(with_counts(model.adata, counts)).isna()[is_edited].mean() > 0.7


def test_genes_padded_with_zeros_are_missing(healthy):
    model, other = healthy
    other = other[other.obs["domain"] != "nucleus"].copy()
    counts = other.X.toarray()
    with pytest.raises(ValueError, match="genes are missing or zero throughout"):
        model.predict(with_counts(other, counts * (np.arange(400) % 2)))
    with pytest.warns(UserWarning, match="20 of the model's .* zero throughout"):
        padded = model.predict(with_counts(other, counts * (np.arange(400) >= 20)))
    assert ari(padded.astype(str), model.predict(other).astype(str)) > 0.95


def test_markers_that_a_biopsy_truly_lacks_are_not_missing(train_gaaest):
    adata = tvi.datasets.synthetic_tissue(900, 120, 3, depth=600)
    is_nucleus = (adata.obs["domain"] == "nucleus").to_numpy()
    adata = with_counts(adata, adata.X.toarray() * (is_nucleus[:, None] | (np.arange(120) >= 30)))
    model = train_gaaest(adata)
    labels = model.find_domains(3)
    assert (model.predict(adata[~is_nucleus].copy()) == labels[~is_nucleus]).mean() > 0.9


def study_with_a_tumour(batch_effect):
    study = tvi.datasets.synthetic_study(3, 625, 300, 4, batch_effect=batch_effect, depth=500)
    study = study[study.obs["domain"] != "nucleus"].copy()
    counts, is_biopsy = study.X.toarray(), (study.obs["section"] == "s3").to_numpy()
    profile = counts[is_biopsy & (study.obs["domain"] == "layer 1")].mean(axis=0)
    rates = profile * np.where(np.arange(300) % 10, 1, 5)
    counts[is_biopsy] = np.random.default_rng(0).poisson(rates, (is_biopsy.sum(), 300))
    return with_counts(study, counts), is_biopsy


def test_a_section_that_is_all_tumour_is_kept_apart_where_the_data_can_tell():
    study, is_biopsy = study_with_a_tumour(batch_effect=0.1)
    with pytest.warns(UserWarning, match="'s3' differs.*is kept"):
        tvi.tl.spatial_domains(study, 4, batch_key="section", **QUIET)
    assert (
        ari(study.obs["domain"].astype(str).mask(is_biopsy, "tumour"), study.obs["spatial_domain"])
        > 0.85
    )
    assert study.uns["spatial_domain_checks"]["message"].str.contains("only: 's3'").sum() == 1


def test_and_is_named_where_it_cannot():
    study, _ = study_with_a_tumour(batch_effect=0.7)
    tvi.GAAEST.setup_anndata(study, batch_key="section")
    with pytest.warns(UserWarning, match="The section 's3' differs.*cannot tell"):
        tvi.GAAEST(study)


@pytest.mark.parametrize("check", ["depth", "mitochondria"])
def test_a_domain_that_is_only_an_artefact_is_named(check):
    adata = tvi.datasets.synthetic_tissue(1600, 300, 3, depth=1500)
    adata.var_names = [f"MT-{n}" if n < 10 else f"gene{n}" for n in range(300)]
    is_hit = np.linalg.norm(adata.obsm["spatial"] - [800, 700], axis=1) < 650
    counts = adata.X.toarray()
    if check == "depth":
        counts[is_hit] = np.random.default_rng(0).binomial(counts[is_hit], 0.12)
    else:
        counts[is_hit, :10] *= 12
    adata = with_counts(adata, counts)
    with pytest.warns(UserWarning, match="follows .* and little else"):
        tvi.tl.spatial_domains(adata, 4, **QUIET)
    findings = adata.uns["spatial_domain_checks"]
    assert set(findings["domain"]) == {adata.obs["spatial_domain"][is_hit].mode()[0]}
    assert check in set(findings["check"])


@pytest.mark.parametrize("has_genes", [False, True])
def test_a_rim_is_an_artefact_only_without_genes_of_its_own(has_genes):
    adata = tvi.datasets.synthetic_tissue(1600, 300, 3, layout="square", depth=1500)
    points, counts = adata.obsm["spatial"], adata.X.toarray()
    is_rim = np.minimum(points - points.min(axis=0), points.max(axis=0) - points).min(axis=1) < 250
    rates = counts[is_rim].mean(axis=0) * np.where(np.arange(300) % 10, 1, 1 + 2 * has_genes)
    counts[is_rim] = np.random.default_rng(0).poisson(rates / 8, (is_rim.sum(), 300))
    adata = with_counts(adata, counts)
    with warnings.catch_warnings(action="ignore"):
        checks = tvi.tl.spatial_domains(adata, 4, **QUIET).check_domains()
    assert ("edge" in set(checks["check"])) != has_genes


def test_stored_confidence_follows_a_merge_and_refuses_other_labels(tissue, tmp_path):
    model = tvi.tl.spatial_domains(tissue, 4, **QUIET)
    model.rename_domains({"0": "L2/3", "3": "L2/3"})
    tissue.obs["spatial_domain"] = model.predict()
    drawn = tvi.pl.confidence(tissue[::2].copy()).collections[0].get_array()
    expected = model.predict(soft=True).to_numpy()[np.arange(400), model.predict().cat.codes]
    np.testing.assert_allclose(drawn, expected[::2], atol=1e-5)

    tissue.obs["spatial_domain"] = model.find_domains(6)
    with pytest.raises(ValueError, match=r"has changed since.*annotate"):
        tvi.pl.confidence(tissue)
    model.annotate()
    tissue.write_h5ad(tmp_path / "tissue.h5ad")
    again = ad.read_h5ad(tmp_path / "tissue.h5ad")
    by_domain = again.obs.groupby("spatial_domain", observed=True)["spatial_domain_confidence"]
    stored = again.uns["spatial_domain_reproducibility"]["reproducibility"]
    np.testing.assert_allclose(stored, by_domain.mean())


@pytest.mark.parametrize("order", [("spatial_domain", "other"), ("other", "spatial_domain")])
def test_a_second_key_keeps_the_first_embedding(tissue, order):
    models = [
        tvi.tl.spatial_domains(tissue, 3, key_added=k, seed=n, **QUIET) for n, k in enumerate(order)
    ]
    for model, name in zip(models, ("X_gaaest", f"X_gaaest_{order[1]}"), strict=True):
        np.testing.assert_array_equal(tissue.obsm[name], model.get_latent_representation())
    named = tvi.tl.domain_metrics(tissue, order[1], use_rep=f"X_gaaest_{order[1]}")
    pd.testing.assert_series_equal(tvi.tl.domain_metrics(tissue, order[1]), named)
    models[0].annotate(key_added=order[0])
    assert sum(name.startswith("X_gaaest") for name in tissue.obsm) == 2


class Failure(Callback):
    def on_train_epoch_end(self, trainer, _):
        if trainer.current_epoch == 1:
            raise MemoryError


def test_a_training_that_fails_halfway_loses_nothing(tissue, train_gaaest, train_vae):
    model, vae = train_gaaest(tissue, 5), train_vae(tissue, 2)
    model.find_domains(3)
    vae.find_modules(2)
    for each, results in ((model, lambda: model.predict(soft=True)), (vae, vae.get_module_scores)):
        before, n_epochs = results(), len(each.history["train_loss"])
        with pytest.raises(MemoryError):
            each.train(4, callbacks=[Failure()], enable_progress_bar=False)
        pd.testing.assert_frame_equal(results(), before)
        assert len(each.history["train_loss"]) == n_epochs
