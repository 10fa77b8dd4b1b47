"""GAAEST's last stage: from an embedding to domains."""

from ._analysis import DOMAINS_STAGE, DomainAnalysis, DomainSettings
from ._assignment import Assignment
from ._embedded import Embedded
from ._methods import check_request
