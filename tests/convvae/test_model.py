import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage, optimize, sparse, stats
from scipy.special import xlogy
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from torch import distributions

import tissuevi as tvi
from tissuevi.convvae import _distributions
from tissuevi.convvae._data import gene_batch
from tissuevi.convvae.analysis import spatial_pvalues
from tissuevi.convvae.grid._lattice import Lattice
from tissuevi.spatial import MoranTest


@pytest.fixture(scope="module")
def section():
    return tvi.datasets.planted_patterns(900, 480, effect=(0.3, 0.6), abundance=(0.3, 5))


@pytest.fixture(scope="module")
def vae(section, train_vae):
    return train_vae(section[:, :400].copy())


@pytest.mark.parametrize("likelihood", ["poisson", "nb", "bernoulli"])
def test_elbo_terms_equal_torch_distributions(planted, likelihood):
    planted.X = planted.X.sign() if likelihood == "bernoulli" else planted.X
    tvi.SpatialConvVAE.setup_anndata(planted)
    vae = tvi.SpatialConvVAE(planted, "paper", gene_likelihood=likelihood, n_mc_samples=3)
    module = vae.module
    counts = torch.tensor(vae._counts(None)[0].toarray().T)
    torch.manual_seed(0)
    _, _, output = module(gene_batch(vae._counts(None)[0]))

    torch.manual_seed(0)
    mean, scale, hidden = module.network.encode(counts)
    sizes = 1 if likelihood == "bernoulli" else counts.sum(dim=1, keepdim=True)
    rates = torch.stack(
        [sizes * module.network.decode(mean + scale * torch.randn_like(scale)) for _ in range(3)]
    )
    if likelihood == "nb":
        shape = module.likelihood.shape(hidden)
        observed = distributions.NegativeBinomial(shape, logits=(rates / shape).log())
    else:
        observed = getattr(distributions, likelihood.title())(rates)
    error = -observed.log_prob(counts).sum(dim=1).mean()
    kl = distributions.kl_divergence(distributions.Normal(mean, scale), distributions.Normal(0, 1))
    torch.testing.assert_close(output.reconstruction_loss_sum / planted.n_vars, error)
    torch.testing.assert_close(output.kl_local["kl_local"], kl.sum(dim=1))
    torch.testing.assert_close(output.loss, error + kl.sum(dim=1).mean())


@pytest.mark.parametrize(("scale", "slack"), [(0.01, 0.03), (0.7, 0.5)])
def test_student_divergence_bounds_the_sampled_one(scale, slack):
    mean = np.array([1.0, -2.0, 0.5])
    posterior = stats.multivariate_normal(mean, scale**2)
    prior = stats.multivariate_t(np.zeros(3), df=4)
    sampled = -posterior.entropy() - prior.logpdf(posterior.rvs(50_000, random_state=0)).mean()
    bound = _distributions.StudentPrior(4).divergence(
        torch.tensor(mean)[None], torch.full((1, 3), scale)
    )
    assert sampled - 0.01 < bound.item() < sampled + slack


def test_every_parameter_is_trained(planted):
    tvi.SpatialConvVAE.setup_anndata(planted)
    vae = tvi.SpatialConvVAE(planted, gene_likelihood="nb")
    vae.train(2, enable_progress_bar=False)
    before = {name: p.clone() for name, p in vae.module.named_parameters()}
    vae.train(2, enable_progress_bar=False)
    assert [name for name, p in vae.module.named_parameters() if p.equal(before[name])] == []


def test_validation_genes_are_held_out_and_stop_the_training(section, train_vae):
    vae = train_vae(section[:, :400].copy(), 100)
    assert len(vae.validation_indices) == 20
    assert sorted([*vae.validation_indices, *vae.train_indices]) == list(range(400))
    for split in ("train", "validation"):
        terms = [
            vae.history[f"{n}_{split}"].to_numpy() for n in ("reconstruction_loss", "kl_local")
        ]
        np.testing.assert_allclose(vae.history[f"elbo_{split}"], sum(terms), rtol=1e-5)
    elbo = vae.history["elbo_validation"].to_numpy()
    assert len(elbo) == elbo.argmin() + 21 < 100


@pytest.mark.parametrize("layout", ["hex", "cells"])
def test_denoising_beats_gamma_poisson_on_held_out_counts(train_vae, layout):
    adata = tvi.datasets.planted_patterns(900, 200, layout=layout, effect=(0.4, 0.8))
    whole = adata.X.toarray()
    adata.X = np.random.default_rng(0).binomial(whole, 0.5)
    held_out, vae = whole - adata.X, train_vae(adata)

    def deviance(mean):
        return (xlogy(held_out, held_out / np.asarray(mean)) - held_out + mean).sum(axis=None)

    flat = deviance(np.outer(adata.X.sum(axis=1), adata.X.sum(axis=0) / adata.X.sum()))
    naive = deviance(tvi.tl.gamma_poisson_denoise(adata, library_size="observed").to_numpy())
    expected = vae.get_normalized_expression(library_size="observed")
    assert flat - deviance(expected.to_numpy()) > 1.05 * (flat - naive) > 0
    np.testing.assert_allclose(expected.sum(), adata.X.sum(axis=0), rtol=1e-3)
    chosen = vae.get_normalized_expression(indices=[8, 3], gene_list=["gene5"])["gene5"]
    scaled = 1e4 * expected["gene5"] / adata.X.sum(axis=1)
    pd.testing.assert_series_equal(chosen, scaled.iloc[[8, 3]], rtol=1e-4, check_dtype=False)


