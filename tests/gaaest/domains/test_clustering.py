import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from anndata import AnnData
from scipy import optimize, sparse, special
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import squareform
from sklearn import metrics
from sklearn.datasets import make_blobs
from sklearn.mixture import GaussianMixture

import tissuevi as tvi
from tissuevi.gaaest.domains._consensus import Consensus, average_linkage
from tissuevi.gaaest.domains._distinct import explained
from tissuevi.gaaest.domains._leiden import leiden_labels
from tissuevi.gaaest.domains._mixture import fit_mixture
from tissuevi.gaaest.domains._potts import improved_pull
from tissuevi.gaaest.domains._stability import mean_agreement
from tissuevi.linalg import principal_axes
from tissuevi.spatial import Smoothing


@pytest.fixture
def mixture():
    """Overlapping clusters, a poor start, and our fit from it."""
    points, truth = make_blobs(600, 5, centers=4, cluster_std=5, random_state=0)
    rng = np.random.default_rng(0)
    start = np.eye(4)[np.where(rng.random(600) < 0.5, truth, rng.integers(4, size=600))]
    mean, axes, spread = principal_axes(torch.tensor(points), 5)
    whitened = (torch.tensor(points) - mean) @ axes / spread
    memberships, log_likelihood = fit_mixture(whitened, torch.tensor(start), spread)
    return points, start, memberships.numpy(), log_likelihood


@pytest.mark.r
def test_mixture_matches_mclust_from_the_same_start(mixture):
    from rpy2 import robjects
    from rpy2.robjects import numpy2ri

    points, start, memberships, log_likelihood = mixture
    fit = robjects.r("function(x, z) { f <- mclust::meEEE(x, z); c(f$loglik, mclust::map(f$z)) }")
    with (robjects.default_converter + numpy2ri.converter).context():
        result = np.array(fit(points, start))
    assert log_likelihood == pytest.approx(result[0], rel=1e-8)
    np.testing.assert_array_equal(memberships.argmax(axis=1) + 1, result[1:])


def test_mixture_is_a_fixed_point_of_scikit_learn(mixture):
    points, _, memberships, log_likelihood = mixture
    means = memberships.T @ points / memberships.sum(axis=0)[:, None]
    reference = GaussianMixture(4, covariance_type="tied", means_init=means, tol=1e-8).fit(points)
    assert log_likelihood == pytest.approx(600 * reference.score(points), rel=1e-4)
    assert (reference.predict(points) == memberships.argmax(axis=1)).mean() > 0.95


def test_missing_r_is_reported_before_training(monkeypatch, tissue):
    monkeypatch.setitem(sys.modules, "rpy2.robjects", None)
    with pytest.raises(ImportError, match="Install R"):
        tvi.tl.spatial_domains(tissue, 3, method="mclust")
    assert not tissue.uns


@pytest.mark.parametrize("count", [2, 5, 11])
def test_leiden_reaches_the_count(count):
    points = np.random.default_rng(0).uniform(size=(400, 2))
    assert len(set(leiden_labels(points, count, seed=0))) == count


def test_linkage_on_groups_equals_linkage_on_their_spots():
    rng = np.random.default_rng(0)
    centres, sizes = rng.dirichlet(np.ones(6), 12), rng.integers(1, 9, 12)
    group = np.repeat(np.arange(12), sizes)
    similarity = centres @ centres.T
    distances = np.where(group[:, None] == group, 0, 1 - similarity[group][:, group])
    expected = cut_tree(linkage(squareform(distances, checks=False), "average"), 4)[:, 0]
    found = list(average_linkage(similarity, sizes, 4))[-1][group]
    assert metrics.adjusted_rand_score(expected, found) == 1


def test_the_learned_pull_maximises_the_pseudo_likelihood():
    rng = np.random.default_rng(0)
    around, log_shares = rng.dirichlet([0.5] * 3, 400), np.log([0.5, 0.3, 0.2])
    own = rng.multinomial(1, special.softmax(2.5 * around + log_shares, axis=1))
    best = optimize.minimize_scalar(
        lambda pull: -np.sum(own * special.log_softmax(pull * around + log_shares, axis=1))
    )
    pull = torch.ones(1)
    for _ in range(10):
        pull = improved_pull(pull, *(torch.tensor(x)[..., None] for x in (own, around, log_shares)))
    assert pull.item() == pytest.approx(best.x, rel=1e-4)


def test_a_border_through_the_tissue_explains_more_than_a_few_extreme_spots():
    values = torch.randn(2000, 10, generator=torch.Generator().manual_seed(0))
    halves, extremes = torch.arange(2000) // 1000, (torch.arange(2000) < 12).long()
    values[:, 0] += 1.5 * halves
    values[:, 1] += 60 * extremes
    assert explained(values, halves) > explained(values, extremes)


