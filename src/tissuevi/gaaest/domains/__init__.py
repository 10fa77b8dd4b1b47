"""GAAEST's last stage: from an embedding to domains."""

from ._analysis import DOMAINS_STAGE, Assignment, DomainAnalysis, DomainSettings, Embedded
from ._methods import check_request
