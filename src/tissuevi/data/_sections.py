"""Which section each spot belongs to, and whether sections are stacked without saying so."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.spatial import KDTree

from tissuevi.data import keys

from ._checks import check_key, preview
from ._positions import read_array_indices, read_coordinates

_MAX_PROBED_SPOTS = 20_000
_MIN_SECTION_SIZE, _MIN_FIELD_SIZE = 50, 10
_FIELD_COLUMN = r"(?i)(fov|field([_ .]of[_ .]view)?|tile)([_ .]?(id|name|labels?))?"


class Groups(NamedTuple):
    """Each spot's group, numbered from 0 without gaps, and the groups' names."""

    codes: np.ndarray
    names: list[str]


def members(codes: np.ndarray) -> list[np.ndarray]:
    """The ascending spots of each group that has any."""
    sizes = np.bincount(codes)
    return np.split(np.argsort(codes, kind="stable"), sizes[sizes > 0].cumsum()[:-1])


def read_groups(obs: pd.DataFrame, argument: str, key: str | None) -> Groups:
    """The groups in `obs[key]`, in order of appearance; one without a name if there is no key."""
    if key is None:
        return Groups(np.zeros(len(obs), dtype=np.intp), [""])
    check_key(argument, key, obs, "adata.obs")
    codes, names = pd.factorize(obs[key])
    if (codes < 0).any():
        raise ValueError(
            f"adata.obs[{key!r}] has no {argument.removesuffix('_key')} for "
            f"{preview(obs.index[codes < 0], 3)}. Label or remove those spots."
        )
    return Groups(codes, [str(name) for name in names])


def read_domains(obs: pd.DataFrame, key: str) -> pd.Categorical:
    """The domains in `obs[key]`."""
    check_key("key", key, obs, "adata.obs")
    return pd.Categorical(obs[key])


def read_marks(obs: pd.DataFrame, labels: str | pd.Series) -> pd.Categorical:
    """Each spot's label, from a column of `obs` or from a Series on some of its names."""
    if isinstance(labels, str):
        check_key("labels", labels, obs, "adata.obs")
        labels = obs[labels]
    elif not isinstance(labels, pd.Series):
        raise TypeError("labels must be the name of an obs column, or a Series on obs_names.")
    if not labels.index.equals(obs.index):
        if len(unknown := labels.dropna().index.difference(obs.index)):
            raise ValueError(f"The labels name spots that the data lacks: {preview(unknown, 3)}.")
        if obs.index.has_duplicates or labels.dropna().index.has_duplicates:
            raise ValueError("The spots' names repeat, so give a label or NaN for every spot.")
        labels = labels.dropna().reindex(obs.index)
    marks = pd.Categorical(labels)
    marks = marks.remove_categories(marks.categories.intersection(keys.NO_LABEL))
    # Whole numbers turn into floats beside NaN.
    return marks.rename_categories(
        lambda name: str(name).removesuffix(".0") if isinstance(name, float) else str(name)
    )


def read_layout(
    adata: AnnData, spatial_key: str, sample_key: str | None
) -> tuple[np.ndarray, Groups]:
    """The coordinates and the sections."""
    coordinates = read_coordinates(adata, spatial_key)
    sections = read_groups(adata.obs, "sample_key", sample_key)
    check_not_stacked(adata, coordinates, sections, is_named=sample_key is not None)
    return coordinates, sections


def check_not_stacked(
    table: AnnData, coordinates: np.ndarray, sections: Groups, *, is_named: bool
) -> None:
    """Refuse sections that hold several on top of each other, `is_named` by the user or not."""
    _check_fields_apart(table, coordinates, sections)
    if is_named and len(sections.names) == 1:
        return
    for spots in members(sections.codes):
        obs = table.obs if len(spots) == len(table) else table.obs.iloc[spots]
        # Only a certain sign overrules the user's own sample_key.
        for sign, column in _signs_of_stacking(obs, coordinates[spots], is_named):
            named = repr(column) if column else ""
            raise ValueError(
                f"{sign}, so the data seems to hold several sections on top of each other. Name "
                f"the obs column that tells them apart with sample_key={named}. If it is one "
                "section, name a column that has one value."
            )


def field_column(obs: pd.DataFrame) -> str | None:
    """The column that names the fields of view of an imaging run, if there is one."""
    return next((name for name in obs if re.fullmatch(_FIELD_COLUMN, str(name))), None)


def fields_are_stacked(obs: pd.DataFrame, coordinates: np.ndarray, sections: np.ndarray) -> bool:
    """Whether a section is hardly larger than one of its several fields of view."""
    if (column := field_column(obs)) is None or coordinates.shape[1] != 2:
        return False
    fields = pd.DataFrame(coordinates).groupby([sections, pd.factorize(obs[column])[0]])
    low, high = (each[fields.size() >= _MIN_FIELD_SIZE] for each in (fields.min(), fields.max()))
    by_section = (high - low).groupby(level=0)
    whole = high.groupby(level=0).max() - low.groupby(level=0).min()
    return bool(((whole < 1.25 * by_section.median()).all(axis=1) & (by_section.size() > 1)).any())


