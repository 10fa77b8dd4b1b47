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


def mean_agreement(labels: Tensor, n_clusters: int) -> float:
    """The mean adjusted Rand index over all pairs of columns of `labels`."""
    n_spots, n_runs = labels.shape
    indicators = F.one_hot(labels, n_clusters).flatten(1).float()
    tables = (indicators.T @ indicators).double().view(n_runs, n_clusters, n_runs, n_clusters)
    together = (tables * (tables - 1)).sum(dim=(1, 3))
    own = together.diagonal()
    chance = own[:, None] * own / (n_spots * (n_spots - 1))
    index = (together - chance) / ((own[:, None] + own) / 2 - chance).clamp(min=1e-9)
    return float(index[~torch.eye(n_runs, dtype=torch.bool, device=index.device)].mean())


def choose_count(stability: pd.Series) -> int:
    """The count at which the curve levels off: past it, a further domain does not pay its price."""
    is_luck = (stability.index <= FEW) & (stability < AGREEMENT_OF_FEW)
    return int((stability - is_luck - PRICE * np.log(stability.index)).idxmax())
