"""The spatial graph, for squidpy and for plots."""

from anndata import AnnData
from scipy import sparse

from tissuevi.data import keys, read_layout
from tissuevi.spatial import links, nearest_distances


def spatial_graph(
    adata: AnnData,
    n_neighbors: int = 6,
    *,
    spatial_key: str = keys.SPATIAL,
    sample_key: str | None = None,
    key_added: str = keys.SPATIAL,
) -> None:
    """Link each spot to its nearest neighbours, in squidpy's format.

    Spots that tie with the last neighbour are all linked, so the graph depends neither on the
    units nor on the order of the spots. No edge crosses between sections, and none is longer
    than five times the section's median distance to the last neighbour.

    Parameters
    ----------
    adata
        Gains `obsp[key_added + "_connectivities"]` (row `i` lists the neighbours of spot `i`),
        `obsp[key_added + "_distances"]` and `uns[key_added + "_neighbors"]`.
    n_neighbors
        Neighbours per spot, before ties.
    spatial_key
        The coordinates in `obsm`.
    sample_key
        The `obs` column that names the sections, if there are several.
    key_added
        The prefix of the keys written.
    """
    coordinates, sections = read_layout(adata, spatial_key, sample_key)
    distances = nearest_distances(coordinates, sections.codes, n_neighbors)
    connectivities_key = key_added + keys.CONNECTIVITIES_SUFFIX
    distances_key = key_added + keys.DISTANCES_SUFFIX
    adata.obsp[connectivities_key] = sparse.csr_matrix(links(distances), copy=True)
    adata.obsp[distances_key] = sparse.csr_matrix(distances)
    adata.uns[key_added + keys.NEIGHBORS_SUFFIX] = {
        "connectivities_key": connectivities_key,
        "distances_key": distances_key,
        "params": {"n_neighbors": n_neighbors, "coord_type": "generic"},
    }
