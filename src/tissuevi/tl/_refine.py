"""The neighbour vote, on an AnnData."""

import pandas as pd
from anndata import AnnData

from tissuevi import _constants as keys
from tissuevi._checks import check_key
from tissuevi._inputs import read_coordinates, read_samples
from tissuevi.cluster import majority_vote
from tissuevi.pp._graph import links, nearest_distances, pairs_within

PAPER_NEIGHBORS = 35


def refine_labels(
    adata: AnnData,
    key: str = keys.DOMAIN,
    *,
    n_neighbors: int | None = None,
    radius: float | None = None,
    spatial_key: str = keys.SPATIAL,
    sample_key: str | None = None,
    key_added: str | None = None,
) -> None:
    """Give each spot the label that more than half of its neighbours have, if there is one.

    The vote removes specks, and with them any structure thinner than the neighbourhood. Spots
    without a label neither vote nor get one.

    Parameters
    ----------
    adata
        Gains the categorical column `obs[key_added]`.
    key
        The `obs` column of labels.
    n_neighbors
        How many of the nearest spots vote. The default is the GAAEST paper's 35.
    radius
        Instead of a count: all spots within this distance vote, in the coordinates' units.
    spatial_key
        The coordinates in `obsm`.
    sample_key
        The `obs` column that names the sections. No vote crosses between them.
    key_added
        By default `key + "_refined"`.
    """
    check_key("key", key, adata.obs, "adata.obs")
    if n_neighbors is not None and radius is not None:
        raise ValueError("Give n_neighbors or radius, not both.")
    coordinates, samples = read_coordinates(adata, spatial_key), read_samples(adata, sample_key)
    if radius is None:
        count = PAPER_NEIGHBORS if n_neighbors is None else n_neighbors
        neighbors = links(nearest_distances(coordinates, samples, count))
    else:
        neighbors = pairs_within(coordinates, samples, radius)
    labels = pd.Categorical(adata.obs[key])
    voted = majority_vote(labels.codes.astype(int), neighbors)
    refined = pd.Categorical.from_codes(voted, dtype=labels.dtype)
    adata.obs[key_added or key + keys.REFINED_SUFFIX] = refined
