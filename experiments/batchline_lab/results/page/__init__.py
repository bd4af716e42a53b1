"""report.html: a sweep's answer, table, plots and steps, in one file that needs no network."""

from batchline_lab.results.page.render import write_report

__all__ = ["write_report"]
