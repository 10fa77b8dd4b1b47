"""Preprocessing: the spatial graph, and the steps that the models run themselves."""

from ._graph import spatial_graph

__all__ = ["spatial_graph"]
