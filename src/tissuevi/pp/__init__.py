"""Preprocessing: expression features, the spatial graph and images."""

from ._graph import spatial_graph
from ._image import attach_image

__all__ = ["attach_image", "spatial_graph"]
