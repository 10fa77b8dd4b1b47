"""The report: one HTML file for people who do not run Python."""

from ._page import write_report

__all__ = ["write_report"]
