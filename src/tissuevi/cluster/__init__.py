"""Clustering of an embedding into domains: arrays in, arrays out."""

from ._classifier import DomainClassifier
from ._domains import DomainSearch, Method, check_request
from ._stability import choose_count
from ._vote import majority_vote

__all__ = [
    "DomainClassifier",
    "DomainSearch",
    "Method",
    "check_request",
    "choose_count",
    "majority_vote",
]
