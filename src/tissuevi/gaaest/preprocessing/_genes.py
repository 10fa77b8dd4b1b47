"""Turn counts into model inputs, in a way that can be stored and applied to other sections."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy import sparse

from tissuevi.data import (
    DataType,
    Expression,
    gene_aliases,
    gene_identifiers,
    membership,
    naming_hint,
    preview,
)
from tissuevi.linalg import ShiftedSparse, SparseMatrix
from tissuevi.spatial import morans_i

MAX_MISSING_SHARE = 0.1
# A gene seen in fewer spots says nothing about regions, and would dominate once scaled.
MIN_SPOTS_PER_GENE = 3
MIN_TREND_GENES = 20


def _column_moments(values: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of each column."""
    shares = np.full(values.shape[0], 1 / values.shape[0])
    doubles = sparse.csr_array(
        (values.data.astype(float), values.indices, values.indptr), values.shape
    )
    mean = shares @ doubles
    doubles.data **= 2
    mean_square = shares @ doubles
    return mean, (mean_square - mean**2).clip(min=0)


def _log_normalize(counts: sparse.csr_array, totals: np.ndarray, target: float) -> sparse.csr_array:
    factors = np.repeat(target / np.where(totals > 0, totals, 1), np.diff(counts.indptr))
    logged = np.log1p(counts.data * factors.astype(np.float32))
    return sparse.csr_array((logged, counts.indices, counts.indptr), shape=counts.shape)


def _seurat_variance(counts: sparse.csr_array) -> np.ndarray:
    """Each gene's variance over the trend, or 0 for genes too rare to fit the trend on."""
    import scanpy as sc

    mean, variance = _column_moments(counts)
    merit, n_spots_seen = np.zeros(len(mean)), np.bincount(counts.indices, minlength=len(mean))
    # Loess is singular where a large share of the genes have the same mean, as rare genes do.
    for min_spots in (0, MIN_SPOTS_PER_GENE, 10, 30):
        if len(genes := np.flatnonzero(n_spots_seen >= min_spots)) < MIN_TREND_GENES:
            break
        with suppress(ValueError):
            merit[genes] = sc.pp.highly_variable_genes(
                AnnData(sparse.csr_matrix(counts[:, genes])),
                flavor="seurat_v3",
                n_top_genes=len(genes),
                check_values=False,
                out=True,
            )["variances_norm"]
            return merit
    # No trend can be fitted, so Poisson noise stands in for it.
    return variance / mean.clip(min=1e-12)


@dataclass
class Logged:
    """The model's genes after library size and logarithm.

    `is_present` marks the genes that the data has, and `depth` is each spot's library size over
    the typical one.
    """

    values: sparse.csr_array
    is_present: np.ndarray
    depth: np.ndarray

    def means(self, groups: np.ndarray | None = None) -> np.ndarray:
        """Groups × genes."""
        summing = membership(np.zeros(len(self.depth), int) if groups is None else groups)
        return (summing.astype(float) @ self.values).toarray() / summing.sum(axis=1)[:, None]


@dataclass
class Effects:
    """Groups × genes: a logged value `y` is corrected to `gain * y + shift`."""

    gains: np.ndarray
    shifts: np.ndarray

    @classmethod
    def none(cls, n_genes: int) -> Self:
        """Of one group that stays as it is."""
        return cls(np.ones((1, n_genes), np.float32), np.zeros((1, n_genes), np.float32))


