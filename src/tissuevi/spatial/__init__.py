"""Graphs, diffusion, tiles, pools and autocorrelation: coordinates in, arrays out."""

from ._autocorrelation import measure_smoothing, n_spatial_directions
from ._graph import (
    USUAL,
    Neighborhoods,
    among,
    connected_pieces,
    links,
    nearest_distances,
    neighbor_mean,
    pairs_within,
    tissue_graph,
    with_halo,
)
from ._moran import MoranTest, morans_i
from ._outlines import outlines, spot_spacing
from ._pool_size import pool_size_for
from ._pooling import Pools
from ._smoothing import Smoothing
from ._structure import has_structure
from ._tiling import MIN_TILE_SIZE, Tiling
from ._vote import majority_vote
