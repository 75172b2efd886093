"""A report that renders itself, as text, in a notebook, and as the files of a build directory."""

from binsum.file_store import Files
from binsum.hdl.interface import Interface
from binsum.quant.design import Design
from binsum.reports.page import render_document, render_fragment
from binsum.reports.schema import HTML_FILE, REPORT_FILE, ReportSchema
from binsum.reports.text import format_report


class Report(ReportSchema):
    """The content of ``report.json``."""

    def __str__(self) -> str:
        return format_report(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return self.render_mime_bundle()

    def render_mime_bundle(
        self, design: Design | None = None, interface: Interface | None = None
    ) -> dict[str, str]:
        """Return what Jupyter shows. ``design`` and ``interface`` add their sections."""
        return {"text/plain": str(self), "text/html": render_fragment(self, design, interface)}


def render_report_files(report: Report, design: Design, interface: Interface) -> Files:
    return {
        REPORT_FILE: report.model_dump_json(indent=2) + "\n",
        HTML_FILE: render_document(report, design, interface),
    }
