"""Describe a study's progress towards its limits, for `qomax run` and the status commands."""

from collections.abc import Iterator
from datetime import UTC, datetime

import qomax
from qomax_server.formatting import format_count, format_duration, format_number


def compute_progress_fraction(status: qomax.Status) -> float | None:
    """Return the used fraction of the closest limit, or None if no limit has a known end."""
    usages = [
        (status.spent, status.budget),
        (_compute_elapsed_seconds(status), status.max_seconds),
        (status.cost, status.max_cost),
    ]
    return max((min(1, used / limit) for used, limit in usages if limit), default=None)


def format_time_and_cost(status: qomax.Status) -> Iterator[str]:
    """Yield the elapsed time if it has a limit, and the cost if it has a limit or is not 0."""
    if status.max_seconds is not None:
        limit = format_duration(status.max_seconds)
        if status.finish_reason in (None, "max_seconds"):
            yield f"time {format_duration(_compute_elapsed_seconds(status))} of {limit}"
        else:  # The status does not have the time at which the study finished.
            yield f"time limit {limit}"
    if status.max_cost is not None:
        yield f"cost {format_number(status.cost)} of {format_number(status.max_cost)}"
    elif status.cost:
        yield f"cost {format_number(status.cost)}"


def format_limits(status: qomax.Status) -> Iterator[str]:
    """Yield the progress towards each limit, except for the budget and the target."""
    yield from format_time_and_cost(status)
    if limit := status.max_trials_without_improvement:
        count = status.trials_without_improvement
        yield f"{count:,} of {format_count(limit, 'result')} without improvement"


def _compute_elapsed_seconds(status: qomax.Status) -> float:
    """Return the time since the first trial by this machine's clock, from 0 to `max_seconds`."""
    if status.started is None or status.max_seconds is None:
        return 0
    if status.finish_reason == "max_seconds":
        return status.max_seconds
    return min(max(0, (datetime.now(UTC) - status.started).total_seconds()), status.max_seconds)
