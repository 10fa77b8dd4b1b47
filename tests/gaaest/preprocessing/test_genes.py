import numpy as np
import scanpy as sc
import torch
from sklearn.decomposition import PCA

import tissuevi as tvi


def scaled_genes(model):
    features, (expression,) = model.preprocessor_.modalities[0].scaler, model._tissue().modalities
    values = expression.rows(np.arange(expression.shape[0]))
    genes = features.standardize(features.logged(values, features.locate(expression)))
    return (genes @ torch.eye(genes.shape[1])).numpy()


def test_paper_preprocessing_equals_scanpy():
    adata = tvi.datasets.synthetic_tissue(900, 400, depth=60)
    tvi.GAAEST.setup_anndata(adata)
    model = tvi.GAAEST(adata, "paper", n_top_genes=300)
    expected = adata.copy()
    sc.pp.highly_variable_genes(expected, flavor="seurat_v3", n_top_genes=300)
    sc.pp.normalize_total(expected, target_sum=1e4)
    sc.pp.log1p(expected)
    genes = model.preprocessor_.modalities[0].scaler.model_genes
    # Compared by merit, since genes tie for the last place.
    merit = expected.var["variances_norm"]
    np.testing.assert_allclose(merit[genes].sort_values(), merit.nlargest(300)[::-1])
    scaled = sc.pp.scale(expected[:, genes].X.toarray(), max_value=10)
    assert scaled.max() == 10
    np.testing.assert_allclose(scaled_genes(model), scaled, rtol=1e-3, atol=1e-4)


def test_components_equal_scikit_learn():
    adata = tvi.datasets.synthetic_tissue(900, 200, depth=1000)
    tvi.GAAEST.setup_anndata(adata)
    model = tvi.GAAEST(adata)
    expected = PCA(4, svd_solver="full").fit(scaled_genes(model)).components_
    overlap = np.abs(expected @ model.preprocessor_.modalities[0].components.loadings[:, :4])
    np.testing.assert_allclose(overlap, np.eye(4), atol=0.01)
