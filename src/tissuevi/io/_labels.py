"""Labels that were drawn in a viewer."""

import json
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from tissuevi.data import Data, Groups, keys, read_layout, run_setting, spot_table


def _outline_name(feature: dict) -> str | None:
    """As QuPath and Xenium Explorer name an outline: by its class, or else by its own name."""
    properties = feature.get("properties") or {}
    kind = properties.get("classification")
    return (kind.get("name") if isinstance(kind, dict) else kind) or properties.get("name")


def _from_outlines(path: Path, points: np.ndarray, sections: Groups) -> np.ndarray:
    import shapely

    content = json.loads(path.read_bytes())
    features = content if isinstance(content, list) else content.get("features", [content])
    outlines = [(shapely.geometry.shape(f["geometry"]), f) for f in features if _outline_name(f)]
    labels = np.full(len(points), None)
    # An outline within another goes before it.
    for outline, feature in sorted(outlines, key=lambda pair: -pair[0].area):
        is_inside = shapely.intersects_xy(shapely.make_valid(outline), points[:, :2])
        if len(sections.names) > 1:
            section = str(feature["properties"].get(keys.SECTION))
            if section not in sections.names:
                raise ValueError(
                    f"The outlines in {path} do not say which section they are drawn on. Read "
                    "them for that section alone."
                )
            is_inside &= sections.codes == sections.names.index(section)
        labels[is_inside] = str(_outline_name(feature))
    return labels


def _from_table(path: Path, obs: pd.DataFrame, sections: Groups) -> np.ndarray:
    table = pd.read_csv(path, dtype=str, keep_default_na=False, skipinitialspace=True)
    # The apostrophe that keeps a spreadsheet from running a name is no part of it.
    table = table.apply(
        lambda cells: cells.str.strip().str.replace(r"^'(?=[=+\-@])", "", regex=True)
    )
    if table.shape[1] < 2:
        raise ValueError(f"{path} must have two comma-separated columns: the spot and its label.")
    table = table[table.iloc[:, 1] != ""].drop_duplicates()
    marked, names = pd.Index(table.iloc[:, 0]), [obs.index]
    names += [
        pd.Index(obs[name].astype(str)) for name in (keys.BARCODE, keys.CELL_ID) if name in obs
    ]
    spots = max(names, key=lambda each: marked.isin(each).sum())
    if keys.SECTION in table.columns[2:] and len(sections.names) > 1:
        marked = pd.MultiIndex.from_arrays([marked, table[keys.SECTION]])
        spots = pd.MultiIndex.from_arrays([spots, np.array(sections.names)[sections.codes]])
    if marked.has_duplicates or spots[spots.isin(marked)].has_duplicates:
        raise ValueError(
            f"The names in {path} do not tell one spot and label each. In a study, add a third "
            "column, 'section'."
        )
    return table.iloc[:, 1].set_axis(marked).reindex(spots).to_numpy(object)


def read_labels(
    adata: Data,
    path: str | PathLike[str],
    key: str = keys.DOMAIN,
    *,
    spatial_key: str | None = None,
    sample_key: str | None = None,
) -> pd.Series:
    """Read marks from a viewer, such as for `GAAEST.learn_domains`.

    Parameters
    ----------
    adata
        Left unchanged.
    path
        A `.geojson` file of named outlines in the units of the coordinates, as QuPath writes it. Or
        a `.csv` file with a header, the spots in its first column and their labels in the second,
        as Loupe Browser writes it.
    key, spatial_key, sample_key
        The coordinates and sections are by default those of the run `key`. In a study, an outline
        needs the property `section`, and barcodes that repeat need a column of that name.

    Returns
    -------
    pandas.Series
        Categorical, on `obs_names`, with NaN for spots without a mark.
    """
    table, path = spot_table(adata), Path(path).expanduser()
    spatial_key = spatial_key or run_setting(table, key, "spatial_key")
    points, sections = read_layout(
        table, spatial_key, sample_key or run_setting(table, key, "sample_key")
    )
    is_outlines = path.suffix.lower() in (".geojson", ".json")
    labels = (
        _from_outlines(path, points, sections)
        if is_outlines
        else _from_table(path, table.obs, sections)
    )
    if pd.isna(labels).all():
        cause = (
            "its outlines need a name, and the units of the coordinates"
            if is_outlines
            else "its first column must name them"
        )
        raise ValueError(f"{path} labels none of the spots: {cause}.")
    return pd.Series(labels, table.obs_names, dtype="category")
