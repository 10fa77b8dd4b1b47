"""Preprocessing: expression features and the spatial graph."""

from ._graph import spatial_graph

__all__ = ["spatial_graph"]
