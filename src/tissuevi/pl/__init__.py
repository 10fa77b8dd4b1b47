"""Plots. Each returns its axes, and neither shows nor saves the figure."""

from ._domains import composition, confidence, domains, n_domains
from ._findings import comparison, gene_trends, markers
from ._genes import denoised_gene, gene_embedding, module_domains, modules, saliency
from ._training import attention, training

__all__ = [
    "attention",
    "comparison",
    "composition",
    "confidence",
    "denoised_gene",
    "domains",
    "gene_embedding",
    "gene_trends",
    "markers",
    "module_domains",
    "modules",
    "n_domains",
    "saliency",
    "training",
]
