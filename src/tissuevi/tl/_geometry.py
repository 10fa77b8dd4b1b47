"""The shapes of domains: their connected pieces, and the distance to their borders."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.spatial import KDTree

from tissuevi.data import (
    Data,
    Groups,
    check_key,
    keys,
    members,
    membership,
    n_threads,
    read_domains,
    read_run_layout,
    spot_table,
)
from tissuevi.spatial import connected_pieces, links, nearest_distances

N_LINKS = 6
# A spot's area follows from the distances to so many neighbours, measured at so many spots a piece.
N_NEAR, N_MEASURED = 36, 30


def linked_layout(
    table: AnnData, key: str, spatial_key: str | None, sample_key: str | None
) -> tuple[np.ndarray, Groups, sparse.csr_array]:
    """The coordinates, sections and symmetric graph. Keys left out are those of the run `key`."""
    coordinates, sections = read_run_layout(table, key, spatial_key, sample_key)
    graph = links(nearest_distances(coordinates, sections.codes, N_LINKS))
    return coordinates, sections, graph.maximum(graph.T).tocsr()


def in_domains(table: AnnData, key: str, domains: str | Sequence[str]) -> np.ndarray:
    """1 for the spots of the `domains`, 0 for those of others, and -1 for unlabelled ones."""
    labels = read_domains(table.obs, key).rename_categories(str)
    names = list(map(str, domains if pd.api.types.is_list_like(domains) else [domains]))
    for name in names:
        check_key(
            "domain", name, labels.remove_unused_categories().categories, f"adata.obs[{key!r}]"
        )
    return np.where(labels.isna(), -1, labels.isin(names))


def _room_per_spot(coordinates: np.ndarray, sections: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """NaN where it was not measured."""
    n_axes, room = coordinates.shape[1], np.full(len(pieces), np.nan)
    shuffled = pd.Series(pieces).sample(frac=1, random_state=0)
    is_measured = (shuffled.groupby(shuffled).cumcount() < N_MEASURED).sort_index().to_numpy()
    for spots in members(sections):
        tree, own = KDTree(coordinates[spots], balanced_tree=False), spots[is_measured[spots]]
        ranks = np.arange(1, min(N_NEAR, len(spots) - 1) + 2)
        distances = tree.query(coordinates[own], ranks, workers=n_threads())[0]
        # The ball that reaches the j-th neighbour holds j spots.
        balls = (np.pi if n_axes == 2 else 4 / 3 * np.pi) * distances**n_axes
        room[own] = balls.sum(axis=1) / max((ranks - 1).sum(), 1)
    return room


def domain_pieces(
    adata: Data,
    key: str = keys.DOMAIN,
    *,
    spatial_key: str | None = None,
    sample_key: str | None = None,
) -> pd.DataFrame:
    """Find each connected piece of each domain, such as a follicle or a tumour nest.

    Parameters
    ----------
    adata
        Gains `obs[key + "_piece"]`.
    key
        The `obs` column of domains.
    spatial_key, sample_key
        The coordinates, and the sections. By default those that `tl.spatial_domains` was given.

    Returns
    -------
    pandas.DataFrame
        A row per piece, the largest of each domain first: its `domain`, `section`, `n_spots`,
        `area` in the coordinates' units (a volume in 3D), centre `x` and `y`, and `elongation`, its
        length over its width. Filter by `n_spots` to leave out specks.
    """
    table = spot_table(adata)
    labels = read_domains(table.obs, key)
    coordinates, sections, graph = linked_layout(table, key, spatial_key, sample_key)
    pieces = connected_pieces(graph, labels.codes)
    first, sizes = np.unique(pieces, return_index=True)[1], np.bincount(pieces)
    room = pd.Series(_room_per_spot(coordinates, sections.codes, pieces)).groupby(pieces).median()
    averaging, n_axes = membership(pieces) / sizes[:, None], coordinates.shape[1]
    centres = averaging @ coordinates
    offsets = coordinates - centres[pieces]
    spread = averaging @ (offsets[:, :, None] * offsets[:, None]).reshape(len(pieces), -1)
    # A spot is a patch, not a point.
    own = (room.to_numpy() ** (2 / n_axes) / 12 + 1e-300)[:, None, None] * np.eye(n_axes)
    variances = np.linalg.eigvalsh(spread.reshape(own.shape) + own)
    found = pd.DataFrame(
        {
            "domain": labels[first],
            "section": np.array([name or "all" for name in sections.names])[sections.codes[first]],
            "n_spots": sizes,
            "area": room * sizes,
            "x": centres[:, 0],
            "y": centres[:, 1],
            "elongation": np.sqrt(variances[:, -1] / variances[:, 0]),
        }
    )
    found = found.dropna(subset="domain").sort_values(
        ["domain", "n_spots"], ascending=[True, False]
    )
    numbers = found.groupby("domain", observed=True).cumcount().astype(str)
    names = pd.Index(found["domain"].astype(str) + "-" + numbers, name="piece")
    adata.obs[key + keys.PIECE_SUFFIX] = pd.Categorical.from_codes(
        found.index.get_indexer(pieces), names.rename(None)
    )
    return found.set_axis(names)


def border_distance(
    adata: Data,
    domain: str | Sequence[str],
    key: str = keys.DOMAIN,
    *,
    spatial_key: str | None = None,
    sample_key: str | None = None,
    key_added: str = keys.BORDER_DISTANCE,
) -> None:
    """Measure each spot's distance to the border of a domain: negative inside, positive outside.

    A border runs between the domain and another. The tissue's edge, holes and unlabelled spots
    make none.

    Parameters
    ----------
    adata
        Gains `obs[key_added]`, in the coordinates' units. It is NaN for unlabelled spots, and in a
        section that has no such border.
    domain
        Its name, or several to be taken as one.
    key, spatial_key, sample_key
        See `domain_pieces`.
    key_added
        The `obs` column for the distances.
    """
    table = spot_table(adata)
    side = in_domains(table, key, domain)
    coordinates, sections, graph = linked_layout(table, key, spatial_key, sample_key)
    inner, outer = graph.nonzero()
    crosses = (side[inner] == 1) & (side[outer] == 0)
    inner, outer, distances = inner[crosses], outer[crosses], np.full(len(side), np.nan)
    # A link that leaps a hole is far longer than the others.
    lengths = np.linalg.norm(coordinates[inner] - coordinates[outer], axis=1)
    for spots in members(sections.codes):
        if (is_own := sections.codes[inner] == sections.codes[spots[0]]).any():
            is_own &= lengths <= 3 * np.median(lengths[is_own])
            border = KDTree((coordinates[inner[is_own]] + coordinates[outer[is_own]]) / 2)
            distances[spots] = border.query(coordinates[spots], workers=n_threads())[0]
    adata.obs[key_added] = distances * np.array([1, -1, np.nan])[side]
