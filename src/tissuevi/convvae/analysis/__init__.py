"""SpatialConvVAE's last stage: tests and modules, on arrays."""

from ._forms import pattern_forms
from ._gene_modules import GeneModules, group_genes
from ._shared_patterns import Residuals
from ._significance import FDR, TestedGenes, spatial_pvalues
