from . import datasets, pl, pp, tl
from .convvae import SpatialConvVAE
from .gaaest import GAAEST

__all__ = ["GAAEST", "SpatialConvVAE", "datasets", "pl", "pp", "tl"]
