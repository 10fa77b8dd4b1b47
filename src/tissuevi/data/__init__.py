"""Read and check a user's AnnData or MuData, and record results in it."""

from ._checks import check_choice, check_count, check_key, positions_of, preview
from ._colors import category_colors, distinct_colors
from ._csv import as_known, read_cells, read_names, write_csv
from ._expression import (
    BLOCK_ENTRIES,
    DataType,
    Expression,
    checksum,
    membership,
    read_cell_types,
    read_expression,
    split_counts,
)
from ._files import read_data, staged, write_data
from ._genes import (
    ExcludedGenes,
    gene_aliases,
    gene_identifiers,
    is_antibody,
    is_excluded,
    is_no_gene,
    match_genes,
    naming_hint,
)
from ._images import read_image
from ._modalities import Data, modalities_of, modality_names, one_modality, per_modality, spot_table
from ._positions import bin_positions, off_tissue, read_array_indices, read_coordinates
from ._progress import announced
from ._runs import free_key, read_confidence, read_run_layout, record_run, run_setting
from ._sections import (
    Groups,
    check_not_stacked,
    field_column,
    fields_are_stacked,
    members,
    read_domains,
    read_groups,
    read_layout,
    read_marks,
)
from ._shared_genes import padded_genes, shared_genes
from ._tables import empty_table, library_sizes
from ._threads import in_threads, n_threads
from ._tissue import Tissue, read_graph
