"""Bring what a SpatialData object holds into its table, where the models find it."""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import ndimage

from tissuevi.data import check_key, keys, preview, read_coordinates

MAX_SIDE = 2000


def _optional(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This input needs {module}: pip install '.[spatialdata]' in the tissuevi folder."
        ) from error


def read_store(path: Path, table_key: str | None) -> AnnData:
    """One table of a SpatialData store, with positions."""
    sdata = _optional("spatialdata").read_zarr(path)
    if table_key is None and len(sdata.tables) != 1:
        raise ValueError(
            f"{path} has the tables {preview(sdata.tables)}. Name one with table_key=."
        )
    table_key = table_key or next(iter(sdata.tables))
    check_key("table_key", table_key, sdata.tables, "the store's tables")
    if keys.SPATIAL not in sdata.tables[table_key].obsm:
        attach_positions(sdata, table_key)
    return sdata.tables[table_key]


def read_xenium(folder: Path) -> AnnData:
    """The cells of a Xenium run, with their centroids."""
    unused = ["cells_boundaries", "nucleus_boundaries", "cells_labels", "nucleus_labels"]
    unused += ["transcripts", "morphology_mip", "morphology_focus", "aligned_images"]
    reader = _optional("spatialdata_io").xenium
    return reader(folder, cells_as_circles=True, **dict.fromkeys(unused, False)).tables["table"]


def attach_positions(sdata: Any, table_key: str = "table") -> None:
    """Give a table of a `SpatialData` object `obsm["spatial"]`, if its reader did not.

    The positions are the centroids of the shapes or labels that the table annotates, each in the
    units of its own element.
    """
    from spatialdata import get_centroids
    from spatialdata.transformations import get_transformation

    check_key("table_key", table_key, sdata.tables, "sdata.tables")
    table = sdata.tables[table_key]
    if keys.SPATIALDATA not in table.uns:
        raise ValueError(f"The table {table_key!r} annotates no element, so it has no positions.")
    regions, instances = (
        table.obs[table.uns[keys.SPATIALDATA][key]] for key in ("region_key", "instance_key")
    )
    positions = np.empty((table.n_obs, 2))
    for region in regions.unique():
        system, outward = next(iter(get_transformation(sdata[region], get_all=True).items()))
        centroids = get_centroids(sdata[region], system).compute()[["x", "y"]].assign(one=1)
        inward = outward.inverse().to_affine_matrix(("x", "y"), ("x", "y"))[:2]
        spots = (regions == region).to_numpy()
        positions[spots] = centroids.loc[instances[spots]].to_numpy() @ inward.T
    table.obsm[keys.SPATIAL] = positions


def attach_image(sdata: Any, image_key: str, table_key: str = "table") -> None:
    """Store an image of a `SpatialData` object in its table, in the frame of the table's spots.

    The store's transformations do the registration. Afterwards `SpatialConvVAE.setup_anndata`
    takes `sdata[table_key]` with the same `image_key`.

    Parameters
    ----------
    sdata
        Its table must annotate one element, and have that element's positions in
        `obsm["spatial"]`. It gains the image, at most 2,000 pixels wide, in `uns["spatial"]`.
    image_key
        An RGB image in `sdata.images`.
    table_key
        The table in `sdata.tables`.
    """
    from spatialdata import get_pyramid_levels
    from spatialdata.transformations import get_transformation

    check_key("image_key", image_key, sdata.images, "sdata.images")
    check_key("table_key", table_key, sdata.tables, "sdata.tables")
    table, image = sdata.tables[table_key], sdata.images[image_key]
    regions = sdata.get_annotated_regions(table)
    if len(regions) != 1:
        raise ValueError(f"The table annotates {len(regions)} elements; it must be one section.")
    if hasattr(image, "children"):
        image = get_pyramid_levels(image, n=len(image.children) - 1)
    spots_to, image_to = (get_transformation(e, get_all=True) for e in (sdata[regions[0]], image))
    shared = [system for system in spots_to if system in image_to]
    if not shared:
        raise ValueError(f"{image_key!r} and {regions[0]!r} share no coordinate system.")
    spots_out, image_out = (
        transformations[shared[0]].to_affine_matrix(("y", "x"), ("y", "x"))
        for transformations in (spots_to, image_to)
    )
    to_image = np.linalg.solve(image_out, spots_out)

    extent = 1.05 * read_coordinates(table, keys.SPATIAL).max(axis=0)[1::-1]
    scale = min(np.sqrt(abs(np.linalg.det(to_image))), MAX_SIDE / extent.max())
    matrix, shape = to_image @ np.diag([1 / scale, 1 / scale, 1]), np.ceil(extent * scale)
    channels = [
        ndimage.affine_transform(channel, matrix, output_shape=tuple(shape.astype(int)), order=1)
        for channel in image.transpose("c", "y", "x").to_numpy()
    ]
    library = table.uns.setdefault(keys.SPATIAL, {}).setdefault(regions[0], {})
    library.setdefault("images", {})[image_key] = np.stack(channels, axis=-1)
    library.setdefault("scalefactors", {})[keys.IMAGE_SCALE.format(image_key)] = float(scale)
