"""Tools that work on an AnnData."""

from ._axis import domain_axis
from ._composition import domain_composition
from ._conditions import compare_conditions, domain_pseudobulk, patient_counts
from ._denoise import gamma_poisson_denoise
from ._domains import spatial_domains
from ._genes import gene_patterns
from ._geometry import border_distance, domain_pieces
from ._markers import domain_markers
from ._metrics import domain_metrics
from ._module_domains import module_domains
from ._refine import refine_labels

__all__ = [
    "border_distance",
    "compare_conditions",
    "domain_axis",
    "domain_composition",
    "domain_markers",
    "domain_metrics",
    "domain_pieces",
    "domain_pseudobulk",
    "gamma_poisson_denoise",
    "gene_patterns",
    "module_domains",
    "patient_counts",
    "refine_labels",
    "spatial_domains",
]
