from . import datasets, pl, pp, tl
from .gaaest import GAAEST

__all__ = ["GAAEST", "datasets", "pl", "pp", "tl"]
