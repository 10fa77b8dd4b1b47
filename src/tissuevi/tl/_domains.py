"""Tissue domains in one call."""

from typing import Any

from anndata import AnnData

from tissuevi import _constants as keys
from tissuevi._inputs import DataType
from tissuevi.cluster import Method, check_request
from tissuevi.gaaest import GAAEST


def spatial_domains(
    adata: AnnData,
    n_domains: int | None = None,
    *,
    key_added: str = keys.DOMAIN,
    layer: str | None = None,
    spatial_key: str = keys.SPATIAL,
    sample_key: str | None = None,
    connectivity_key: str | None = None,
    data_type: DataType = "counts",
    method: Method | None = None,
    train_kwargs: dict[str, Any] | None = None,
    **model_kwargs: Any,
) -> GAAEST:
    """Train GAAEST on `adata`, find its domains, and return the model.

    Parameters
    ----------
    adata
        Gains `obs[key_added]`, `obs[key_added + "_confidence"]` and `obsm["X_gaaest"]`; also
        `uns[key_added + "_stability"]` if the count is chosen automatically.
    n_domains, method
        See `GAAEST.find_domains`.
    key_added
        The `obs` column for the domains.
    layer, spatial_key, sample_key, connectivity_key, data_type
        See `GAAEST.setup_anndata`.
    train_kwargs
        Passed to `GAAEST.train`.
    **model_kwargs
        Passed to `GAAEST`, such as `smoothing`, `preset` and `seed`.
    """
    check_request(n_domains, method or "consensus", adata.n_obs)
    data = adata.copy() if adata.is_view else adata
    GAAEST.setup_anndata(
        data, layer, spatial_key, sample_key, connectivity_key=connectivity_key, data_type=data_type
    )
    model = GAAEST(data, **model_kwargs)
    model.train(**(train_kwargs or {}))
    domains = model.find_domains(n_domains, method=method)
    probabilities = model.predict(soft=True).to_numpy()

    adata.obs[key_added] = domains.array
    adata.obs[key_added + keys.CONFIDENCE_SUFFIX] = probabilities.max(axis=1)
    adata.obsm[keys.SPOT_LATENT] = model.get_latent_representation()
    # Colours or a curve left by an earlier run would describe other domains.
    for suffix in (keys.COLORS_SUFFIX, keys.STABILITY_SUFFIX):
        adata.uns.pop(key_added + suffix, None)
    if model.stability_ is not None:
        adata.uns[key_added + keys.STABILITY_SUFFIX] = model.stability_.reset_index().to_dict(
            "list"
        )
    return model
