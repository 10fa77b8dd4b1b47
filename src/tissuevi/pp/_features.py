"""Turn counts into model inputs, in a way that can be stored and applied to other sections."""

import warnings
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy import sparse
from torch import Tensor

from tissuevi._checks import preview
from tissuevi._inputs import DataType, Tissue, gene_identifiers
from tissuevi._sparse import ShiftedSparse, SparseMatrix, leading_eigenvectors

from ._autocorrelation import column_moments, morans_i

CLIP = 10.0
MAX_MISSING_SHARE = 0.1
# A gene seen in fewer spots says nothing about regions, and would dominate once scaled.
MIN_SPOTS_PER_GENE = 3


def _log_normalize(counts: sparse.csr_array, totals: np.ndarray, target: float) -> sparse.csr_array:
    factors = np.repeat(target / np.where(totals > 0, totals, 1), np.diff(counts.indptr))
    logged = np.log1p(counts.data * factors.astype(np.float32))
    return sparse.csr_array((logged, counts.indices, counts.indptr), shape=counts.shape)


def _seurat_variance(counts: sparse.csr_array) -> np.ndarray:
    import scanpy as sc

    try:
        table = sc.pp.highly_variable_genes(
            AnnData(sparse.csr_matrix(counts)),
            flavor="seurat_v3",
            n_top_genes=counts.shape[1],
            check_values=False,
            inplace=False,
        )
    except ValueError as error:
        raise ValueError(
            "Seurat v3's trend fit failed on these counts, as it does when most genes are nearly "
            "empty. Remove rare genes with scanpy.pp.filter_genes, or use preset='default'."
        ) from error
    return table["variances_norm"].to_numpy()


@dataclass
class FeatureMap:
    """The fitted preprocessing: library size, logarithm, gene selection and scaling.

    Attributes
    ----------
    genes, shares
        Every gene of the training data, and its share of all counts.
    selected
        The positions in `genes` of the genes that the model uses, in the order of their names.
    target_sum
        The library size that spots are scaled to; `None` for data that is used as given.
    typical_total
        The median library size in the training data.
    mean, scale
        What standardises each selected gene.
    """

    genes: list[str]
    shares: np.ndarray
    selected: np.ndarray
    target_sum: float | None
    typical_total: float
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(
        cls,
        tissue: Tissue,
        data_type: DataType,
        graph: sparse.csr_array,
        *,
        n_top_genes: int,
        selection: str,
        target_sum: float | None,
    ) -> Self:
        """Fit to `tissue`. A `target_sum` of `None` takes the median library size."""
        genes = gene_identifiers(tissue.var)
        values, typical_total = tissue.values, 1.0
        shares = np.zeros(len(genes))
        if data_type == "normalized":
            target_sum = None
        else:
            totals = values.sum(axis=1, dtype=np.float64)
            shares = values.sum(axis=0, dtype=np.float64) / totals.sum()
            typical_total = float(np.median(totals[totals > 0]))
            target_sum = target_sum or typical_total
            values = _log_normalize(values, totals, target_sum)

        mean, variance = column_moments(values)
        n_spots_seen = np.bincount(values.indices, minlength=len(genes))
        is_usable = (variance > 1e-10 * mean**2) & (n_spots_seen >= MIN_SPOTS_PER_GENE)
        # In name order, so that nothing depends on the order of the columns.
        selected = genes.argsort()[is_usable[genes.argsort()]]
        if len(selected) < 2:
            raise ValueError("Fewer than two genes vary between spots. Pass more genes.")
        if len(selected) > n_top_genes:
            if selection == "seurat_v3" and data_type != "normalized":
                merit = _seurat_variance(tissue.values)
            else:
                merit = morans_i(values, graph) if selection == "autocorrelation" else variance
            selected = selected[np.sort(np.argsort(-merit[selected], kind="stable")[:n_top_genes])]

        scale = np.ones(len(genes)) if target_sum is None else np.sqrt(variance)
        mean, scale = mean[selected].astype(np.float32), scale[selected].astype(np.float32)
        return cls(genes.tolist(), shares, selected, target_sum, typical_total, mean, scale)

    @property
    def model_genes(self) -> pd.Index:
        """The names of the selected genes."""
        return pd.Index(self.genes)[self.selected]

    def locate(self, var: pd.DataFrame) -> np.ndarray:
        """The column of each training gene in other data, or -1. Refuses too many gaps."""
        columns = gene_identifiers(var).get_indexer(self.genes)
        missing = self.model_genes[columns[self.selected] < 0]
        message = f"{len(missing)} of the model's {len(self.selected)} genes are missing"
        if len(missing) > MAX_MISSING_SHARE * len(self.selected):
            raise ValueError(
                f"{message}: {preview(missing)}. At most {MAX_MISSING_SHARE:.0%} may be. Name the "
                "genes as in the training data, or train on the genes that both have."
            )
        if len(missing):
            warnings.warn(f"{message} and count as average: {preview(missing)}.", stacklevel=2)
        return columns

    def transform(self, tissue: Tissue) -> tuple[ShiftedSparse, np.ndarray]:
        """The standardised genes, and each spot's library size over the typical one."""
        columns = self.locate(tissue.var)
        is_present = columns[self.selected] >= 0
        # The trip through CSC sorts each row, so that sums round alike for any order of the genes.
        values = tissue.values[:, columns[self.selected].clip(min=0)].tocsc().tocsr()
        depth, limit = np.ones(values.shape[0]), np.inf
        if self.target_sum is not None:
            is_known = np.isin(np.arange(tissue.values.shape[1]), columns)
            totals = tissue.values @ is_known.astype(float) / self.shares[columns >= 0].sum()
            values = _log_normalize(values, totals, self.target_sum)
            depth, limit = totals / self.typical_total, CLIP

        gene = values.indices
        at_zero = (-self.mean / self.scale).clip(-limit, limit) * is_present
        scaled = ((values.data - self.mean[gene]) / self.scale[gene]).clip(-limit, limit)
        values.data = (scaled - at_zero[gene]) * is_present[gene]
        return ShiftedSparse(SparseMatrix.from_scipy(values), torch.tensor(at_zero)), depth


@dataclass
class Components:
    """Principal components of the standardised genes, each divided by its `unit`."""

    loadings: np.ndarray
    unit: np.ndarray

    @classmethod
    def fit(cls, genes: ShiftedSparse, n_components: int) -> Self:
        """Find the leading components."""
        loadings = leading_eigenvectors(
            lambda basis: genes.transposed_times(genes @ basis), genes.shape[1], n_components
        )
        return cls(loadings.numpy(), np.ones(loadings.shape[1], dtype=np.float32))

    def rescaled(self, scores: Tensor, whitening: float) -> Self:
        """With the units that give `scores` a mean variance of one; 1 whitens them fully."""
        spread = scores.square().mean(dim=0).sqrt().numpy()
        unit = spread**whitening
        return replace(self, unit=unit * np.sqrt(np.mean((spread / unit) ** 2)))

    def transform(self, genes: ShiftedSparse) -> Tensor:
        """Spots × components."""
        return genes @ torch.tensor(self.loadings / self.unit)

    def restore(self, scores: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """The standardised values of the `genes` columns that `scores` stand for."""
        return scores @ (self.loadings[genes] * self.unit).T