@dataclass
class GeneScaler:
    """The fitted preprocessing: library size, logarithm, gene selection and scaling.

    Attributes
    ----------
    genes, aliases, shares
        Every gene of the training data, its other names, and its share of all counts.
    selected
        The positions in `genes` of the genes that the model uses, in the order of their names.
    target_sum
        The library size that spots are scaled to; `None` for data that is used as given.
    typical_total
        The median library size in the training data.
    mean, scale
        What standardises each selected gene.
    spread
        The root mean square of the standardised values: 1, unless the data is used as given.
    clip
        The limit of the standardised values, unless the data is used as given.
    """

    genes: list[str]
    aliases: list[list[str]]
    shares: np.ndarray
    selected: np.ndarray
    target_sum: float | None
    typical_total: float
    mean: np.ndarray
    scale: np.ndarray
    spread: float
    clip: float = 10.0

    @classmethod
    def fit(
        cls,
        values: sparse.csr_array,
        var: pd.DataFrame,
        is_used: np.ndarray,
        data_type: DataType,
        graph: sparse.csr_array,
        batches: np.ndarray | None,
        *,
        n_top_genes: int,
        selection: str,
        target_sum: float | None,
        scaling: float,
    ) -> Self:
        """Fit to a sample of spots. A `target_sum` of `None` takes the median library size.

        Each gene is divided by its standard deviation to the power `scaling`.
        """
        genes, values = (
            gene_identifiers(var)[is_used],
            values if is_used.all() else values[:, is_used],
        )
        counts, typical_total, shares = values, 1.0, np.zeros(len(genes))
        if data_type == "normalized":
            target_sum = None
        elif values.nnz:
            totals = values @ np.ones(values.shape[1])
            shares = np.ones(len(totals)) @ values / totals.sum()
            typical_total = float(np.median(totals[totals > 0]))
            target_sum = target_sum or typical_total
            values = _log_normalize(values, totals, target_sum)

        mean, variance = _column_moments(values)
        n_spots_seen = np.bincount(values.indices, minlength=len(genes))
        is_usable = (variance > 1e-10 * mean**2) & (n_spots_seen >= MIN_SPOTS_PER_GENE)
        # In name order, so that nothing depends on the order of the columns.
        selected = genes.argsort()[is_usable[genes.argsort()]]
        if len(selected) < 2:
            raise ValueError("Fewer than two genes vary between spots. Pass more genes.")
        if len(selected) > n_top_genes:
            if selection == "seurat_v3" and data_type != "normalized":
                merit = _seurat_variance(counts)
            elif selection == "autocorrelation":
                merit = morans_i(values, graph, batches)
            else:
                merit = variance
            selected = selected[np.sort(np.argsort(-merit[selected], kind="stable")[:n_top_genes])]

        deviation, scale = np.sqrt(variance[selected]), np.ones(len(selected))
        if target_sum is not None:
            scale = deviation**scaling * np.sqrt(np.mean(deviation ** (2 - 2 * scaling)))
        mean, scale = mean[selected].astype(np.float32), scale.astype(np.float32)
        spread = float(np.sqrt(np.mean((deviation / scale) ** 2)))
        names = genes.tolist(), gene_aliases(var[is_used])
        return cls(*names, shares, selected, target_sum, typical_total, mean, scale, spread)

    @property
    def model_genes(self) -> pd.Index:
        """The names of the selected genes."""
        return pd.Index(self.genes)[self.selected]

    def locate(self, expression: Expression, *, warn: bool = False) -> np.ndarray:
        """The column of each training gene in other data, or -1. Refuses too many gaps."""
        columns = expression.match(self.genes, self.aliases)
        if (is_missing := columns[self.selected] < 0).any():
            self.check_missing(is_missing, "missing", expression, warn=warn)
        return columns

    def check_missing(
        self, is_missing: np.ndarray, how: str, expression: Expression, *, warn: bool
    ) -> None:
        """Refuse data that lacks too many of the model's genes."""
        missing = self.model_genes[is_missing]
        message = f"{len(missing)} of the model's {len(self.selected)} genes are {how}"
        if len(missing) > MAX_MISSING_SHARE * len(self.selected):
            raise ValueError(
                f"{message}: {preview(missing)}. At most {MAX_MISSING_SHARE:.0%} may be. "
                + naming_hint(self.genes, expression.var.index.astype(str))
            )
        if warn and len(missing):
            warnings.warn(f"{message} and count as average: {preview(missing)}.", stacklevel=2)

    def logged(self, values: sparse.csr_array, columns: np.ndarray) -> Logged:
        """The model's genes in some spots, where `columns` comes from `locate`."""
        # The trip through CSC sorts each row, so that sums round alike for any order of the genes.
        chosen = values.tocsc()[:, columns[self.selected].clip(min=0)].tocsr()
        depth = np.ones(values.shape[0])
        if self.target_sum is not None:
            is_known = np.isin(np.arange(values.shape[1]), columns)
            totals = values @ is_known.astype(float) / self.shares[columns >= 0].sum()
            chosen = _log_normalize(chosen, totals, self.target_sum)
            depth = totals / self.typical_total
        return Logged(chosen, columns[self.selected] >= 0, depth)

    def standardize(
        self, logged: Logged, effects: Effects | None = None, groups: np.ndarray | None = None
    ) -> ShiftedSparse:
        """Scale the genes, after correcting each spot by its group's row of `effects`."""
        values, limit = logged.values, np.inf if self.target_sum is None else self.clip
        effects = effects or Effects.none(len(self.mean))
        groups = np.zeros(values.shape[0], np.intp) if groups is None else groups
        slopes = (effects.gains / self.scale * logged.is_present).ravel()
        unclipped = (effects.shifts - self.mean) / self.scale * logged.is_present
        at_zero = unclipped.clip(-limit, limit)

        entry = np.repeat(groups * len(self.mean), np.diff(values.indptr))
        entry += values.indices
        scaled = values.data * slopes.take(entry)
        scaled += unclipped.take(entry)
        scaled.clip(-limit, limit, out=scaled)
        scaled -= at_zero.take(entry)
        matrix = sparse.csr_array((scaled, values.indices, values.indptr), shape=values.shape)
        shifts = torch.tensor(at_zero)
        return ShiftedSparse(SparseMatrix.from_scipy(matrix), shifts, torch.tensor(groups))
