"""Unit tests of scales, chart data and SVG rendering."""

import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import jinja2
import pytest

from qomax_server.formatting import choose_precision, format_number
from qomax_server.monitor.page.chart_data import compute_leader_intervals
from qomax_server.monitor.page.scales import Scale
from qomax_server.monitor.page.svg import Line, Marker, render_chart
from qomax_server.study.events import Event


def render_chart_element(*, lines=(), markers=(), y_scale):
    svg = render_chart(
        lines=lines, markers=markers, x_scale=Scale(0, 10), y_scale=y_scale, x_title="trials"
    )
    return ElementTree.fromstring(svg)


def test_ticks_are_round_values_by_position():
    assert Scale(-5, 35).compute_ticks() == {0.125: "0", 0.375: "10", 0.625: "20", 0.875: "30"}


def test_scale_is_logarithmic_for_positive_values_spanning_factor_of_100():
    assert Scale.from_values([0.1, 10]).compute_ticks() == {0: "0.1", 0.5: "1", 1: "10"}
    assert Scale.from_values([0, 10]).get_position(1) == pytest.approx(0.1)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("extra_losses", [[], [0]])
def test_losses_with_zero_or_negated_get_one_unit_per_power_of_ten(sign, extra_losses):
    rewards = [sign * loss for loss in [*extra_losses, 0.001, 0.01, 0.1, 1]]
    scale = Scale.from_values(rewards)
    expected_positions = [index / (len(rewards) - 1) for index in range(len(rewards))][::sign]
    assert list(map(scale.get_position, rewards)) == pytest.approx(expected_positions)
    assert list(map(float, scale.compute_ticks().values())) == sorted(rewards)


@pytest.mark.parametrize("start", [0, -500])
def test_evenly_spread_values_near_zero_keep_a_linear_scale(start):
    scale = Scale.from_values([start + 0.001, *range(start, start + 1001)])
    assert scale.get_position(start + 250) == pytest.approx(0.25)


def test_logarithmic_scale_within_one_power_of_ten_has_ticks():
    assert list(Scale(2, 8, is_logarithmic=True).compute_ticks().values()) == ["2", "4", "6", "8"]


def test_precision_tells_close_rewards_apart_but_ignores_rounding_error():
    rewards = [0.12345671, 0.12345679, 0.3, 0.1 + 0.2]
    texts = [format_number(reward, choose_precision(rewards)) for reward in rewards]
    assert texts == ["0.1234567", "0.1234568", "0.3", "0.3"]
    assert format_number(1234567.25, choose_precision([1234567.25, 1234567.125])) == "1,234,567.2"


def test_leader_interval_ends_at_next_leader_event():
    leader_events = [Event(1, "leader", 0, 10, arm=0), Event(2, "leader", 0, 40, arm=1)]
    intervals = compute_leader_intervals(leader_events, trial_count=100)
    assert [(interval.start, interval.width) for interval in intervals] == [(0.1, 0.3), (0.4, 0.6)]


def test_only_lines_and_markers_have_titles_and_color_classes():
    chart = render_chart_element(
        lines=[Line("up", "arm-0", [(0, 0), (9, 9)]), Line("down", "arm-1", [(0, 9), (9, 0)])],
        markers=[Marker("left", "arm-2", (1, 1)), Marker("right", "arm-3", (8, 1))],
        y_scale=Scale(0, 10),
    )
    titled_elements = [
        (element.get("class"), element.findtext("title"), element.tag)
        for element in chart.findall(".//*[title]")
    ]
    assert titled_elements == [
        ("line arm-0", "up", "path"),
        ("line arm-1", "down", "path"),
        ("marker arm-2", "left", "circle"),
        ("marker arm-3", "right", "circle"),
    ]
    assert len(chart.findall(".//title")) == 4


@pytest.mark.parametrize(
    "rewards",
    [
        (0, 0),
        (-7, -7),
        (0, 5e-324),
        (5e-324, 5e-324),
        (5e-324, 1e308),
        (1, 1 + 2**-52),
        (sys.float_info.max, sys.float_info.max),
        (-sys.float_info.max, sys.float_info.max),
    ],
    ids=str,
)
def test_extreme_rewards_have_distinct_positions_inside_view_box(rewards):
    chart = render_chart_element(
        markers=[Marker("", "arm-0", (5, reward)) for reward in rewards],
        y_scale=Scale.from_values(rewards),
    )
    _, top, _, height = map(float, chart.get("viewBox").split())
    y_coordinates = {float(circle.get("cy")) for circle in chart.iter("circle")}
    assert len(y_coordinates) == len(set(rewards))
    assert all(top < y < top + height for y in y_coordinates)
    assert len({label.text for label in chart.findall("text[@class='y-label']")}) >= 2


def test_template_raises_on_undefined_attribute():
    incomplete_line = SimpleNamespace(title="", points=[], is_filled=False)
    with pytest.raises(jinja2.UndefinedError, match="color_class"):
        render_chart_element(lines=[incomplete_line], y_scale=Scale(0, 10))
