"""From an embedding to a rule for its domains, by any of the clustering methods."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from tissuevi.linalg import SparseMatrix, kmeans
from tissuevi.spatial import Smoothing, among, neighbor_mean, with_halo

from ._consensus import DIMENSIONS, Consensus, ensemble_votes
from ._distinct import distinct_groups, explained, split_by_groups
from ._learning import Examples, spread_labels, with_new_classes
from ._logistic import logistic_regression
from ._methods import MAX_DOMAINS, linear_rule
from ._potts import spatial_mixtures
from ._repeats import Repeats
from ._rule import DomainRule
from ._stability import choose_count, mean_agreement

# The mixtures see the embedding after these shares of the smoothing.
SCALES = (0.25, 1, 2)
WIDER_STEPS, WIDEST_STEPS = (1, 3), 8
# In links. Even the widest diffusion brings next to nothing from farther away.
DIFFUSION_REACH = 10
CANDIDATE_COUNTS = range(2, 16)
N_PROBE_STARTS = 16
# The search for distinct structures takes at least this many pieces, and seeds that favour them.
MIN_PIECES, N_SEED_TRIALS = 24, 8


@dataclass
class DomainSearch:
    """An embedding to be clustered, under the distances that it has when multiplied by `axes`.

    Clusters are fitted on the spots in `sample`, and their stability is measured on those in
    `probes`. `scale` gives the number of `smoothing` steps that suits a number of domains.
    `own_values` describe each spot of the sample, with nothing of its neighbours in them, and
    `mixed_values` are their plain means over the neighbourhoods that the network attends to.
    """

    embedding: Tensor
    self_weight: float
    axes: Tensor
    smoothing: Smoothing
    sample: np.ndarray
    own_values: Tensor
    mixed_values: Tensor
    probes: np.ndarray
    scale: Callable[[int], float]
    seed: int

    def _rng(self) -> Generator:
        return Generator().manual_seed(self.seed)

    def _diffused(self, steps: Sequence[float], spots: np.ndarray) -> list[Tensor]:
        """The `spots` after each of the ascending numbers of `steps`."""
        reached = with_halo(self.smoothing.graph, spots, DIFFUSION_REACH)
        embedding, smoothing, views = self.embedding[reached], self.smoothing.among(reached), []
        for n_more in np.diff(steps, prepend=0):
            embedding = smoothing(embedding, n_more)
            views.append(embedding[np.searchsorted(reached, spots)] @ self.axes)
        return views

    def _neighbors(self, spots: np.ndarray) -> SparseMatrix:
        neighbors = neighbor_mean(among(self.smoothing.graph, spots))
        return SparseMatrix.from_scipy(neighbors).to(self.embedding.device)

    def fit_stable_count(self, method: str, at_least: int) -> tuple[DomainRule, pd.DataFrame]:
        """Choose the number of domains too. The table has each count's stability."""
        at_most, rng = min(MAX_DOMAINS, len(self.probes) // 2), self._rng()
        at_least = int(np.clip(at_least, 2, at_most))
        steps = [share * self.scale(at_least) for share in SCALES]
        probes, neighbors = self._diffused(steps, self.probes), self._neighbors(self.probes)

        def stability(count: int) -> float:
            runs = [
                spatial_mixtures(view, n_dimensions, count, neighbors, rng, N_PROBE_STARTS)
                for view, n_dimensions in zip(probes, DIMENSIONS, strict=True)
            ]
            return mean_agreement(torch.cat(runs, dim=2).max(dim=1).indices)

        counts = sorted({at_least, *(count for count in CANDIDATE_COUNTS if count <= at_most)})
        curve = pd.Series(map(stability, counts), pd.Index(counts, name="n_domains"))
        count = choose_count(curve.loc[at_least:])

        fitted = self.fit(count, method, may_add=True)
        if (count := len(fitted.names)) not in curve:
            curve[count] = stability(count)
        table = curve.sort_index().to_frame("stability")
        return fitted, table.assign(chosen=table.index == count)

    def _consensus(
        self, views: list[Tensor], n_domains: int, *, may_add: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The labels of the sample, and those of each jury.

        Distinct structures get domains of their own: further ones if `may_add`. Otherwise the least
        different domains merge to make room, if that fits the spots better. With `may_add`, the
        count also falls by the domains that would be bands along borders.
        """
        neighbors, own_values = self._neighbors(self.sample), self.own_values.to(views[0])
        n_pieces = min(max(2 * n_domains, MIN_PIECES), len(self.sample) // 2)
        pieces = kmeans(views[0], n_pieces, 10, self._rng(), N_SEED_TRIALS)
        groups = distinct_groups(own_values, pieces, neighbors)

        # Half of the mixtures see the inputs instead, which no seed has touched.
        smoothing, n_steps = self.smoothing.among(self.sample), self.scale(n_domains)
        plain = [smoothing(self.mixed_values.to(views[0]), share * n_steps) for share in SCALES]
        votes = ensemble_votes([*views, *plain], n_domains, neighbors, self._rng())
        consensus = Consensus(
            votes, own_values, n_domains, partial(smoothing, n_steps=n_steps), self._rng()
        )
        if may_add:
            # Mixtures agree on bands too, which then raise the most stable count.
            n_domains = max(n_domains - consensus.n_bands(n_domains), 2)
        labels, juries = consensus.cut(n_domains)

        def with_groups(
            labels: Tensor, juries: Iterable[Tensor]
        ) -> tuple[Tensor, Iterable[Tensor]]:
            return split_by_groups(labels, groups), (split_by_groups(j, groups) for j in juries)

        n_added = int(split_by_groups(labels, groups).max() - labels.max())
        # Where every domain is distinct, the groups know their borders better than any smoothing.
        options = [with_groups(labels, juries) if may_add else (labels, juries), (groups, [groups])]
        if not may_add and 0 < n_added < n_domains:
            options.append(with_groups(*consensus.cut(n_domains - n_added)))
        options = [each for each in options if each[0].max() == options[0][0].max()]
        labels, chosen = max(options, key=lambda option: explained(own_values, option[0]))
        return labels, list(chosen)

    def fit(self, n_domains: int, method: str, *, may_add: bool = False) -> DomainRule:
        """Cluster the spots, and return the rule that reproduces the clusters.

        Whatever the method, the juries of the consensus stand in for repeats.
        """
        n_steps = self.scale(n_domains)
        steps = [0, *(share * n_steps for share in SCALES)]
        # The wider scales let a linear rule mimic the pull of the neighbours' labels.
        steps += [steps[-1] + n_more for n_more in WIDER_STEPS]
        views = self._diffused(steps, self.sample)
        labels, juries = self._consensus(views[1 : 1 + len(SCALES)], n_domains, may_add=may_add)
        if method == "consensus":
            points = torch.cat(views, dim=1)
            slopes, intercepts = logistic_regression(points, labels)
        else:
            n_domains = int(labels.max()) + 1 if may_add else n_domains
            points, steps = views[steps.index(n_steps)].double(), [n_steps]
            slopes, intercepts = linear_rule(method, points, n_domains, self.seed)
        return self._rule(steps, points, slopes, intercepts, juries)

    def learn(self, examples: Examples, n_new: int) -> DomainRule:
        """The rule for the classes of the `examples`, which lie in the sample, and `n_new` more."""
        n_steps, rng = self.scale(int(examples.classes.max()) + 1 + n_new), self._rng()
        steps = [0, n_steps / 2, n_steps + 1, 2 * n_steps + WIDEST_STEPS]
        views = self._diffused(steps, self.sample)
        examples = examples._replace(nodes=np.searchsorted(self.sample, examples.nodes))
        if n_new:
            examples = with_new_classes(examples, views[1], n_new, rng)
        polish = partial(self.smoothing.among(self.sample), n_steps=(n_steps + 1) / 5)
        labels, juries = spread_labels(views, examples, self._neighbors(self.sample), polish, rng)
        points = torch.cat(views, dim=1)
        return self._rule(steps, points, *logistic_regression(points, labels), juries)

    def _rule(
        self, steps: list[float], points: Tensor, slopes: Tensor, intercepts: Tensor, juries: list
    ) -> DomainRule:
        """Over the embedding itself, from `slopes` over its views after `steps`, the `points`."""
        repeats = Repeats.fit(points.to(slopes) @ slopes + intercepts, juries)
        slopes = self.axes.to(slopes) @ slopes.view(len(steps), self.axes.shape[1], -1)
        weights, biases = (x.cpu().double().numpy() for x in (slopes.flatten(0, 1), intercepts))
        names = list(map(str, range(len(intercepts))))
        return DomainRule(
            self.self_weight, steps, weights, biases, names, repeats, [None] * len(names)
        )
