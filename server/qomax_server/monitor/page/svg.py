"""SVG charts. The stylesheet sets the colors and fonts."""

from collections.abc import Sequence
from typing import NamedTuple

from qomax_server.monitor.page.rendering import get_template
from qomax_server.monitor.page.scales import CategoryScale, Scale

type Point = tuple[float, float]


class Line(NamedTuple):
    title: str
    color_class: str
    points: Sequence[Point]
    is_filled: bool = False


class Marker(NamedTuple):
    title: str
    color_class: str
    point: Point
    trial_number: int | None = None
    """The trial that a click opens."""


def render_chart(
    *,
    lines: Sequence[Line],
    markers: Sequence[Marker] = (),
    x_scale: Scale | CategoryScale,
    y_scale: Scale,
    x_title: str,
    y_unit: str = "",
    size: tuple[int, int] = (420, 240),
) -> str:
    """Return an `<svg>` element. Later lines are painted over earlier ones."""
    return get_template("chart.svg").render(
        lines=lines,
        markers=markers,
        x_scale=x_scale,
        y_scale=y_scale,
        x_title=x_title,
        y_unit=y_unit,
        size=size,
    )
