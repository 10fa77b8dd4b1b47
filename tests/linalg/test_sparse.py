import numpy as np
import torch
from scipy import sparse

from tissuevi.linalg import SparseMatrix


def test_sparse_product_and_its_gradients():
    matrix = SparseMatrix.from_scipy(sparse.random_array((7, 5), density=0.4, rng=0))
    values = matrix.values.clone().requires_grad_()
    dense = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    expected = matrix.to_scipy(matrix.values) @ dense.detach().numpy()
    np.testing.assert_allclose((matrix @ dense).detach(), expected)
    assert torch.autograd.gradcheck(matrix.times, (dense, values))
    assert torch.autograd.gradcheck(matrix.__matmul__, (dense,))
