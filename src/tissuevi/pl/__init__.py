"""Plots. Each returns its axes, and neither shows nor saves the figure."""

from ._domains import domains, n_domains
from ._genes import denoised_gene, gene_embedding, modules, saliency

__all__ = ["denoised_gene", "domains", "gene_embedding", "modules", "n_domains", "saliency"]
