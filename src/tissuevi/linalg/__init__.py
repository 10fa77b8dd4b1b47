"""Sparse products, principal components and k-means, on tensors."""

from ._components import leading_eigenvectors, matrix_root, principal_axes
from ._kmeans import group_means, kmeans, seed_partitions
from ._sparse import ShiftedSparse, SparseMatrix
