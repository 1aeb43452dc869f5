"""The data series of each chart. A chart without data renders as an empty string."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from qomax_server.monitor.page.history import BestResult, Period
from qomax_server.monitor.page.legend import OTHER_COLOR_CLASS, ArmLegend, get_color_class
from qomax_server.monitor.page.scales import Scale
from qomax_server.monitor.page.svg import Line, Marker, Point, render_chart
from qomax_server.policies.scores import TopScores
from qomax_server.store.studies import StoredStudy
from qomax_server.study.events import Event

_TAIL_RANKS = (1, 2, 3, 5, 8, 13, 21, 34, 50)


class LeaderInterval(NamedTuple):
    """The trials during which one arm led. `start` and `width` are fractions of all trials."""

    event: Event
    start: float
    width: float


class TailBar(NamedTuple):
    """The positions, from 0 to 1, of the worst and the best reward in an arm's tail."""

    worst: float
    best: float


def render_best_chart(results: Sequence[BestResult], trial_count: int, legend: ArmLegend) -> str:
    """Render the best reward as a step function of the trial count."""
    markers = [
        Marker(
            f"{result.reward} by {legend.get_name(result.arm)}, in trial {result.number}",
            get_color_class(result.arm),
            (result.trial_count, result.reward),
            result.number,
        )
        for result in results
    ]
    if not markers:
        return ""
    points = [marker.point for marker in markers]
    max_x = max(trial_count, 6)  # A shorter axis would have fractional ticks.
    step_points = [
        point
        for (start, reward), (stop, _) in pairwise([*points, (max_x, 0)])
        for point in ((start, reward), (stop, reward))
    ]
    return render_chart(
        lines=[Line("best so far", OTHER_COLOR_CLASS, step_points)],
        markers=markers,
        x_scale=Scale(1, max_x, is_logarithmic=max_x >= 100),
        y_scale=Scale.from_values([reward for _, reward in points]),
        x_title="trials",
    )


def render_share_chart(periods: Sequence[Period], legend: ArmLegend) -> str:
    """Render each arm's share of the trials per period, as stacked areas."""
    periods = [period for period in periods if period.count_by_arm]
    if not periods:
        return ""
    trial_count = periods[-1].trial_numbers.stop
    midpoints = [(period.trial_numbers.start + period.trial_numbers.stop) / 2 for period in periods]
    x_values = [0, *midpoints, trial_count]
    cumulative_shares = [0.0] * len(periods)
    areas = []
    for arm in legend.charted_arms:
        cumulative_shares = [
            share + 100 * period.count_by_arm[arm] / period.count_by_arm.total()
            for share, period in zip(cumulative_shares, periods, strict=True)
        ]
        y_values = [cumulative_shares[0], *cumulative_shares, cumulative_shares[-1]]
        points = list(zip(x_values, y_values, strict=True))
        areas.append(
            Line(legend.get_name(arm), legend.get_chart_class(arm), points, is_filled=True)
        )
    if legend.has_other_arms:
        points = [(0, 100), (trial_count, 100)]
        areas.append(Line("other arms", OTHER_COLOR_CLASS, points, is_filled=True))
    return render_chart(
        lines=areas[::-1],
        x_scale=Scale(0, max(trial_count, 5)),
        y_scale=Scale(0, 100),
        x_title="trials",
        y_unit="%",
    )


def render_tail_chart(points_by_arm: Mapping[int, list[Point]], legend: ArmLegend) -> str:
    """Render the tail of each charted arm."""
    lines = [
        Line(
            f"{legend.get_name(arm)}: best {points[0][1]:,.15g}",
            legend.get_chart_class(arm),
            points,
        )
        for arm in legend.charted_arms
        if (points := points_by_arm[arm])
    ]
    if not lines:
        return ""
    x_values, rewards = zip(*(point for line in lines for point in line.points), strict=True)
    return render_chart(
        lines=lines,
        markers=[Marker(line.title, line.color_class, line.points[0]) for line in lines],
        x_scale=Scale(1, max(10, *x_values), is_logarithmic=True),
        y_scale=Scale.from_values(rewards),
        x_title="reached by one trial in…",
    )


def compute_tail_points(stored: StoredStudy, arm: int, top_scores: TopScores) -> list[Point]:
    """Return pairs of N and the reward that one trial in N reached, from the best to the median."""
    totals = stored.summary.arms[arm]
    result_count = max(len(top_scores), totals.completed + totals.failed)
    max_rank = min(len(top_scores), (result_count + 1) // 2)
    return [
        (result_count / rank, stored.settings.sign * top_scores[-rank][0])
        for rank in _TAIL_RANKS
        if rank <= max_rank
    ]


def compute_tail_bars(points_by_arm: Mapping[int, list[Point]]) -> dict[int, TailBar]:
    """Return the extent of each arm's tail, on a common scale."""
    bounds_by_arm = {
        arm: (points[-1][1], points[0][1]) for arm, points in points_by_arm.items() if points
    }
    scale = Scale.from_values([reward for bounds in bounds_by_arm.values() for reward in bounds])
    return {
        arm: TailBar(worst=scale.get_position(worst), best=scale.get_position(best))
        for arm, (worst, best) in bounds_by_arm.items()
    }


def compute_leader_intervals(
    leader_events: Sequence[Event], trial_count: int
) -> list[LeaderInterval]:
    trial_count = max(trial_count, 1)
    bounds = pairwise([*(event.trial_count for event in leader_events), trial_count])
    return [
        LeaderInterval(event, start=start / trial_count, width=(stop - start) / trial_count)
        for event, (start, stop) in zip(leader_events, bounds, strict=True)
    ]
