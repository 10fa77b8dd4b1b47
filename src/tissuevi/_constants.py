"""The AnnData keys that tissuevi reads and writes by default."""

from typing import Final

SPATIAL: Final = "spatial"
DOMAIN: Final = "spatial_domain"
SPOT_LATENT: Final = "X_gaaest"
TRUE_DOMAIN: Final = "domain"

ARRAY_POSITION: Final = ["array_row", "array_col"]
IN_TISSUE: Final = "in_tissue"
GENE_IDS: Final = ("gene_ids", "gene_id")

COLORS_SUFFIX: Final = "_colors"
CONFIDENCE_SUFFIX: Final = "_confidence"
CONNECTIVITIES_SUFFIX: Final = "_connectivities"
DISTANCES_SUFFIX: Final = "_distances"
NEIGHBORS_SUFFIX: Final = "_neighbors"
STABILITY_SUFFIX: Final = "_stability"
REFINED_SUFFIX: Final = "_refined"
