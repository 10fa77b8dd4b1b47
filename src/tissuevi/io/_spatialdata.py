"""Bring what a SpatialData object holds into its table, where the models find it."""

from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import ndimage

from tissuevi.data import (
    check_key,
    field_column,
    fields_are_stacked,
    keys,
    preview,
    read_coordinates,
)

from ._folder import placed_only

MAX_SIDE = 2000


def are_fields(obs: pd.DataFrame, regions: str | None) -> bool:
    """Whether the elements that a table annotates are the fields of view of one slide."""
    if regions not in obs or (fields := field_column(obs)) is None:
        return False
    return np.array_equal(*(pd.factorize(obs[name])[0] for name in (regions, fields)))


def _open_store(path: Path) -> Any:
    try:
        from spatialdata import read_zarr
    except ImportError as error:
        raise ImportError(
            "This input needs spatialdata: pip install '.[spatialdata]' in the tissuevi folder."
        ) from error
    return read_zarr(path, selection=("labels", "shapes", "tables"), on_bad_files="warn")


def read_store(path: Path, table_key: str | None) -> AnnData:
    """One table of a SpatialData store. The other elements are read only for their positions."""
    names = sorted(each.name for each in (path / "tables").iterdir() if each.is_dir())
    if table_key is None and len(names) != 1:
        raise ValueError(f"{path} has the tables {preview(names)}. Name one with table_key=.")
    check_key("table_key", table_key := table_key or names[0], names, "the store's tables")
    table = ad.read_zarr(path / "tables" / table_key)
    if keys.SPATIAL in table.obsm:
        points = np.asarray(table.obsm[keys.SPATIAL])
        regions = table.uns.get(keys.SPATIALDATA, {}).get("region_key")
        is_local = fields_are_stacked(table.obs, points, np.zeros(len(points), int))
        if not (is_local and are_fields(table.obs, regions)):
            return table
        table.obsm[f"{keys.SPATIAL}_local"] = points
        if "global" in table.obsm:
            table.obsm[keys.SPATIAL] = table.obsm["global"]
            return table
    table.obsm[keys.SPATIAL] = _positions(_open_store(path), table)
    return placed_only(table)


def _transformations(element: Any) -> dict[str, np.ndarray]:
    """Its affine matrix, on x and y, to each of its coordinate systems."""
    from spatialdata.transformations import get_transformation

    systems = get_transformation(element, get_all=True).items()
    return {name: each.to_affine_matrix(("x", "y"), ("x", "y")) for name, each in systems}


def _centroids(element: Any, instances: pd.Series) -> np.ndarray:
    """Their x, y and 1, in the element's own units. NaN where an outline is empty."""
    from spatialdata import get_centroids

    if hasattr(element, "geometry"):
        centres = element.geometry.centroid
        table = pd.DataFrame({"x": centres.x, "y": centres.y, "one": 1})
        return table.reindex(instances).to_numpy(float)
    system, outward = next(iter(_transformations(element).items()))
    table = get_centroids(element, system).compute()[["x", "y"]].assign(one=1)
    return table.reindex(instances).to_numpy(float) @ np.linalg.inv(outward).T


def _annotated(table: AnnData) -> list[pd.Series]:
    if keys.SPATIALDATA not in table.uns:
        raise ValueError("The table annotates no element, so it has no positions.")
    return [table.obs[table.uns[keys.SPATIALDATA][key]] for key in ("region_key", "instance_key")]


def _positions(sdata: Any, table: AnnData) -> np.ndarray:
    regions, instances = _annotated(table)
    if unreadable := [name for name in regions.unique() if name not in sdata]:
        raise ValueError(
            f"The table has no positions, and its outlines {preview(unreadable)} cannot be read."
        )
    systems = {name: _transformations(sdata[name]) for name in regions.unique()}
    shared = sorted(
        set.intersection(*map(set, systems.values())), key=lambda name: name != "global"
    )
    positions, is_slide = np.empty((table.n_obs, 2)), shared and are_fields(table.obs, regions.name)
    for name, outward in systems.items():
        centroids = _centroids(sdata[name], instances[spots := (regions == name).to_numpy()])
        positions[spots] = (centroids @ outward[shared[0]].T if is_slide else centroids)[:, :2]
    return positions


def attach_positions(sdata: Any, table_key: str = "table") -> None:
    """Give a table of a `SpatialData` object `obsm["spatial"]`, if its reader did not.

    The positions are the centroids of the shapes or labels that the table annotates, each in the
    units of its own element. Fields of view get the coordinate system that they share.
    """
    check_key("table_key", table_key, sdata.tables, "sdata.tables")
    sdata.tables[table_key].obsm[keys.SPATIAL] = _positions(sdata, sdata.tables[table_key])


def attach_image(sdata: Any, image_key: str, table_key: str = "table") -> None:
    """Store an image of a `SpatialData` object in its table, in the frame of the table's spots.

    The store's transformations do the registration. Afterwards `SpatialConvVAE.setup_anndata`
    takes `sdata[table_key]` with the same `image_key`.

    Parameters
    ----------
    sdata
        Its table must annotate one element, and have positions in `obsm["spatial"]`, in
        any unit. It gains the image, at most 2,000 pixels wide, in `uns["spatial"]`.
    image_key
        An RGB image in `sdata.images`.
    table_key
        The table in `sdata.tables`.
    """
    from spatialdata import get_pyramid_levels

    check_key("image_key", image_key, sdata.images, "sdata.images")
    check_key("table_key", table_key, sdata.tables, "sdata.tables")
    table, image = sdata.tables[table_key], sdata.images[image_key]
    regions = sdata.get_annotated_regions(table)
    if len(regions) != 1:
        raise ValueError(f"The table annotates {len(regions)} elements; it must be one section.")
    if hasattr(image, "children"):
        image = get_pyramid_levels(image, n=len(image.children) - 1)
    spots_to, image_to = map(_transformations, (sdata[regions[0]], image))
    shared = [system for system in spots_to if system in image_to]
    if not shared:
        raise ValueError(f"{image_key!r} and {regions[0]!r} share no coordinate system.")
    # The table's positions may have other units than its element, as Xenium's microns and pixels.
    points = np.column_stack([read_coordinates(table, keys.SPATIAL)[:, :2], np.ones(table.n_obs)])
    centroids = _centroids(sdata[regions[0]], _annotated(table)[1])
    is_placed = np.isfinite(centroids).all(axis=1)
    to_element = np.linalg.lstsq(points[is_placed], centroids[is_placed])[0].T
    to_image = np.linalg.solve(image_to[shared[0]], spots_to[shared[0]] @ to_element)
    to_image = to_image[[1, 0, 2]][:, [1, 0, 2]]
    to_image[2] = 0, 0, 1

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
