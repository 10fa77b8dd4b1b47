"""The neighbour vote, on stored labels."""

import pandas as pd

from tissuevi.data import Data, check_key, keys, read_layout, run_setting, spot_table
from tissuevi.spatial import links, majority_vote, nearest_distances, pairs_within

PAPER_NEIGHBORS = 35


def refine_labels(
    adata: Data,
    key: str = keys.DOMAIN,
    *,
    n_neighbors: int | None = None,
    radius: float | None = None,
    spatial_key: str | None = None,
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
    spatial_key, sample_key
        The coordinates, and the sections, between which no vote crosses. By default those that
        `tl.spatial_domains` was given.
    key_added
        By default `key + "_refined"`.
    """
    table = spot_table(adata)
    check_key("key", key, table.obs, "adata.obs")
    if n_neighbors is not None and radius is not None:
        raise ValueError("Give n_neighbors or radius, not both.")
    spatial_key = spatial_key or run_setting(table, key, "spatial_key")
    sample_key = sample_key or run_setting(table, key, "sample_key")
    coordinates, (samples, _) = read_layout(table, spatial_key, sample_key)
    if radius is None:
        count = PAPER_NEIGHBORS if n_neighbors is None else n_neighbors
        neighbors = links(nearest_distances(coordinates, samples, count))
    else:
        neighbors = pairs_within(coordinates, samples, radius)
    labels = pd.Categorical(table.obs[key])
    voted = majority_vote(labels.codes.astype(int), neighbors)
    refined = pd.Categorical.from_codes(voted, dtype=labels.dtype)
    adata.obs[key_added or key + keys.REFINED_SUFFIX] = refined
