"""Tools that work on an AnnData."""

from ._domains import spatial_domains
from ._metrics import domain_metrics
from ._refine import refine_labels

__all__ = ["domain_metrics", "refine_labels", "spatial_domains"]
