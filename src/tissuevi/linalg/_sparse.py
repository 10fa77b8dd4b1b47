"""A differentiable sparse-times-dense product.

`embedding_bag` is the quickest CSR product that torch has on a CPU, but its own backward pass
sorts the indices on every call. Keeping the transposed index makes both directions as quick.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor


def _product(pointers: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    if not dense.shape[1]:  # On which embedding_bag fails now and then.
        return dense.new_zeros(len(pointers) - 1, 0)
    return F.embedding_bag(
        columns,
        dense.contiguous(),
        pointers,
        mode="sum",
        per_sample_weights=values,
        include_last_offset=True,
    )


@dataclass(eq=False)
class SparseMatrix:
    """A CSR matrix of tensors."""

    pointers: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    @classmethod
    def from_scipy(cls, matrix: sparse.sparray) -> Self:
        """Wrap a SciPy matrix, keeping the type of its values."""
        csr = sparse.csr_array(matrix)
        pointers, columns = (
            torch.from_numpy(x.astype(np.int64)) for x in (csr.indptr, csr.indices)
        )
        return cls(pointers, columns, torch.tensor(csr.data), csr.shape)

    def to_scipy(self, values: Tensor) -> sparse.csr_matrix:
        """The SciPy matrix that has `values` at this matrix's entries."""
        parts = (values, self.columns, self.pointers)
        return sparse.csr_matrix(tuple(part.cpu().numpy() for part in parts), shape=self.shape)

    def to(self, device: torch.device) -> Self:
        """The same matrix on `device`."""
        if self.values.device == device:
            return self
        parts = (self.pointers, self.columns, self.values)
        pointers, columns, values = (part.to(device) for part in parts)
        return type(self)(pointers, columns, values, self.shape)

    @cached_property
    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.pointers.diff(), output_size=len(self.columns))

    @cached_property
    def _column_order(self) -> Tensor:
        if not self.columns.is_cpu:
            return self.columns.int().argsort(stable=True)
        # SciPy's counting sort is several times quicker.
        return torch.from_numpy(self.to_scipy(torch.arange(len(self.columns))).tocsc().data)

    @cached_property
    def T(self) -> Self:
        """The transpose."""
        order, starts = self._column_order, torch.arange(self.shape[1] + 1, device=self.rows.device)
        columns, rows, values = (
            each.index_select(0, order) for each in (self.columns, self.rows, self.values)
        )
        return type(self)(torch.searchsorted(columns, starts), rows, values, self.shape[::-1])

    @cached_property
    def tensor(self) -> Tensor:
        """The same as a sparse tensor of torch."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(
                self.pointers, self.columns, self.values, self.shape, check_invariants=False
            )

    def times(self, dense: Tensor, values: Tensor) -> Tensor:
        """The product with `dense`, with `values` in place of the stored ones."""
        # Under another precision of training, the two may differ in type.
        dtype = torch.promote_types(values.dtype, dense.dtype)
        return _Product.apply(self, values.to(dtype), dense.to(dtype))

    def __matmul__(self, dense: Tensor) -> Tensor:
        return self.times(dense, self.values)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: SparseMatrix, values: Tensor, dense: Tensor) -> Tensor:
        ctx.matrix, ctx.has_own_values = matrix, values is matrix.values
        ctx.save_for_backward(values, dense)
        return _product(matrix.pointers, matrix.columns, values.detach(), dense.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        matrix, (values, dense) = ctx.matrix, (saved.detach() for saved in ctx.saved_tensors)
        values_grad = dense_grad = None
        if ctx.needs_input_grad[1]:
            sampled = torch.sparse.sampled_addmm(
                matrix.tensor.to(grad.dtype), grad, dense.T, beta=0
            )
            values_grad = sampled.values()
        if ctx.needs_input_grad[2]:
            order = matrix._column_order
            flipped = matrix.T.values if ctx.has_own_values else values.index_select(0, order)
            dense_grad = _product(matrix.T.pointers, matrix.T.columns, flipped, grad)
        return None, values_grad, dense_grad


@dataclass(eq=False)
class ShiftedSparse:
    """Scaled expression, never densified: a sparse matrix plus `shifts[groups]`."""

    matrix: SparseMatrix
    shifts: Tensor  # groups × genes
    groups: Tensor  # the group of each spot

    @classmethod
    def side_by_side(cls, parts: Sequence[Self], weights: Sequence[float]) -> Self:
        """The columns of all `parts`, which have the same groups, each times its weight."""
        pairs = list(zip(parts, weights, strict=True))
        matrix = sparse.hstack([w * part.matrix.to_scipy(part.matrix.values) for part, w in pairs])
        shifts = torch.cat([w * part.shifts for part, w in pairs], dim=1)
        return cls(SparseMatrix.from_scipy(matrix), shifts, parts[0].groups)

    @property
    def shape(self) -> tuple[int, int]:
        """Spots and genes."""
        return self.matrix.shape

    def to(self, device: torch.device) -> Self:
        """The same matrix on `device`."""
        if (matrix := self.matrix.to(device)) is self.matrix:
            return self
        return type(self)(matrix, self.shifts.to(device), self.groups.to(device))

    def __getitem__(self, rows: np.ndarray) -> Self:
        chosen = self.matrix.to_scipy(self.matrix.values)[rows]
        return type(self)(SparseMatrix.from_scipy(chosen), self.shifts, self.groups[rows])

    def __matmul__(self, dense: Tensor) -> Tensor:
        shifted = self.shifts.to(dense.dtype) @ dense
        return self.matrix @ dense + (shifted if len(shifted) == 1 else shifted[self.groups])

    def transposed_times(self, dense: Tensor) -> Tensor:
        """The transpose times `dense`."""
        sums = dense.new_zeros(len(self.shifts), dense.shape[1]).index_add_(0, self.groups, dense)
        return self.matrix.T @ dense + self.shifts.T.to(sums.dtype) @ sums

    @cached_property
    def column_sums(self) -> Tensor:
        """The sum over spots, for each gene."""
        return self.transposed_times(self.shifts.new_ones(self.shape[0], 1))[:, 0]

    @cached_property
    def sum_of_squares(self) -> Tensor:
        """The squared Frobenius norm."""
        matrix = self.matrix
        shifts = self.shifts[self.groups[matrix.rows], matrix.columns]
        stored = matrix.values * (matrix.values + 2 * shifts)
        return stored.sum() + self.shifts.square().sum(dim=1)[self.groups].sum()
