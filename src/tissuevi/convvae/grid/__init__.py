"""SpatialConvVAE's first stage: from a tissue to one image per gene."""

from ._grid import Grid, GridKind, check_grid_options, make_grid
from ._histology import image_patches
from ._images import genes_within, image_batches, images
from ._lattice import Lattice
from ._spots import Spots
