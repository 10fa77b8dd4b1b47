"""The keys that a one-call function was given, so that later calls need not repeat them."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from tissuevi.data import keys

from ._checks import check_key
from ._modalities import Data
from ._sections import Groups, read_domains, read_layout

_DEFAULTS = {
    "spatial_key": keys.SPATIAL,
    "sample_key": None,
    "layer": None,
    "data_type": "counts",
}


def record_run(data: Data, key: str, **settings: Any) -> None:
    """Write `uns[key + "_params"]`."""
    given = {name: value for name, value in settings.items() if isinstance(value, str | list)}
    data.uns[key + keys.PARAMS_SUFFIX] = given


def run_setting(data: Data, key: str, name: str, default: Any = None) -> Any:
    """That of the run `key`, or else of the last setup. Sections without a column are forgotten."""
    params = key.removesuffix(keys.REFINED_SUFFIX) + keys.PARAMS_SUFFIX
    recorded = data.uns.get(params, data.uns.get(keys.SETUP, {}))
    value = recorded.get(name, _DEFAULTS.get(name, default))
    return None if name == "sample_key" and value not in data.obs else value


def read_run_layout(
    table: AnnData, key: str, spatial_key: str | None, sample_key: str | None
) -> tuple[np.ndarray, Groups]:
    """The coordinates and the sections. Keys left out are those of the run `key`."""
    spatial_key = spatial_key or run_setting(table, key, "spatial_key")
    return read_layout(table, spatial_key, sample_key or run_setting(table, key, "sample_key"))


def free_key(data: Data, key: str, usual: str, suffix: str, results: pd.DataFrame) -> str:
    """Where the run under `key` may put its embedding: the `usual` place, unless another has it.

    A run is still there if `results` has a column of its key and `suffix`.
    """
    others = (name.removesuffix(keys.PARAMS_SUFFIX) for name in data.uns)
    is_taken = any(
        data.uns[other + keys.PARAMS_SUFFIX].get("use_rep", usual) == usual
        for other in others
        if other != key and other + keys.PARAMS_SUFFIX in data.uns and other + suffix in results
    )
    return f"{usual}_{key}" if is_taken else usual


def read_confidence(data: Data, key: str) -> np.ndarray:
    """That of the labels now in `obs[key]`, which may since have been renamed or merged."""
    check_key("key", key + keys.CONFIDENCE_SUFFIX, data.obs, "adata.obs")
    if (chances := data.obsm.get(key + keys.PROBABILITIES_SUFFIX)) is None:
        return data.obs[key + keys.CONFIDENCE_SUFFIX].to_numpy(float)
    labels, stored = (
        read_domains(data.obs, key).codes,
        data.obs[key + keys.CONFIDENCE_SUFFIX].to_numpy(),
    )
    matches = np.isclose(chances, stored[:, None], rtol=0, atol=1e-6)
    is_clear = (labels >= 0) & (matches.sum(axis=1) == 1)
    holds = np.zeros((labels.max() + 1, chances.shape[1]), dtype=bool)
    holds[labels[is_clear], matches[is_clear].argmax(axis=1)] = True
    if (holds.sum(axis=0) > 1).any():
        raise ValueError(
            f"adata.obs[{key!r}] has changed since its confidence was written. Write both anew "
            f"with model.annotate(adata, {key!r})."
        )
    return np.where(is_clear, (chances * holds[labels]).sum(axis=1), stored)
