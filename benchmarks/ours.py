"""tissuevi from raw counts to labels, in the same form as `peers.py`."""

from tissuevi import GAAEST


def _pipeline(preset):
    def run(adata, n_domains, seed, is_array):
        GAAEST.setup_anndata(adata)
        model = GAAEST(adata, preset, seed)
        model.train()
        return model.find_domains(n_domains).cat.codes

    return run


def default():
    return _pipeline("default")


def paper():
    import scanpy  # noqa: F401  (Only this preset needs it, and imports are not timed.)

    return _pipeline("paper")
