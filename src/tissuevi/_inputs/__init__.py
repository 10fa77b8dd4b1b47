"""Read and check a user's AnnData or MuData. Nothing here changes it."""

from ._expression import (
    DataType,
    Expression,
    checksum,
    gene_identifiers,
    membership,
    read_expression,
)
from ._images import read_image
from ._modalities import Data, modalities_of, modality_names, one_modality, spot_table
from ._positions import bin_positions, off_tissue, read_coordinates
from ._sections import Groups, members, read_groups, read_labels, read_layout
from ._tissue import Tissue, read_tissue

__all__ = [
    "Data",
    "DataType",
    "Expression",
    "Groups",
    "Tissue",
    "bin_positions",
    "checksum",
    "gene_identifiers",
    "members",
    "membership",
    "modalities_of",
    "modality_names",
    "off_tissue",
    "one_modality",
    "read_coordinates",
    "read_expression",
    "read_groups",
    "read_image",
    "read_labels",
    "read_layout",
    "read_tissue",
    "spot_table",
]
