"""Scores for a set of domains."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn import metrics

from tissuevi.data import Data, check_key, keys, run_setting, spot_table

# The silhouette compares all pairs, so larger data is scored on a sample of this size.
MAX_SILHOUETTE_SPOTS = 10_000

_AGREEMENT = {
    "ARI": metrics.adjusted_rand_score,
    "NMI": metrics.normalized_mutual_info_score,
    "AMI": partial(metrics.adjusted_mutual_info_score, average_method="max"),
    "FMI": metrics.fowlkes_mallows_score,
}


def _codes(adata: Data, argument: str, key: str) -> np.ndarray:
    check_key(argument, key, adata.obs, "adata.obs")
    labels = adata.obs[key].astype(object)
    return pd.factorize(labels.mask(labels.isin(keys.NO_LABEL)))[0]


def domain_metrics(
    adata: Data,
    key: str = keys.DOMAIN,
    reference_key: str | None = None,
    *,
    use_rep: str | None = None,
) -> pd.Series:
    """Score domains against reference labels or, without any, by how well they separate.

    Spots that lack a label in either column are skipped.

    Parameters
    ----------
    adata
        Left unchanged.
    key
        The `obs` column of domains.
    reference_key
        The `obs` column of reference labels.
    use_rep
        The embedding in `obsm`, used when there is no reference. By default that of the run.

    Returns
    -------
    With a reference: `ARI`, `NMI`, `AMI` and `FMI`. Without: `silhouette` (on 10,000 spots at
    most) and `davies_bouldin`, the only one for which lower is better.
    """
    adata = spot_table(adata)
    found = _codes(adata, "key", key)
    if reference_key is not None:
        reference = _codes(adata, "reference_key", reference_key)
        labelled = (found >= 0) & (reference >= 0)
        if not labelled.any():
            raise ValueError(f"No spot has a label in both {key!r} and {reference_key!r}.")
        pair = reference[labelled], found[labelled]
        return pd.Series({name: score(*pair) for name, score in _AGREEMENT.items()})

    use_rep = use_rep or run_setting(adata, key, "use_rep", keys.SPOT_LATENT)
    check_key("use_rep", use_rep, adata.obsm, "adata.obsm")
    if found.max() < 1:
        raise ValueError(f"adata.obs[{key!r}] needs at least two domains to be scored.")
    pair = np.asarray(adata.obsm[use_rep])[found >= 0], found[found >= 0]
    silhouette = metrics.silhouette_score(*pair, sample_size=MAX_SILHOUETTE_SPOTS, random_state=0)
    separation = metrics.davies_bouldin_score(*pair)
    return pd.Series({"silhouette": silhouette, "davies_bouldin": separation})