def test_outliers_do_not_take_the_place_of_a_domain():
    domain = torch.arange(3).repeat_interleave(torch.tensor([300, 300, 3]))
    # Most mixtures part the two domains, and all part the outliers from both.
    runs = [domain] * 7 + [domain // 2] * 3
    votes = torch.stack([torch.nn.functional.one_hot(run, 3) for run in runs], dim=1).float()
    labels, _ = Consensus(votes, votes[:, 0], 2, lambda x: x, torch.Generator().manual_seed(0)).cut(
        2
    )
    assert metrics.adjusted_rand_score(domain[:600], labels[:600]) == 1


def test_a_band_along_a_border_does_not_take_the_place_of_a_domain():
    # On a line: three domains, and two spots wide, a band wherever the first two meet.
    part = torch.tensor([0, 3, 1, 2, 1, 3]).repeat_interleave(torch.tensor([40, 2, 40, 40, 40, 2]))
    part = part.repeat(5)
    # All mixtures part the band from the rest, and only some the last two domains.
    runs = [part] * 3 + [part.where(part != 2, 1)] * 7
    votes = torch.stack([torch.nn.functional.one_hot(run, 4) for run in runs], dim=1).float()
    line = sparse.csr_array(sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(820, 820)))

    def consensus(n_steps):
        diffuse = partial(Smoothing(line.astype(np.float32), 0.5), n_steps=n_steps)
        return Consensus(votes, votes[:, 0], 3, diffuse, torch.Generator().manual_seed(0))

    assert [consensus(n_steps).n_bands(3) for n_steps in (0, 8)] == [0, 1]
    labels, _ = consensus(8).cut(3)
    assert metrics.adjusted_rand_score(part[part < 3], labels[part < 3]) > 0.95


def test_mean_agreement_is_the_mean_ari():
    rng = np.random.default_rng(0)
    labels = (np.arange(90)[:, None] // 30 + (rng.random((90, 3)) < 0.3)) % 3
    pairs = [metrics.adjusted_rand_score(labels[:, a], labels[:, a - 1]) for a in range(3)]
    assert mean_agreement(torch.tensor(labels)) == pytest.approx(np.mean(pairs))


def in_a_row(labels, **columns):
    """Spots one unit apart; a dot is a spot with no label."""
    obs = pd.DataFrame({"labels": [None if c == "." else c for c in labels], **columns})
    coordinates = np.column_stack([np.arange(len(obs)), np.zeros(len(obs))])
    return AnnData(obs=obs.rename(index=str), obsm={"spatial": coordinates})


@pytest.mark.parametrize(
    ("before", "options", "after"),
    [
        ("aaabaaa", {"n_neighbors": 2}, "aaaaaaa"),
        ("aaabccc", {"n_neighbors": 2}, "aaabccc"),
        ("aaab.aa", {"radius": 2}, "aaaa.aa"),
        ("aaabbaaa", {"radius": 1}, "aaabbaaa"),
        ("aaabbaaa", {"radius": 2}, "aaaaaaaa"),
        ("aaabbaaa", {"radius": 2, "sample_key": "section"}, "aaabbaaa"),
    ],
)
def test_vote_needs_a_strict_majority(before, options, after):
    adata = in_a_row(before, section=[c == "b" for c in before])
    tvi.tl.refine_labels(adata, "labels", **options)
    assert "".join(adata.obs["labels_refined"].astype(object).fillna(".")) == after


def test_vote_refuses_a_radius_in_the_wrong_units(tissue):
    with pytest.raises(ValueError, match="units of the coordinates"):
        tvi.tl.refine_labels(tissue, "domain", radius=35)


def test_metrics_skip_unlabelled_spots():
    adata = in_a_row("aabb..", found=list("xxxyxy"))
    scores = tvi.tl.domain_metrics(adata, "found", "labels")
    # Of the six pairs, two are together in the reference, three in the result and one in both.
    assert scores["ARI"] == pytest.approx(0)
    assert scores["FMI"] == pytest.approx(1 / np.sqrt(6))
    pair = list("aabb"), list("xxxy")
    assert scores["NMI"] == pytest.approx(metrics.normalized_mutual_info_score(*pair))
    adata = in_a_row("aaabbbccc", found=list("xxxxxxyyy"))
    expected = metrics.adjusted_mutual_info_score(*adata.obs.T.to_numpy(), average_method="max")
    assert tvi.tl.domain_metrics(adata, "found", "labels")["AMI"] == pytest.approx(expected)


def test_metrics_without_a_reference():
    scores = tvi.tl.domain_metrics(in_a_row("aa..bb"), "labels", use_rep="spatial")
    assert scores["silhouette"] == pytest.approx((3.5 / 4.5 + 2.5 / 3.5) / 2)
    assert scores["davies_bouldin"] == pytest.approx((0.5 + 0.5) / 4)
