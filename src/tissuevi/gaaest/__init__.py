"""GAAEST: a graph attention autoencoder with contrastive learning, for tissue domains."""

from ._model import GAAEST

__all__ = ["GAAEST"]
