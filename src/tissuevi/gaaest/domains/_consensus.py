"""Domains on which many spatial mixtures agree.

A single mixture depends on its start and often spends clusters on outliers. An ensemble over
starts, smoothing scales and numbers of components does neither.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from tissuevi.linalg import SparseMatrix, kmeans

from ._distinct import directions
from ._potts import spatial_mixtures
from ._stability import agreements

DIMENSIONS = (8, 12, 18)
# A multiple of 16 keeps the softmax vectorised.
N_STARTS = 16
N_JURIES, JURY_SIZE = 24, 24
# Domains of few spots repeat less often than the mixtures let on, and small juries show that.
SPOTS_PER_JUROR, MIN_JURY_SIZE = 25, 6
# Verdicts with this ARI differ in details only.
NEARLY_SAME = 0.9
MIN_GROUPS = 60
SKETCH_WIDTH = 256
# A cluster is a crumb below both this size and this share of the mean size.
CRUMB_SPOTS, CRUMB_SHARE = 10, 0.05
# A cluster is a band along a border if the smoothing leaves it less than this share of its own.
BAND_SHARE = 0.5


def average_linkage(
    similarity: np.ndarray, sizes: np.ndarray, n_clusters: int
) -> Iterator[np.ndarray]:
    """The group that owns each group, at first and after each merge down to `n_clusters`.

    SciPy's linkage cannot weigh groups by their size.
    """
    owner, similarity, sizes = np.arange(len(sizes)), similarity.copy(), sizes.copy()
    np.fill_diagonal(similarity, -np.inf)
    yield owner
    for _ in range(len(sizes) - n_clusters):
        kept, gone = divmod(similarity.argmax(), len(sizes))
        sums = sizes[kept] * similarity[kept] + sizes[gone] * similarity[gone]
        sizes[kept] += sizes[gone]
        similarity[kept] = similarity[:, kept] = sums / sizes[kept]
        similarity[gone] = similarity[:, gone] = -np.inf
        yield (owner := np.where(owner == gone, kept, owner))


def ensemble_votes(
    views: Sequence[Tensor], n_clusters: int, neighbors: SparseMatrix, rng: Generator
) -> Tensor:
    """Spots × mixtures × clusters: the memberships of mixtures on all `views` of the tissue."""
    mixtures = [
        spatial_mixtures(view, n_dimensions, n_clusters, neighbors, rng, N_STARTS).mT
        for view in views
        for n_dimensions in DIMENSIONS
    ]
    return torch.cat(mixtures, dim=1)


def _is_band(owner: np.ndarray, sizes: np.ndarray, contacts: np.ndarray) -> np.ndarray:
    """For each cluster. `contacts` is how much of each group the smoothing fills with each one."""
    kept = np.bincount(owner, contacts.sum(axis=1, where=owner[:, None] == owner))
    return kept < BAND_SHARE * np.bincount(owner, sizes)


def _merged(
    similarity: np.ndarray, sizes: np.ndarray, contacts: np.ndarray, n_clusters: int
) -> np.ndarray:
    """Each group's cluster, numbered by size. Those from `n_clusters` on are crumbs or bands."""
    crumb = min(CRUMB_SPOTS, CRUMB_SHARE * sizes.sum() / n_clusters)

    def sizes_of_domains(owner: np.ndarray) -> np.ndarray:
        whole = np.bincount(owner, sizes)
        return whole * ((whole >= crumb) & ~_is_band(owner, sizes, contacts))

    # Outliers and bands merge last, and would take the places of domains. So they do not count.
    steps = list(average_linkage(similarity, sizes, n_clusters))
    enough = (each for each in steps[::-1] if np.sum(sizes_of_domains(each) > 0) >= n_clusters)
    owner = next(enough, steps[-1])
    return np.lexsort((-np.bincount(owner, sizes), -sizes_of_domains(owner))).argsort()[owner]


