"""Read files, stores and vendor output into what the models take."""

from ._labels import read_labels, write_labels
from ._layouts import has_bins
from ._read import read, read_study, sections_key, split_modalities
from ._spatialdata import attach_image, attach_positions
from .report import write_report

__all__ = [
    "attach_image",
    "attach_positions",
    "has_bins",
    "read",
    "read_labels",
    "read_study",
    "sections_key",
    "split_modalities",
    "write_labels",
    "write_report",
]
