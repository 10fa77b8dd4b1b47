"""Tools that work on an AnnData."""

from ._composition import domain_composition
from ._denoise import gamma_poisson_denoise
from ._domains import spatial_domains
from ._genes import gene_patterns
from ._markers import domain_markers
from ._metrics import domain_metrics
from ._refine import refine_labels

__all__ = [
    "domain_composition",
    "domain_markers",
    "domain_metrics",
    "gamma_poisson_denoise",
    "gene_patterns",
    "refine_labels",
    "spatial_domains",
]
