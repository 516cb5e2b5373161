"""The report: one HTML page that shows a model, and needs no network."""

from streampca.report.page import write_report

__all__ = ["write_report"]