def test_gamma_poisson_equals_a_direct_fit():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(2, rng.lognormal(size=(500, 1)), size=(500, 30)))
    found = tvi.tl.gamma_poisson_denoise(ad.AnnData(counts), library_size="observed")["0"]
    x, sizes = counts[:, 0], counts.sum(axis=1)

    def loss(logs):
        shape, mean = np.exp(logs)
        return -stats.nbinom.logpmf(x, shape, shape / (shape + mean * sizes)).sum()

    shape, mean = np.exp(optimize.minimize(loss, [0, -3]).x)
    np.testing.assert_allclose(found, sizes * (x + shape) / (sizes + shape / mean), rtol=0.06)


def test_modules_are_the_planted_patterns(vae):
    modules, truth = vae.find_modules(), vae.adata.var["pattern"]
    assert modules.value_counts(sort=False).is_monotonic_decreasing
    assert modules.nunique() == 8
    assert ari(truth.cat.codes, modules.cat.codes) > 0.8
    assert modules[truth.isna()].isna().mean() > 0.85

    chosen = truth.index[truth.isin(["ring", "band"])]
    assert ari(truth[chosen], vae.find_modules(2, gene_list=chosen).dropna()) == 1
    pd.testing.assert_series_equal(vae.find_modules(), modules)

    scores = vae.get_module_scores()[modules[truth == "gradient"].mode()[0]]
    assert abs(np.corrcoef(scores, vae.adata.obsm["spatial"][:, 0])[0, 1]) > 0.9
    gene = truth.index[truth == "ring"][0]
    similar = vae.get_similar_genes(gene, 5)
    assert gene not in similar
    assert (truth[similar.index] == "ring").all()


def test_two_moons(train_vae):
    adata = tvi.datasets.two_moons(200)
    assert ari(adata.var["pattern"], train_vae(adata).find_modules().cat.codes) > 0.95


def test_noise_has_no_modules(planted):
    planted.obs.index = planted.obs.index.astype("string")  # as in files written under pandas 3
    planted.X = planted.X[np.random.default_rng(0).permutation(225)]
    tvi.tl.gene_patterns(planted)
    assert planted.var["spatial_module"].isna().all()
    assert planted.obsm["spatial_module_scores"].shape == (225, 0)


def test_scores_follow_the_effect_and_not_the_abundance(vae):
    var, scores = vae.adata.var, vae.get_spatial_genes()["score"]
    patterned = var["pattern"].notna()
    assert stats.spearmanr(scores[patterned], var["effect"][patterned]).statistic > 0.6
    totals = vae.adata.to_df().sum()
    assert abs(stats.spearmanr(scores[patterned], totals[patterned]).statistic) < 0.25
    assert scores[patterned].min() > scores[~patterned].quantile(0.95)


@pytest.mark.parametrize("mean", [0.02, 3.0])
def test_pvalues_match_a_permutation_test(mean):
    rng = np.random.default_rng(0)
    lattice = Lattice("hex", np.indices((1, 30, 30)).reshape(3, -1).T)
    gene = rng.poisson(rng.gamma(0.5, 2 * mean, 900))
    shuffles = sparse.csr_array(rng.permuted(np.tile(gene, (8000, 1)), axis=1), dtype=np.float32)
    test = MoranTest(np.ones(900), lattice.adjacency())
    single = test.pvalues(test.moments(torch.tensor(shuffles.toarray().T)))
    for pvalues in (single, spatial_pvalues(shuffles, np.ones(900), lattice)):
        assert 0.03 < np.mean(pvalues < 0.05) < 0.06
        assert np.mean(pvalues < 0.002) < 0.005


def test_a_gradient_of_depth_is_not_a_pattern():
    rng = np.random.default_rng(0)
    lattice = Lattice("square", np.indices((1, 30, 30)).reshape(3, -1).T)
    sizes = np.geomspace(0.2, 2, 900)
    counts = sparse.csr_array(rng.poisson(sizes, (2000, 900)), dtype=np.float32)
    assert 0.025 < np.mean(spatial_pvalues(counts, sizes, lattice) < 0.05) < 0.07


def test_unseen_genes_are_embedded_beside_their_kind(vae, section):
    unseen = section[::-1, 400:]
    latent = vae.get_latent_representation(unseen)
    np.testing.assert_allclose(latent, vae.get_latent_representation(section)[400:], atol=1e-3)
    seen_truth, truth = vae.adata.var["pattern"].cat.codes, unseen.var["pattern"].cat.codes
    neighbors = KNeighborsClassifier(3, metric="cosine")
    neighbors.fit(vae.get_latent_representation()[seen_truth >= 0], seen_truth[seen_truth >= 0])
    assert neighbors.score(latent[truth >= 0], truth[truth >= 0]) > 0.9
    assert vae.get_normalized_expression(unseen).index.equals(unseen.obs_names)


