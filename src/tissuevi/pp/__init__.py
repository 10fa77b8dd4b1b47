"""Preprocessing for other tools. The models do their own."""

from ._graph import spatial_graph

__all__ = ["spatial_graph"]
