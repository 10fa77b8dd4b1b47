from . import datasets, io, pl, pp, tl
from .convvae import SpatialConvVAE
from .gaaest import GAAEST

__all__ = ["GAAEST", "SpatialConvVAE", "datasets", "io", "pl", "pp", "tl"]
