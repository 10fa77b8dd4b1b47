"""Principal components, of dense points and of a matrix that is only multiplied by."""

from collections.abc import Callable

import torch
from torch import Tensor


def principal_axes(points: Tensor, n_axes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the leading axes along which `points` vary at all, and the spread along each."""
    mean = points.mean(dim=0)
    centred = (points - mean).double()
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(points))
    n_kept = min(n_axes, int((variances > 1e-8 * variances[-1]).sum()))
    return mean, axes.flip(1)[:, :n_kept].to(points), variances.flip(0)[:n_kept].sqrt().to(points)


def leading_eigenvectors(times: Callable[[Tensor], Tensor], size: int, n_vectors: int) -> Tensor:
    """Of the positive semi-definite matrix that `times` multiplies by; fewer if its rank is lower.

    Subspace iteration from a fixed start, so the result is repeatable.
    """
    start = torch.Generator().manual_seed(0)
    basis = torch.randn(size, min(2 * n_vectors, size), generator=start)
    for _ in range(6):
        basis = torch.linalg.qr(times(basis)).Q
    values, rotation = torch.linalg.eigh(basis.double().T @ times(basis).double())
    n_kept = min(n_vectors, int((values > 1e-6 * values[-1]).sum()))
    vectors = basis @ rotation.flip(1)[:, :n_kept].float()
    return vectors * vectors.gather(0, vectors.abs().argmax(dim=0, keepdim=True)).sign()


def matrix_root(gram: Tensor) -> Tensor:
    """The symmetric matrix whose square is the positive semi-definite `gram`."""
    values, vectors = torch.linalg.eigh(gram.double())
    return (vectors * values.clamp(min=0).sqrt()) @ vectors.T
