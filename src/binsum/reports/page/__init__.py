"""A report as HTML: a standalone page, or a notebook fragment. It has no scripts and no links."""

import re
from functools import cache

import jinja2

from binsum.hdl.interface import Interface
from binsum.quant.design import Design
from binsum.reports import formatting
from binsum.reports.page import charts, inputs, neuron, ports, truth_table
from binsum.reports.schema import ReportSchema


def render_document(report: ReportSchema, design: Design, interface: Interface) -> str:
    """Return the content of ``report.html``."""
    return _render_report("document.html.jinja", report, design, interface)


def render_fragment(
    report: ReportSchema, design: Design | None, interface: Interface | None
) -> str:
    """Return HTML to embed in another page, whose styles it does not affect.

    Without ``design`` and ``interface``, the inputs, the diagrams and the ports are omitted.
    """
    return _render_report("report.html.jinja", report, design, interface)


def render_template(name: str, **variables: object) -> str:
    return _get_environment().get_template(name).render(variables)


def _render_report(
    template: str, report: ReportSchema, design: Design | None, interface: Interface | None
) -> str:
    return render_template(
        template,
        report=report,
        interface=interface,
        usage=design and inputs.compute_input_usage(design, report.image),
        truth_table=design and truth_table.create_table_diagram(design, report.image),
        neuron=design and neuron.create_neuron_diagram(design, report.image),
    )


def _apply_typography(text: str) -> str:
    """Replace ASCII signs in binsum's own text by their typographic forms."""
    text = re.sub(r"-(?=\d)", "\N{MINUS SIGN}", text).replace("^2", "\N{SUPERSCRIPT TWO}")
    return text.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}")


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(formatting=formatting, charts=charts, ports=ports)
    environment.filters.update(
        format_integer="{:,}".format,
        format_count=formatting.format_count,
        typeset=_apply_typography,
    )
    return environment
