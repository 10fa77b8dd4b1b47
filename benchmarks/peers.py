"""GraphST, STAGATE and BANKSY from raw counts to labels, through their public calls.

Runs in the peers' own environment (`requirements-peers.txt`), never beside tissuevi. Each peer
gets the preprocessing of its tutorial and R's mclust with model EEE. Each function does its
imports and returns the pipeline, so that timing starts after them.
"""

import numpy as np
import rpy2.robjects as ro
import scanpy as sc
from rpy2.robjects import numpy2ri
from sklearn.decomposition import PCA

N_GENES = 3000
N_COMPONENTS = 20

_mclust = ro.r("""
    library(mclust)
    function(x, k, seed) {
        set.seed(seed)
        Mclust(x, G = k, modelNames = "EEE", verbose = FALSE)$classification
    }
""")


def mclust(embedding, n_domains, seed):
    with (ro.default_converter + numpy2ri.converter).context():
        return np.asarray(_mclust(np.asarray(embedding, dtype=float), n_domains, seed), dtype=int)


def log_normalise(adata):
    sc.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=min(N_GENES, adata.n_vars))
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return adata[:, adata.var["highly_variable"]].copy()


def graphst():
    from GraphST.GraphST import GraphST

    def run(adata, n_domains, seed, is_array):
        embedding = GraphST(adata, random_seed=seed).train().obsm["emb"]
        components = PCA(N_COMPONENTS, random_state=seed).fit_transform(embedding)
        return mclust(components, n_domains, seed)

    return run


def stagate():
    from STAGATE_pyG import Cal_Spatial_Net, train_STAGATE

    def run(adata, n_domains, seed, is_array):
        adata = log_normalise(adata)
        Cal_Spatial_Net(adata, k_cutoff=6 if is_array else 15, model="KNN", verbose=False)
        adata = train_STAGATE(adata, random_seed=seed, verbose=False)
        return mclust(adata.obsm["STAGATE"], n_domains, seed)

    return run


def _banksy_features():
    from banksy.embed_banksy import generate_banksy_matrix
    from banksy.initialize_banksy import initialize_banksy

    def features(adata, is_array):
        adata.obs[["x", "y"]] = adata.obsm["spatial"]
        weights = initialize_banksy(
            adata,
            ("x", "y", "spatial"),
            plt_edge_hist=False,
            plt_nbr_weights=False,
            plt_theta=False,
        )
        mixing = 0.2 if is_array else 0.8
        _, augmented = generate_banksy_matrix(adata, weights, [mixing], max_m=1, verbose=False)
        return np.nan_to_num(augmented.X)

    return features


def banksy():
    features = _banksy_features()

    def run(adata, n_domains, seed, is_array):
        augmented = features(log_normalise(adata), is_array)
        components = PCA(N_COMPONENTS, random_state=seed).fit_transform(augmented)
        return mclust(components, n_domains, seed)

    return run


def banksy_harmony():
    """The sections must follow one another in the rows."""
    from harmonypy import run_harmony

    features = _banksy_features()

    def run(adata, n_domains, seed, is_array):
        adata, section = log_normalise(adata), adata.obs["section"]
        parts = [features(adata[section == name].copy(), is_array) for name in section.unique()]
        components = PCA(N_COMPONENTS, random_state=seed).fit_transform(np.vstack(parts))
        merged = run_harmony(components, adata.obs, "section", random_state=seed, verbose=False)
        return mclust(merged.Z_corr, n_domains, seed)

    return run


def hotspot():
    """Gene modules, as in its tutorial for spatial data. The labels are those of the genes."""
    from hotspot import Hotspot

    def run(adata, n_domains, seed, is_array):
        adata.X, adata.obs["depth"] = adata.X.tocsc(), np.asarray(adata.X.sum(axis=1)).ravel()
        seen = adata[:, np.ptp(adata.X.toarray(), axis=0) > 0].copy()
        model = Hotspot(seen, model="danb", latent_obsm_key="spatial", umi_counts_obs_key="depth")
        model.create_knn_graph(weighted_graph=False, n_neighbors=30)
        tests = model.compute_autocorrelations(jobs=1)
        model.compute_local_correlations(tests.index[tests["FDR"] < 0.05][:500], jobs=1)
        modules = model.create_modules(min_gene_threshold=10, core_only=False, fdr_threshold=0.05)
        return modules.reindex(adata.var_names, fill_value=-1)

    return run
