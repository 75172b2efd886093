"""The SVG plot of accuracy against area."""

from collections.abc import Sequence
from typing import NamedTuple

from binsum.reports.page import charts, render_template

# The plot area, in pixels.
WIDTH, HEIGHT = 550, 290


class PlotMarker(NamedTuple):
    name: str
    luts: int
    score: float
    is_estimate: bool
    is_on_front: bool


def render_plot(
    markers: Sequence[PlotMarker], *, source_score: float, unit: str, title: str, family: str
) -> str:
    """Plot ``markers``, which are in order of increasing area, and a line at ``source_score``."""
    # A constant design has no LUTs, which a logarithmic axis cannot show.
    markers = [marker._replace(luts=max(marker.luts, 1)) for marker in markers]
    x_axis = charts.create_log_axis(markers[0].luts, markers[-1].luts)
    y_axis = charts.create_linear_axis([*(marker.score for marker in markers), source_score], unit)
    return render_template(
        "front.svg.jinja",
        chart=charts.Plot(x_axis, y_axis, WIDTH, HEIGHT),
        markers=markers,
        source_score=source_score,
        title=title,
        family=family,
    )
