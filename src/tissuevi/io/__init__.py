"""Read files, stores and vendor output into what the models take."""

from ._read import read, read_study
from ._space_ranger import bin_sizes
from ._spatialdata import attach_image, attach_positions

__all__ = ["attach_image", "attach_positions", "bin_sizes", "read", "read_study"]
