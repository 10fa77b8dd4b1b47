"""Which gene modules belong to which domain."""

import pandas as pd

from tissuevi.data import Data, check_key, keys, read_domains, spot_table


def module_domains(
    adata: Data, key: str = keys.DOMAIN, module_key: str = keys.SPATIAL
) -> pd.DataFrame:
    """Modules × domains: each module's mean score in each domain, as a log2 fold change.

    `idxmax(axis=1)` names each module's domain. The scores are smoothed, so do not test them.

    Parameters
    ----------
    adata
        Left unchanged.
    key
        The `obs` column of domains.
    module_key
        The `key_added` of `tl.gene_patterns`.
    """
    table, name = spot_table(adata), module_key + keys.MODULE_SCORES_SUFFIX
    check_key("module_key", name, table.obsm, "adata.obsm")
    means = table.obsm[name].groupby(read_domains(table.obs, key), observed=True).mean()
    return means.T.rename_axis(index=keys.MODULE, columns="domain")
