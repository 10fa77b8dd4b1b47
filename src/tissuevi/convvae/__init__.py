"""SpatialConvVAE: a convolutional VAE over genes, for patterns, modules and denoising."""

from ._model import SpatialConvVAE

__all__ = ["SpatialConvVAE"]