def _check_fields_apart(table: AnnData, coordinates: np.ndarray, sections: Groups) -> None:
    if fields_are_stacked(table.obs, coordinates, sections.codes):
        pairs = [name for name, each in table.obsm.items() if each.shape[1:] == (2,)]
        others = [name for name in pairs if not np.array_equal(table.obsm[name], coordinates)]
        fix = f"spatial_key={others[0]!r}" if others else "spatial_key=, from the global columns"
        raise ValueError(
            f"The fields of view in obs[{field_column(table.obs)!r}] lie on top of each other, so "
            f"the positions are local to each field. Name the global positions with {fix}."
        )


def _label_columns(obs: pd.DataFrame) -> list[tuple[str, np.ndarray]]:
    """The codes of each column that could name sections, those with the fewest values first."""
    columns = [(str(name), pd.factorize(column)[0]) for name, column in obs.items()]
    labels = [(name, codes) for name, codes in columns if 1 <= codes.max() < max(len(obs) // 10, 2)]
    return sorted(labels, key=lambda label: label[1].max())


def _signs_of_stacking(
    obs: pd.DataFrame, points: np.ndarray, only_certain: bool
) -> Iterator[tuple[str, str | None]]:
    """Each sign, with the column that separates the sections if there is one."""
    identities = {}
    if not (only_certain or obs.index.is_unique):
        identities["barcodes"] = pd.factorize(obs.index)[0]
    if (indices := read_array_indices(obs)) is not None and points.shape[1] == 2:
        identities["array positions"] = (indices[:, 0] << 24) + indices[:, 1]
    for what, identity in identities.items():
        if not pd.Index(identity).is_unique:
            separating = (
                name
                for name, codes in _label_columns(obs)
                if pd.MultiIndex.from_arrays([identity, codes]).is_unique
            )
            yield f"The {what} repeat", next(separating, None)
    if not only_certain and indices is None and len(obs) >= 2 * _MIN_SECTION_SIZE:
        probed = _spots_in_windows(points)
        yield from _overlapping_blocks(obs.iloc[probed], points[probed])


def _spots_in_windows(points: np.ndarray) -> np.ndarray:
    """All spots or, of many, those in windows scattered over the tissue."""
    if len(points) <= _MAX_PROBED_SPOTS:
        return np.arange(len(points))
    n_across = int(np.sqrt(len(points) / 500))
    x, y = (((v - v.min()) / (np.ptp(v) or 1) * n_across).astype(np.int64) for v in points.T[:2])
    window = x * (n_across + 1) + y
    sizes = np.bincount(window)
    order = np.random.default_rng(0).permutation(len(sizes))
    n_taken = np.searchsorted(sizes[order].cumsum(), _MAX_PROBED_SPOTS) + 1
    return np.flatnonzero(np.isin(window, order[:n_taken]))


def _overlapping_blocks(obs: pd.DataFrame, points: np.ndarray) -> Iterator[tuple[str, str | None]]:
    """Blocks of rows that share an area, and whose cells do not keep out of each other's way.

    The second condition tells stacked sections from one section sorted by cell type.
    """
    sign = "Consecutive blocks of rows cover the same area"
    distances, nearest = KDTree(points).query(points, 7)
    rows = np.arange(len(points))[:, None]
    # Scattered at random, 9% of the neighbours that are linked here would be this close.
    is_close = distances <= 0.09 ** (1 / points.shape[1]) * distances[:, -1:]
    is_link = nearest != rows

    n_crossing = {}
    for name, codes in _label_columns(obs):
        n_blocks = codes.max() + 1
        if (np.diff(codes) >= 0).all() and len(codes) >= _MIN_SECTION_SIZE * n_blocks:
            crosses = codes[nearest] != codes[rows]
            if not 0.15 * is_link.sum() < crosses.sum() < is_link.sum():
                continue
            # Offset arrays have no close pairs, but their shortest links all run between them.
            across, within = (
                np.quantile(distances[pairs], 0.05) for pairs in (crosses, is_link & ~crosses)
            )
            if is_close[crosses].mean() > 0.06 or across < 0.75 * within:
                n_crossing[name] = crosses.sum()
    for name, count in n_crossing.items():
        # Conditions are too coarse to cut every such link, and fields of view finer than needed.
        if count >= 0.85 * max(n_crossing.values()):
            yield sign, name

    def share_straddling(pairs: np.ndarray) -> np.ndarray:
        first, second = np.broadcast_to(rows, pairs.shape)[pairs], nearest[pairs]
        opened = np.bincount(np.minimum(first, second), minlength=len(points))
        closed = np.bincount(np.maximum(first, second), minlength=len(points))
        return (opened - closed).cumsum() / pairs.sum()

    # With no such column: the closest pairs straddle one row far more often than other pairs do.
    if (n_close := (is_close & is_link).sum()) >= _MIN_SECTION_SIZE:
        excess = share_straddling(is_close & is_link) - share_straddling(~is_close)
        if excess.max() > 0.1 + 3 / np.sqrt(n_close):
            yield sign, None
