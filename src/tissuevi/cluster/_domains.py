"""From an embedding to a domain classifier, by any of the clustering methods."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Generator, Tensor

from tissuevi._checks import check_choice, check_count
from tissuevi._sparse import SparseMatrix
from tissuevi.pp._graph import diffusion, neighbor_mean

from ._classifier import DomainClassifier, diffused, logistic_regression
from ._consensus import consensus_labels
from ._kmeans import principal_axes
from ._leiden import leiden_labels
from ._mclust import mclust_responsibilities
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


@dataclass
class DomainSearch:
    """An embedding to be clustered.

    `graph` links the spots symmetrically, clusters are fitted on the spots in `sample`, and
    `smoothing` is the number of diffusion steps around which the consensus looks.
    """

    embedding: np.ndarray
    graph: sparse.csr_array
    sample: np.ndarray
    smoothing: int
    seed: int

    def _rng(self) -> Generator:
        return Generator().manual_seed(self.seed)

    def _views(self, steps: list[int]) -> list[Tensor]:
        views = diffused(torch.tensor(self.embedding), diffusion(self.graph), steps)
        return [view[self.sample] for view in views]

    @cached_property
    def _scales(self) -> list[int]:
        return [round(factor * self.smoothing) for factor in (0.5, 1, 2)]

    @cached_property
    def _neighbors(self) -> SparseMatrix:
        return SparseMatrix.from_scipy(neighbor_mean(self.graph[self.sample][:, self.sample]))

    def fit_stable_count(
        self, method: Method, at_least: int
    ) -> tuple[DomainClassifier, pd.DataFrame]:
        """Choose the number of domains too. The table has each count's stability."""
        counts = [count for count in CANDIDATE_COUNTS if count <= len(self.sample) // 2]
        curve = stability_curve(self._views(self._scales), counts, self._neighbors, self._rng())
        count = choose_count(curve.loc[min(at_least, counts[-1]) :])
        fitted = self.fit(count, method)
        # A cluster of outliers is stable too, but it is no domain.
        sizes = fitted.classify(self.embedding, diffusion(self.graph))[0].value_counts()
        if (n_large := max(int((sizes >= MIN_DOMAIN_SHARE * sizes.mean()).sum()), 2)) < count:
            count, fitted = n_large, self.fit(n_large, method)
        return fitted, curve.to_frame().assign(chosen=curve.index == count)

    def fit(self, n_domains: int, method: Method) -> DomainClassifier:
        """Cluster the spots, and return the classifier that reproduces the clusters."""
        if method == "consensus":
            views = self._views(self._scales)
            labels = consensus_labels(views, n_domains, self._neighbors, self._rng())
            # The wider scale lets a linear rule mimic the pull of the neighbours' labels.
            steps = sorted({*self._scales, self.smoothing + 1, 3 * self.smoothing + 3})
            slopes, intercepts = logistic_regression(torch.cat(self._views(steps), 1), labels)
        else:
            steps = [0]
            slopes, intercepts = self._fit_without_coordinates(n_domains, method)
        fitted = DomainClassifier(steps, slopes.double().numpy(), intercepts.double().numpy(), [])
        return fitted.numbered_by_size(self.embedding, diffusion(self.graph))

    def _fit_without_coordinates(self, n_domains: int, method: Method) -> tuple[Tensor, Tensor]:
        points = torch.tensor(self.embedding[self.sample]).double()
        # With too few spots for the dimensions, the shared covariance would be singular.
        n_components = min(N_COMPONENTS, max((len(points) - n_domains) // 2, 1))
        mean, axes, spread = principal_axes(points, n_components)
        scores = (points - mean) @ axes
        if method == "leiden":
            labels = leiden_labels(scores.numpy(), n_domains, self.seed)
            return logistic_regression(points.float(), torch.tensor(labels))
        if method == "mclust":
            memberships = torch.tensor(
                mclust_responsibilities(scores.numpy(), n_domains, self.seed)
            )
        else:
            # Half whitened, as mclust prepares the data for its own tree.
            start = ward_start(scores / spread.sqrt(), n_domains, self._rng())
            memberships, _ = fit_mixture(scores / spread, start, spread)
        slopes, intercepts, _ = discriminant(scores / spread, memberships)
        slopes = (axes / spread) @ slopes
        return slopes, intercepts - mean @ slopes
