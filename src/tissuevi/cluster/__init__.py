"""Clustering of an embedding into domains: arrays in, arrays out."""

from ._classifier import DomainClassifier
from ._domains import DomainSearch, Method, check_request
from ._repeats import Repeats
from ._vote import majority_vote

__all__ = [
    "DomainClassifier",
    "DomainSearch",
    "Method",
    "Repeats",
    "check_request",
    "majority_vote",
]
