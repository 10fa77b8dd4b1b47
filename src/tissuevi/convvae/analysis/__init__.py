"""SpatialConvVAE's last stage: tests and modules, on arrays."""

from ._gene_modules import cluster_genes, pattern_directions
from ._significance import FDR, spatial_pvalues
