"""Labels to and from the viewers."""

from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from tissuevi.data import (
    Data,
    Groups,
    category_colors,
    check_key,
    keys,
    read_domains,
    read_run_layout,
    spot_table,
    staged,
)

from ._geojson import read_outlines, write_outlines
from ._label_tables import read_table, write_table

_OUTLINE_SUFFIXES = (".geojson", ".json")


def _chosen(
    table: AnnData, key: str, spatial_key: str | None, sample_key: str | None, section: str | None
) -> tuple[np.ndarray, np.ndarray, Groups]:
    """The spots of the `section` or of all, their positions and their sections."""
    points, sections = read_run_layout(table, key, spatial_key, sample_key)
    if section is None:
        return np.arange(len(points)), points[:, :2], sections
    check_key("section", str(section), sections.names, "the sections")
    spots = np.flatnonzero(sections.codes == sections.names.index(str(section)))
    return spots, points[spots, :2], Groups(0 * spots, [str(section)])


def read_labels(
    adata: Data,
    path: str | PathLike[str],
    key: str = keys.DOMAIN,
    *,
    section: str | None = None,
    scale: float = 1.0,
    spatial_key: str | None = None,
    sample_key: str | None = None,
) -> pd.Series:
    """Read labels from a viewer, such as for `GAAEST.learn_domains`.

    Parameters
    ----------
    adata
        Left unchanged.
    path
        A `.geojson` file of named outlines, as QuPath writes it. Or a `.csv` file of spots and
        their labels, as Loupe Browser and Xenium Explorer have it.
    section
        In a study, the section that the file is about. Otherwise each outline needs the property
        `section`, and barcodes that repeat need a column of that name.
    scale
        The image's pixels for each unit of the coordinates. It is 1 for Visium's full image.
    key, spatial_key, sample_key
        The coordinates and sections are by default those of the run `key`.

    Returns
    -------
    pandas.Series
        Categorical, on `obs_names`, with NaN for spots without a label.
    """
    table, path = spot_table(adata), Path(path).expanduser()
    spots, points, sections = _chosen(table, key, spatial_key, sample_key, section)
    labels = np.full(table.n_obs, None)
    if path.suffix.lower() in _OUTLINE_SUFFIXES:
        labels[spots] = read_outlines(path, scale * points, sections)
    else:
        known = pd.Categorical(table.obs.get(key, [])).categories
        labels[spots] = read_table(path, table.obs.iloc[spots], sections, known)
    return pd.Series(labels, table.obs_names, dtype="category")


def write_labels(
    adata: Data,
    path: str | PathLike[str],
    key: str = keys.DOMAIN,
    *,
    section: str | None = None,
    scale: float = 1.0,
    spatial_key: str | None = None,
    sample_key: str | None = None,
) -> None:
    """Write the labels in `obs[key]` for a viewer. The arguments are those of `read_labels`.

    A `.geojson` file holds their outlines, for QuPath. A `.csv` file is for Xenium Explorer if the
    cells have its IDs, and else for Loupe Browser. Viewers show one `section` at a time.
    """
    table, path = spot_table(adata), Path(path).expanduser()
    if path.suffix.lower() not in (".csv", *_OUTLINE_SUFFIXES):
        raise ValueError(f"{path.name} must end in .csv or .geojson.")
    labels = read_domains(table.obs, key)
    spots, points, sections = _chosen(table, key, spatial_key, sample_key, section)
    with staged(path.parent) as scratch:
        if path.suffix.lower() == ".csv":
            write_table(scratch / path.name, table.obs.iloc[spots], sections, key)
        else:
            colors = category_colors(adata, key, len(labels.categories))
            write_outlines(scratch / path.name, scale * points, sections, labels[spots], colors)
