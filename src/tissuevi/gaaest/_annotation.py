"""Write domains into the user's object, together with all that describes them."""

import numpy as np
import pandas as pd

from tissuevi.data import Data, distinct_colors, free_key, keys, spot_table

from .domains import Assignment


def write_domains(
    data: Data, key: str, found: Assignment, latent: np.ndarray, stability: pd.DataFrame | None
) -> str:
    """Returns the key of the embedding."""
    records = {
        keys.REPRODUCIBILITY_SUFFIX: found.reproducibility().reset_index(),
        keys.COLORS_SUFFIX: distinct_colors(len(found.labels.categories)),
        keys.CHECKS_SUFFIX: found.artefacts(spot_table(data).obs, None),
    }
    if stability is not None:
        records[keys.STABILITY_SUFFIX] = stability.reset_index().to_dict("list")
    latent_key = free_key(data, key, keys.SPOT_LATENT, keys.CONFIDENCE_SUFFIX, data.obs)
    data.obs[key], data.obs[key + keys.CONFIDENCE_SUFFIX] = found.labels, found.confidence
    data.obsm[key + keys.PROBABILITIES_SUFFIX] = found.chances.to_numpy(np.float32)
    data.obsm[latent_key] = latent
    # A curve left by an earlier run would describe other domains.
    data.uns.pop(key + keys.STABILITY_SUFFIX, None)
    data.uns.update({key + suffix: record for suffix, record in records.items()})
    return latent_key
