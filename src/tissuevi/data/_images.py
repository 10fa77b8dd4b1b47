"""The histology images that Space Ranger's readers leave in `uns["spatial"]`."""

import numpy as np
from anndata import AnnData

from tissuevi.data import keys

from ._checks import check_key, preview

_WHERE = f"adata.uns[{keys.SPATIAL!r}]"


def _library_of(adata: AnnData, spots: np.ndarray, section: str) -> dict:
    """By the section's name or, as `concat` leaves every library in place, by any label of it."""
    stored = adata.uns.get(keys.SPATIAL, {})
    libraries = {name: entry for name, entry in stored.items() if isinstance(entry, dict)}
    if not libraries:
        raise KeyError(f"There are no images in {_WHERE}.")
    if section in libraries:
        return libraries[section]
    # One image among several sections belongs to only one of them.
    if len(libraries) == 1 and len(spots) == adata.n_obs:
        return next(iter(libraries.values()))
    labels = (column.iloc[spots].unique() for _, column in adata.obs.items())
    named = {str(found[0]) for found in labels if len(found) == 1} & libraries.keys()
    if len(named) != 1:
        raise ValueError(
            f"{_WHERE} has images of {preview(libraries)}, and nothing says which belongs to "
            f"{repr(section) if section else 'these spots'}. Add an obs column that holds each "
            "spot's library under that name."
        )
    return libraries[named.pop()]


def read_image(
    adata: AnnData, spots: np.ndarray, section: str, image_key: str | None
) -> tuple[np.ndarray, float]:
    """The image of one section, and its pixels per unit of the coordinates.

    Without an `image_key`, the sharpest of Space Ranger's images that is there.
    """
    library = _library_of(adata, spots, section)
    images, scales = library.get("images", {}), library.get("scalefactors", {})
    image_key = image_key or next(
        (key for key in [*keys.IMAGES, *images] if key in images), "hires"
    )
    check_key("image_key", image_key, images, f"the images in {_WHERE}")
    check_key("the scale factor", keys.IMAGE_SCALE.format(image_key), scales, "scalefactors")
    return np.asarray(images[image_key]), float(scales[keys.IMAGE_SCALE.format(image_key)])
