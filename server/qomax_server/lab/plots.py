"""Plot lab results. Error bars and bands span ±2 standard errors."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from qomax_server.errors import InvalidArgument
from qomax_server.lab.replay import ReplayResult
from qomax_server.lab.simulation import SimulationResult

type LabResult = SimulationResult | ReplayResult

_AXIS_LABELS = {
    "proxy_regret": "Proxy regret (lower is better)",
    "best_arm_share": "Best-arm share (higher is better)",
    "lost_hits": "Lost hits (lower is better)",
    "regret": "Replay regret (lower is better)",
    "stored_values": "Stored values",
}


def create_figure(results: Sequence[LabResult], measures: Sequence[str]) -> Figure:
    """Create a figure with one row of subplots per problem and one column per measure."""
    results_by_problem: dict[str, list[LabResult]] = {}
    for result in results:
        results_by_problem.setdefault(getattr(result, "problem", ""), []).append(result)
    figure_size = 2.2 + 4.2 * len(measures), 0.3 + 3.5 * len(results_by_problem)
    figure = Figure(figsize=figure_size, dpi=110, layout="constrained")
    grid = figure.subplots(len(results_by_problem), len(measures), squeeze=False)
    has_multiple_horizons = len({result.horizon for result in results}) > 1
    for row_axes, (problem, problem_results) in zip(grid, results_by_problem.items(), strict=True):
        for axes, measure in zip(row_axes, measures, strict=True):
            _draw_subplot(
                axes, problem_results, measure, has_multiple_horizons=has_multiple_horizons
            )
            title_parts = [
                problem,
                "" if has_multiple_horizons else f"T = {problem_results[0].horizon:,}",
            ]
            axes.set_title(", ".join(filter(None, title_parts)), loc="left", parse_math=False)
    if has_multiple_horizons:
        handles, labels = grid[0][0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside right upper", frameon=False)
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    """Save `figure` to `path`, or raise `InvalidArgument` if that is not writable."""
    try:
        figure.savefig(path)
    except OSError as error:
        raise InvalidArgument(f"{path}: {error.strerror}") from None


def _draw_subplot(
    axes: Axes, results: list[LabResult], measure: str, *, has_multiple_horizons: bool
) -> None:
    policies = dict.fromkeys(result.policy for result in results)
    # The markers are unfilled, because the curves of several policies often overlap.
    for index, (policy, marker) in enumerate(zip(policies, itertools.cycle("osD^v<>PX*h"))):
        policy_results = sorted(
            (result for result in results if result.policy == policy),
            key=lambda result: result.horizon,
        )
        horizons = [result.horizon for result in policy_results]
        values = np.array([getattr(result, measure) for result in policy_results], dtype=float)
        margins = 2 * np.array(
            [getattr(result, f"{measure}_se", None) or 0 for result in policy_results]
        )
        color = colormaps["tab10"](index % 10)
        if has_multiple_horizons:
            axes.plot(horizons, values, color=color, marker=marker, fillstyle="none", label=policy)
            axes.fill_between(
                horizons, values - margins, values + margins, color=color, alpha=0.08, linewidth=0
            )
        else:
            axes.barh(policy, values, xerr=margins, color=color)
    if has_multiple_horizons:
        unit = "Pulls"
        if isinstance(results[0], SimulationResult):
            unit = {"pulls": unit, "time": "Seconds", "reported": "Cost"}[results[0].cost]
        axes.set(xlabel=f"{unit}, T", ylabel=_AXIS_LABELS[measure], xscale="log")
        axes.set_xticks(sorted({result.horizon for result in results}))
        axes.set_xticks([], minor=True)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        axes.set(xlabel=_AXIS_LABELS[measure])
        axes.invert_yaxis()
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
