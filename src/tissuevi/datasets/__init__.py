"""Seeded synthetic tissue with known answers."""

from ._tissue import synthetic_tissue

__all__ = ["synthetic_tissue"]
