"""The AnnData keys that tissuevi reads and writes by default."""

from typing import Final

SPATIAL: Final = "spatial"
DOMAIN: Final = "spatial_domain"
SPOT_LATENT: Final = "X_gaaest"
GENE_LATENT: Final = "X_convvae"
RNA: Final = "rna"
SETUP: Final = "_scvi_tissue_setup"
MODULE: Final = "module"
TRUE_DOMAIN: Final = "domain"
TRUE_PATTERN: Final = "pattern"
TRUE_EFFECT: Final = "effect"

ARRAY_POSITION: Final = ["array_row", "array_col"]
SECTION: Final = "section"
CONDITION: Final = "condition"
PATIENTS: Final = ("patient", "donor")
LIBRARY: Final = "library_id"
# What missing labels turn into on a trip through astype(str) or a CSV file.
NO_LABEL: Final = ["", "nan", "NaN", "NA", "<NA>", "None"]
AXIS: Final = "spatial_axis"
BORDER_DISTANCE: Final = "border_distance"
BARCODE: Final = "barcode"
CELL_ID: Final = "cell_id"
SPATIALDATA: Final = "spatialdata_attrs"
IN_TISSUE: Final = "in_tissue"
GENE_IDS: Final = ("gene_ids", "gene_id")
IMAGES: Final = ("hires", "lowres")
IMAGE_SCALE: Final = "tissue_{}_scalef"

CHECKS_SUFFIX: Final = "_checks"
COLORS_SUFFIX: Final = "_colors"
COMPARISON_SUFFIX: Final = "_comparison"
CONFIDENCE_SUFFIX: Final = "_confidence"
CONNECTIVITIES_SUFFIX: Final = "_connectivities"
DISTANCES_SUFFIX: Final = "_distances"
MARKS_SUFFIX: Final = "_marks"
MODULE_SUFFIX: Final = "_module"
MODULES_SUFFIX: Final = "_modules"
MODULE_SCORES_SUFFIX: Final = "_module_scores"
NEIGHBORS_SUFFIX: Final = "_neighbors"
ORIGINAL_SUFFIX: Final = "_original"
PARAMS_SUFFIX: Final = "_params"
PIECE_SUFFIX: Final = "_piece"
PROBABILITIES_SUFFIX: Final = "_probabilities"
REPRODUCIBILITY_SUFFIX: Final = "_reproducibility"
SCORE_SUFFIX: Final = "_score"
STABILITY_SUFFIX: Final = "_stability"
STRENGTH_SUFFIX: Final = "_strength"
REFINED_SUFFIX: Final = "_refined"
