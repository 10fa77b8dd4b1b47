"""Seeded synthetic tissue with known answers."""

from ._genes import planted_patterns, private_patterns, two_moons
from ._tissue import synthetic_multimodal, synthetic_study, synthetic_tissue

__all__ = [
    "planted_patterns",
    "private_patterns",
    "synthetic_multimodal",
    "synthetic_study",
    "synthetic_tissue",
    "two_moons",
]
