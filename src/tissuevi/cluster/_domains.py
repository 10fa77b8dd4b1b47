"""From an embedding to a domain classifier, by any of the clustering methods."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from tissuevi._checks import check_choice, check_count
from tissuevi._sparse import SparseMatrix
from tissuevi.pp._graph import Smoothing, among, neighbor_mean

from ._classifier import DomainClassifier, logistic_regression
from ._consensus import consensus_labels
from ._kmeans import principal_axes
from ._leiden import import_igraph, leiden_labels
from ._mclust import import_r, mclust_responsibilities
from ._mixture import discriminant, fit_mixture, ward_start
from ._stability import choose_count, stability_curve

Method = Literal["consensus", "gmm", "mclust", "leiden"]

MAX_DOMAINS = 100
CANDIDATE_COUNTS = range(2, 16)
MIN_DOMAIN_SHARE = 0.1  # of the mean size, when the count is automatic
# The paper's number, for the methods that see no coordinates.
N_COMPONENTS = 20


def check_request(n_domains: int | None, method: str, n_spots: int) -> None:
    """Refuse a clustering that cannot be done."""
    check_choice("method", method, get_args(Method))
    if n_domains is not None:
        check_count("n_domains", n_domains, minimum=2)
    if (n_domains or 2) > (limit := min(n_spots // 2, MAX_DOMAINS)):
        raise ValueError(
            f"n_domains={n_domains} is too many for {n_spots} spots. Ask for at most {limit}."
        )
    if method == "mclust":
        import_r()
    elif method == "leiden":
        import_igraph()


@dataclass
class DomainSearch:
    """An embedding to be clustered.

    Clusters are fitted on the spots in `sample`, their stability is measured on those in `probes`,
    and `n_steps` is the number of `smoothing` steps around which the consensus looks.
    """

    embedding: Tensor
    smoothing: Smoothing
    sample: np.ndarray
    probes: np.ndarray
    n_steps: int
    seed: int

    def _rng(self) -> Generator:
        return Generator().manual_seed(self.seed)

    @cached_property
    def _scales(self) -> list[int]:
        return [round(factor * self.n_steps) for factor in (0.5, 1, 2)]

    @cached_property
    def _diffused(self) -> dict[int, tuple[Tensor, Tensor]]:
        """The sample and the probes, after each number of steps that is used."""
        # The wider scales let a linear rule mimic the pull of the neighbours' labels.
        steps = sorted({*self._scales, self.n_steps + 1, 3 * self.n_steps + 3})
        embedding, views = self.embedding, {}
        for n_steps, n_more in zip(steps, np.diff(steps, prepend=0), strict=True):
            embedding = self.smoothing(embedding, int(n_more))
            views[n_steps] = embedding[self.sample], embedding[self.probes]
        return views

    def _neighbors(self, spots: np.ndarray) -> SparseMatrix:
        neighbors = neighbor_mean(among(self.smoothing.graph, spots))
        return SparseMatrix.from_scipy(neighbors).to(self.embedding.device)

    def fit_stable_count(
        self, method: Method, at_least: int
    ) -> tuple[DomainClassifier, pd.DataFrame]:
        """Choose the number of domains too. The table has each count's stability."""
        counts = [count for count in CANDIDATE_COUNTS if count <= len(self.sample) // 2]
        views = [self._diffused[n_steps][1] for n_steps in self._scales]
        curve = stability_curve(views, counts, self._neighbors(self.probes), self._rng())
        fitted = self.fit(choose_count(curve.loc[min(at_least, counts[-1]) :]), method)
        fitted, labels = fitted.numbered_by_size(fitted.logits(self.embedding, self.smoothing))
        # A cluster of outliers is stable too, but it is no domain. Its spots join the others; a new
        # fit with fewer clusters might keep it and merge two real ones.
        sizes = labels.value_counts()
        count = max(int((sizes >= MIN_DOMAIN_SHARE * sizes.mean()).sum()), 2)
        fitted = fitted.only(np.arange(len(sizes))[:count])
        return fitted, curve.to_frame().assign(chosen=curve.index == count)

    def fit(self, n_domains: int, method: Method) -> DomainClassifier:
        """Cluster the spots, and return the classifier that reproduces the clusters."""
        if method == "consensus":
            views = [self._diffused[n_steps][0] for n_steps in self._scales]
            labels = consensus_labels(views, n_domains, self._neighbors(self.sample), self._rng())
            steps = list(self._diffused)
            features = torch.cat([self._diffused[n_steps][0] for n_steps in steps], dim=1)
            rule = logistic_regression(features, labels)
        else:
            steps, rule = [0], self._fit_without_coordinates(n_domains, method)
        slopes, intercepts = (part.cpu().double().numpy() for part in rule)
        return DomainClassifier(steps, slopes, intercepts, list(map(str, range(len(intercepts)))))

    def _fit_without_coordinates(self, n_domains: int, method: Method) -> tuple[Tensor, Tensor]:
        points = self.embedding[self.sample].double()
        # With too few spots for the dimensions, the shared covariance would be singular.
        n_components = min(N_COMPONENTS, max((len(points) - n_domains) // 2, 1))
        mean, axes, spread = principal_axes(points, n_components)
        scores = (points - mean) @ axes
        if method == "leiden":
            labels = leiden_labels(scores.cpu().numpy(), n_domains, self.seed)
            return logistic_regression(points.float(), torch.tensor(labels).to(points.device))
        if method == "mclust":
            memberships = torch.tensor(
                mclust_responsibilities(scores.cpu().numpy(), n_domains, self.seed)
            ).to(points)
        else:
            # Half whitened, as mclust prepares the data for its own tree.
            start = ward_start(scores / spread.sqrt(), n_domains, self._rng())
            memberships, _ = fit_mixture(scores / spread, start, spread)
        slopes, intercepts, _ = discriminant(scores / spread, memberships)
        slopes = (axes / spread) @ slopes
        return slopes, intercepts - mean @ slopes
