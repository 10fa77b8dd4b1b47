"""tissuevi from raw counts to labels, in the same form as `peers.py`."""

from tissuevi import GAAEST, tl

QUIET = {"train_kwargs": {"enable_progress_bar": False}}


def _pipeline(preset, sections="batch_key", **setup):
    def run(adata, n_domains, seed, is_array):
        GAAEST.setup_anndata(
            adata, **setup, **{sections: "section" if "section" in adata.obs else None}
        )
        model = GAAEST(adata, preset, seed)
        model.train(enable_progress_bar=False)
        # The checks run with the search, and these are the confidences.
        labels, _ = model.find_domains(n_domains), model.predict(soft=True)
        return labels.cat.codes

    return run


def default():
    return _pipeline("default")


def backed():
    """`worker.py` leaves the counts in the file for this one."""
    return _pipeline("default")


def niches():
    return _pipeline("default", "sample_key", data_type="normalized")


def batches():
    return _pipeline("default", data_type="normalized")


def one_call():
    def run(adata, n_domains, seed, is_array):
        tl.spatial_domains(adata, n_domains, seed=seed, **QUIET)
        return adata.obs["spatial_domain"].cat.codes

    return run


def patterns():
    """Training, scores, tests and modules. The labels are those of the genes."""

    def run(adata, n_domains, seed, is_array):
        tl.gene_patterns(adata, seed=seed, **QUIET)
        return adata.var["spatial_module"].cat.codes

    return run


def paper():
    import scanpy  # noqa: F401  (Only this preset needs it, and imports are not timed.)

    return _pipeline("paper")
