"""Keep structures that are beyond doubt apart, however small or many they are.

Agreement between clusterings hardly feels a structure of 1%, and says little about dozens. So the
spots are cut into too many pieces, and each piece is judged by its spots' own, unsmoothed values.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tissuevi.linalg import SparseMatrix, group_means

# In standard deviations within pieces. The two halves of an even gradient lie 3.5 apart, so nearer
# pieces are parts of one thing. It takes more to overrule the mixtures.
APART, FAR_APART = 4.0, 6.0
# Fewer spots give no mean to speak of.
MIN_SPOTS = 10
# The share of a founding piece's spots that, taken alone, lie nearest to its mean.
MIN_PURITY = 2 / 3


def distinct_groups(values: Tensor, pieces: Tensor, neighbors: SparseMatrix) -> Tensor:
    """Each spot's group, among those founded by `pieces` whose `values` lie far apart.

    A piece founds a group only if it is a place, and if its spots are like their mean. That leaves
    out scattered odd cells, and bands along borders, whose mean lies between their spots.
    """
    members = F.one_hot(pieces).to(values)
    means, sizes = group_means(values, pieces)
    variances, axes = torch.linalg.eigh((values - means[pieces]).T.cov())
    whitening = axes / (variances + 1e-2 * variances.mean() + 1e-12).sqrt()
    points, means = values @ whitening, means @ whitening
    distances = torch.cdist(means, means).cpu().numpy()

    # A place holds most neighbours of most of its spots. It may have been cut into several pieces.
    whole = members @ torch.tensor(distances < APART).to(values)
    n_inside = (whole * (neighbors @ whole >= 0.5)).sum(dim=0)
    is_place = (n_inside >= (whole.sum(dim=0) / 2).clamp(min=MIN_SPOTS)).tolist()
    founders: list[int] = []
    for piece in sizes.argsort(descending=True, stable=True).tolist():
        if not founders or (is_place[piece] and distances[piece, founders].min() >= FAR_APART):
            founders.append(piece)
    nearest = torch.cdist(points, means[founders]).argmin(dim=1)
    shares = members.T @ F.one_hot(nearest, len(founders)).to(values) / sizes[:, None]
    is_pure = shares[founders].diagonal() >= MIN_PURITY
    is_pure[0] = True
    votes = F.one_hot(torch.cdist(points, means[founders][is_pure]).argmin(dim=1)).to(values)
    # A spot counts for half of its neighbours together, so that an odd cell alone stays with them.
    return (votes + 2 * (neighbors @ votes)).argmax(dim=1).unique(return_inverse=True)[1]


def split_by_groups(labels: Tensor, groups: Tensor) -> Tensor:
    """The `labels`, with a new one for each group that is the largest in none of the domains."""
    shape = int(groups.max()) + 1, int(labels.max()) + 1
    table = (groups * shape[1] + labels).bincount(minlength=shape[0] * shape[1]).view(shape)
    has_domain = torch.isin(groups, table.argmax(dim=0))
    return labels.where(has_domain, shape[1] + groups).unique(return_inverse=True)[1]


def directions(values: Tensor) -> Tensor:
    """By their lengths, a handful of extreme spots would outweigh a border through the tissue."""
    return F.normalize(values - values.mean(dim=0), dim=1)


def explained(values: Tensor, labels: Tensor) -> float:
    """How much of the spots' directions the domains account for."""
    means, sizes = group_means(directions(values), labels)
    return float(means.square().sum(dim=1) @ sizes.to(values))