def test_saliency_is_the_response_of_the_latent(vae):
    gene = vae.adata.to_df().sum().idxmax()
    saliency = vae.get_saliency(latent_dim=1, gene=gene)
    for spot in (saliency.argmax(), saliency.argmin()):
        nudged = vae.adata[:, gene].X.toarray().repeat(2, axis=1)
        nudged[spot, 1] += 1
        data = ad.AnnData(nudged, obsm={"spatial": vae.adata.obsm["spatial"]})
        change = np.diff(vae.get_latent_representation(data)[:, 1])[0] * nudged[:, 0].sum()
        assert change == pytest.approx(saliency.iloc[spot], rel=0.1)


def test_traversals_and_samples_are_fold_changes(vae):
    traversal, samples = vae.get_latent_traversal(0, [-2, 0, 2]), vae.sample_prior(4)
    assert traversal[-2].corr(traversal[2]) < -0.7
    assert traversal[0].std() < traversal[2].std() / 2
    assert samples.shape == (900, 4)
    np.testing.assert_allclose(np.average(samples, 0, vae.adata.X.sum(axis=1).A1), 1, rtol=1e-4)
    assert not np.allclose(vae.sample_prior(4, seed=1), samples)


def test_bernoulli_latent_tells_digits_apart(train_vae):
    pixels, digit = load_digits(return_X_y=True)
    positions = np.indices((8, 8), dtype=float).reshape(2, -1).T
    adata = ad.AnnData((pixels > 7).T.astype(int), obsm={"spatial": positions})
    vae = train_vae(adata, gene_likelihood="bernoulli")
    assert (
        cross_val_score(KNeighborsClassifier(), vae.get_latent_representation(), digit).mean() > 0.4
    )
    probabilities = vae.get_normalized_expression(library_size="observed").to_numpy()
    assert ((probabilities > 0.5) == adata.X).mean() > 0.84
    adata.X[0, 0] = 2
    with pytest.raises(ValueError, match="zeros and ones"):
        train_vae(adata, gene_likelihood="bernoulli")


@pytest.mark.parametrize(("layout", "depth"), [("hex", 4000), ("cells", 500)])
def test_flat_genes_stay_flat_where_others_rise(train_vae, layout, depth):
    adata = tvi.datasets.synthetic_tissue(2000, 300, 3, layout=layout)
    rng, domain = np.random.default_rng(0), adata.obs["domain"].cat.codes.to_numpy()
    folds = np.where(np.arange(300) % 8 == domain[:, None], 5, 1)
    adata.X = rng.poisson(depth * rng.dirichlet([2] * 300) * folds)
    is_called = train_vae(adata, 1).get_spatial_genes()["qval"] < 0.05
    assert is_called[np.arange(300) % 8 >= 3].mean() <= 0.05
    assert is_called[np.arange(300) % 8 < 3].mean() > 0.9


def test_the_likeness_of_genes_is_borne_out_by_other_counts(planted, train_vae):
    other, counts = planted.copy(), planted.X.toarray()
    other.X = np.random.default_rng(0).binomial(counts, 0.5)
    planted.X = counts - other.X
    vae = train_vae(planted)
    gene = vae.get_spatial_genes()["pval"].idxmin()
    similar = vae.get_similar_genes(gene, 5)
    points, depth = other.obsm["spatial"], other.X.sum(axis=1)
    around = np.linalg.norm(points - points[:, None], axis=2) < 150
    maps = pd.DataFrame(around @ other.X / (around @ depth)[:, None], columns=other.var_names)
    assert similar.mean() == pytest.approx(maps.corr()[gene][similar.index].mean(), abs=0.12)


def test_the_local_latent_finds_patterns_that_no_other_gene_has(train_vae):
    adata = tvi.datasets.private_patterns(1600, 240, abundance=(0.5, 5))
    whole = adata.X.toarray()
    adata.X = np.random.default_rng(0).binomial(whole, 0.5)
    vae, held_out = train_vae(adata), whole - adata.X
    flat = np.outer(adata.X.sum(axis=1), adata.X.sum(axis=0) / adata.X.sum())
    smooth = ndimage.gaussian_filter(np.reshape([adata.X, flat], (2, 40, 40, -1)), 2, axes=(1, 2))
    kernel = flat * ((smooth[0] + 0.1) / (smooth[1] + 0.1)).reshape(flat.shape)

    def gain(mean):
        return (xlogy(held_out, np.asarray(mean) / flat) - np.asarray(mean) + flat).sum()

    ours = gain(vae.get_normalized_expression(library_size="observed"))
    assert ours > 1.05 * gain(kernel) > 0
    forms, truth = vae.get_pattern_forms(), adata.var["pattern"]
    for form in ("focal", "layered"):
        assert (forms[truth[forms.index] == form] == form).mean() > 0.6
    vae.module.local = None
    assert ours > 1.15 * gain(vae.get_normalized_expression(library_size="observed"))
