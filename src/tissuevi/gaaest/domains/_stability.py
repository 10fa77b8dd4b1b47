"""Choose the number of domains by how well independent mixtures agree."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

# The agreement that it takes to justify e times as many domains.
PRICE = 0.2
# There are so few ways to cut tissue in two or three that mixtures often agree by luck.
FEW, AGREEMENT_OF_FEW = 3, 0.8


def agreements(labels: Tensor, sizes: Tensor | None = None) -> Tensor:
    """The adjusted Rand index of each pair of columns. A row stands for `sizes` spots, or one."""
    sizes = torch.ones_like(labels[:, 0]) if sizes is None else sizes
    indicators = F.one_hot(labels).float()
    tables = torch.einsum("ira,isb->rasb", indicators * sizes[:, None, None], indicators).double()
    together = (tables * (tables - 1)).sum(dim=(1, 3))
    own, n_spots = together.diagonal(), sizes.sum()
    chance = own[:, None] * own / (n_spots * (n_spots - 1))
    return (together - chance) / ((own[:, None] + own) / 2 - chance).clamp(min=1e-9)


def mean_agreement(labels: Tensor) -> float:
    """The mean adjusted Rand index over all pairs of columns of `labels`."""
    others = ~torch.eye(labels.shape[1], dtype=torch.bool, device=labels.device)
    return float(agreements(labels)[others].mean())


def choose_count(stability: pd.Series) -> int:
    """The count at which the curve levels off: past it, a further domain does not pay its price."""
    is_luck = (stability.index <= FEW) & (stability < AGREEMENT_OF_FEW)
    return int((stability - is_luck - PRICE * np.log(stability.index)).idxmax())
