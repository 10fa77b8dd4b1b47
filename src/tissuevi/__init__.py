"""Tissue domains and gene patterns in spatial transcriptomics, as a scvi-tools plugin."""

import lazy_loader

# Names load on first use (see __init__.pyi), so that `tissuevi --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
