"""Where the domains occur."""

import numpy as np
import pandas as pd

from tissuevi.data import Data, keys, read_domains, read_groups, run_setting, spot_table


def domain_composition(
    adata: Data, key: str = keys.DOMAIN, sample_key: str | None = None, *, normalize: bool = True
) -> pd.DataFrame:
    """Sections × domains: the share of each section's labelled spots that lies in each domain.

    Parameters
    ----------
    adata
        Left unchanged.
    key
        The `obs` column of domains.
    sample_key
        The `obs` column that gives the rows, such as sections, patients or conditions. By default
        the sections that `tl.spatial_domains` was given.
    normalize
        `False` gives numbers of spots.
    """
    table = spot_table(adata)
    labels, sample_key = (
        read_domains(table.obs, key),
        sample_key or run_setting(table, key, "sample_key"),
    )
    read_groups(table.obs, "sample_key", sample_key)
    sections = np.full(table.n_obs, "all") if sample_key is None else table.obs[sample_key].array
    counts = pd.Series(labels).groupby(sections, observed=True).value_counts().unstack()
    counts = counts.reindex(columns=labels.categories).rename_axis(index=sample_key, columns=key)
    return counts.div(counts.sum(axis=1).clip(lower=1), axis=0) if normalize else counts
