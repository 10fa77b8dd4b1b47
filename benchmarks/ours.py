"""tissuevi from raw counts to labels, in the same form as `peers.py`."""

from tissuevi import GAAEST, SpatialConvVAE, tl


def _pipeline(preset):
    def run(adata, n_domains, seed, is_array):
        GAAEST.setup_anndata(adata, batch_key="section" if "section" in adata.obs else None)
        model = GAAEST(adata, preset, seed)
        model.train(enable_progress_bar=False)
        return model.find_domains(n_domains).cat.codes

    return run


def default():
    return _pipeline("default")


def backed():
    """`worker.py` leaves the counts in the file for this one."""
    return _pipeline("default")


def genes():
    """SpatialConvVAE from raw counts to the genes' latents. Its "labels" are the pixels."""

    def run(adata, n_domains, seed, is_array):
        SpatialConvVAE.setup_anndata(adata)
        model = SpatialConvVAE(adata, seed=seed)
        model.train(enable_progress_bar=False)
        model.get_latent_representation()
        return model.spots_.grid.pixel_of_spot

    return run


def patterns():
    """`genes`, and then the scores, tests and modules."""

    def run(adata, n_domains, seed, is_array):
        model = tl.gene_patterns(adata, seed=seed, train_kwargs={"enable_progress_bar": False})
        return model.spots_.grid.pixel_of_spot

    return run


def paper():
    import scanpy  # noqa: F401  (Only this preset needs it, and imports are not timed.)

    return _pipeline("paper")