class Consensus:
    """Merges the spots that the mixtures tend to put together, into at most `n_clusters` domains.

    Smoothing makes bands along borders and halos around odd cells, on which mixtures spend
    clusters. To `diffuse` the votes as well makes what is thinner than the smoothing merge first.

    One early merge can tip a whole tree. So each of several juries, drawn from the mixtures, merges
    for itself. The most typical verdict counts, and further juries show how else it might go.
    """

    def __init__(
        self,
        votes: Tensor,
        own_values: Tensor,
        n_clusters: int,
        diffuse: Callable[[Tensor], Tensor],
        rng: Generator,
    ) -> None:
        self._votes, self._diffuse = votes, diffuse
        votes = votes.flatten(1)
        # A random projection keeps the distances between the votes, and is far quicker to group.
        sketch = diffuse(votes @ torch.randn(votes.shape[1], SKETCH_WIDTH, generator=rng).to(votes))
        # Linkage on groups of like-voted spots stands in for linkage on all pairs of spots.
        self._groups = kmeans(sketch, min(max(MIN_GROUPS, 3 * n_clusters), len(votes)), 4, rng)
        self._sizes = self._groups.bincount().cpu().numpy()
        members = F.one_hot(self._groups).to(votes)
        self._own_sums, weights = members.T @ directions(own_values), diffuse(members)
        self._sums = (weights.T @ votes).view(-1, *self._votes.shape[1:])
        self._weights, self._contacts = weights.sum(dim=0), (members.T @ weights).cpu().numpy()
        lots = torch.rand(N_JURIES, self._votes.shape[1], generator=rng)
        self._juries = lots.argsort(dim=1)[:, :JURY_SIZE].to(votes.device)
        # New counts move all mixtures at once, so a jury that mimics a repeat keeps to one view.
        view = torch.arange(lots.shape[1]) // (len(DIMENSIONS) * N_STARTS)
        is_other = view != torch.arange(N_JURIES)[:, None] % (view.max() + 1)
        self._mimics = (lots + is_other).argsort(dim=1)[:, :JURY_SIZE].to(votes.device)

    def _similarities(self, juries: Tensor) -> np.ndarray:
        means = (self._sums / self._weights[:, None, None])[:, juries].flatten(2)
        return torch.einsum("gjv,hjv->jgh", means, means).cpu().double().numpy()

    def n_bands(self, n_clusters: int) -> int:
        """How many of `n_clusters` the typical jury would spend on bands."""
        counts = []
        for similarity in self._similarities(self._juries):
            *_, owner = average_linkage(similarity, self._sizes, n_clusters)
            counts.append(_is_band(owner, self._sizes, self._contacts).sum())
        return int(np.median(counts))

    def _verdicts(self, n_clusters: int, juries: Tensor) -> list[Tensor]:
        """Each jury's cluster for each group."""
        similarities = self._similarities(juries)
        merged = (_merged(each, self._sizes, self._contacts, n_clusters) for each in similarities)
        return [torch.tensor(each).to(self._groups) for each in merged]

    def _scores(self, verdict: Tensor, n_clusters: int, jury: Tensor | slice) -> Tensor:
        """How often each spot shares a mixture's cluster with each domain."""
        members = F.one_hot(verdict)[:, :n_clusters].to(self._sums)
        centres = self._sums[:, jury].flatten(1).T @ (members / (self._weights @ members))
        return self._diffuse(self._votes[:, jury].flatten(1) @ centres)

    def _fit(self, verdict: Tensor, n_clusters: int) -> float:
        """How much of the spots' own values the domains account for."""
        members = F.one_hot(verdict)[:, :n_clusters].to(self._own_sums).T
        sizes = members @ torch.tensor(self._sizes).to(members)
        return float(((members @ self._own_sums).square().sum(dim=1) / sizes.clamp(min=1)).sum())

    def cut(self, n_clusters: int) -> tuple[Tensor, Iterator[Tensor]]:
        """Each spot's domain, and its domain by each jury."""
        verdicts = self._verdicts(n_clusters, self._juries)
        sizes = torch.tensor(self._sizes).to(self._groups)
        alike = agreements(torch.stack(verdicts, dim=1), sizes)
        is_typical = (alike[alike.sum(dim=0).argmax()] >= NEARLY_SAME).tolist()
        # Agreement hardly feels whether a small domain goes to a structure or to a border's band.
        typical = max(
            compress(verdicts, is_typical),
            key=partial(self._fit, n_clusters=n_clusters),
            default=verdicts[0],
        )
        # Spots leave their group for the domain that they most often share a cluster with. That
        # undoes most of the luck in the grouping.
        scores = self._scores(typical, n_clusters, slice(None))
        labels = scores.argmax(dim=1)
        if len(labels.unique()) < scores.shape[1]:
            labels = typical[self._groups].where(typical[self._groups] < n_clusters, labels)
        return labels, self._by_jury(n_clusters)

    def _by_jury(self, n_clusters: int) -> Iterator[Tensor]:
        size = max(len(self._votes) // n_clusters // SPOTS_PER_JUROR, MIN_JURY_SIZE)
        juries = self._mimics[:, :size]
        for verdict, jury in zip(self._verdicts(n_clusters, juries), juries, strict=True):
            yield self._scores(verdict, n_clusters, jury).argmax(dim=1)
