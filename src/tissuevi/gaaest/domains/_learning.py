"""Spread a few labels over the tissue.

Kernel regression follows the labels, at the scales that predict them best. Mixtures follow the
tissue, and matter the more the fewer places the labels come from.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Generator, Tensor

from tissuevi.linalg import SparseMatrix, group_means, kmeans
from tissuevi.spatial import among, connected_pieces

from ._potts import SHRINKAGES, spatial_mixtures

MAX_EXAMPLES = 1000
# So many adjoining labelled spots say as much as one more, somewhere else.
SPOTS_PER_PLACE = 30
ENOUGH_PLACES = 5
# The share of the mixtures in the verdict, with labels from one place a class and from enough.
MIXTURE_SHARES = (0.8, 0.3)
RIDGE, SHARPNESS, PICKINESS = 0.15, 11, 10
N_DIMENSIONS, N_JURIES = 16, 12
N_NEW_EXAMPLES = 10


class Examples(NamedTuple):
    """Labelled nodes in ascending order, their classes, and which lie apart from each other."""

    nodes: np.ndarray
    classes: np.ndarray
    is_apart: np.ndarray

    @classmethod
    def among(cls, labels: np.ndarray, graph: sparse.csr_array) -> Self:
        """From each node's class or -1. Large classes are thinned, those apart last."""
        nodes = np.flatnonzero(labels >= 0)
        patches = connected_pieces(among(graph, nodes), labels[nodes])
        order = np.random.default_rng(0).permutation(len(nodes))
        table = pd.DataFrame({"node": nodes, "class": labels[nodes], "patch": patches}).iloc[order]
        table["is_apart"] = table.groupby("patch").cumcount() % SPOTS_PER_PLACE == 0
        by_class = table.sort_values("is_apart", ascending=False, kind="stable").groupby("class")
        table = by_class.head(MAX_EXAMPLES // by_class.ngroups).sort_values("node")
        return cls(*(table[name].to_numpy() for name in ("node", "class", "is_apart")))


def with_new_classes(examples: Examples, points: Tensor, n_new: int, rng: Generator) -> Examples:
    """With examples from the `n_new` large clusters of `points` that lie farthest from all."""
    n_known = int(examples.classes.max()) + 1
    clusters = kmeans(points, min(3 * (n_known + n_new), len(points) // 2), 10, rng, n_trials=4)
    centres, sizes = group_means(points, clusters)
    for new in range(n_known, n_known + n_new):
        known = group_means(points[examples.nodes], torch.tensor(examples.classes).to(clusters))[0]
        is_unmarked = clusters[examples.nodes].bincount(minlength=len(centres)) == 0
        merit = torch.cdist(centres, known).amin(dim=1) * sizes**0.25 * (0.5 + is_unmarked)
        distances = (points - centres[merit.argmax()]).norm(dim=1)
        distances[examples.nodes] = torch.inf
        nodes = distances.argsort()[:N_NEW_EXAMPLES].cpu().numpy()
        added = nodes, np.full(len(nodes), new), np.arange(len(nodes)) == 0
        examples = Examples(*map(np.append, examples, added, strict=True))
    return examples


def _kernel(points: Tensor, nodes: np.ndarray) -> Tensor:
    distances = torch.cdist(points, points[nodes])
    return distances.div_(-distances[::7].square().mean().sqrt().clamp(min=1e-9)).exp_()


def _ridged(kernel: Tensor) -> Tensor:
    return kernel + RIDGE * torch.eye(len(kernel)).to(kernel)


def _left_out_error(kernel: Tensor, targets: Tensor) -> Tensor:
    inverse = _ridged(kernel).inverse()
    return (inverse @ targets / inverse.diagonal()[:, None]).square().mean()


def spread_labels(
    views: Sequence[Tensor],
    examples: Examples,
    neighbors: SparseMatrix,
    polish: Callable[[Tensor], Tensor],
    rng: Generator,
) -> tuple[Tensor, list[Tensor]]:
    """Each spot's class, and its class by each of some juries.

    The `views` are ever smoother, and the widest is used only where the examples speak for it.
    """
    nodes, apart = examples.nodes, np.flatnonzero(examples.is_apart)
    classes = torch.tensor(examples.classes, device=views[0].device)
    members = F.one_hot(classes).to(views[0])
    targets, kernels = members - 1 / members.shape[1], [_kernel(view, nodes) for view in views]
    n_places = np.bincount(examples.classes[apart], minlength=members.shape[1])
    trust = float(np.mean(((n_places - 1) / (ENOUGH_PLACES - 1)).clip(0, 1)))

    errors = [_left_out_error(each[nodes[apart]][:, apart], targets[apart]) for each in kernels]
    usual = F.pad(targets.new_full((len(views) - 1,), 1 / (len(views) - 1)), (0, 1))
    weights = usual.lerp((-PICKINESS * torch.stack(errors).log()).softmax(dim=0), trust)
    kernel = torch.einsum("v,vij->ij", weights, torch.stack(kernels))
    direct = (SHARPNESS * kernel @ torch.linalg.solve(_ridged(kernel[nodes]), targets)).softmax(1)

    anchors = torch.zeros_like(direct)
    anchors[nodes] = members / members.sum(dim=0)
    fit = partial(spatial_mixtures, neighbors=neighbors, rng=rng, guide=(direct, anchors))
    mixtures = torch.cat(
        [fit(view, N_DIMENSIONS, len(targets.T), n_starts=len(SHRINKAGES)) for view in views[:-1]],
        2,
    )
    share = float(np.interp(trust, (0, 1), MIXTURE_SHARES))

    def verdict(jury: Tensor | slice) -> Tensor:
        chances = direct.lerp(mixtures[:, :, jury].mean(dim=2), share)
        # The examples say nothing of the classes' sizes, but the verdicts do.
        return polish(chances * chances.mean(dim=0).sqrt()).argmax(dim=1)

    labels = verdict(slice(None))
    # No class may vanish.
    labels[nodes] = labels[nodes].where(torch.isin(classes, labels), classes)
    draws = torch.randint(mixtures.shape[2], (N_JURIES, 2), generator=rng)
    return labels, list(map(verdict, draws))
