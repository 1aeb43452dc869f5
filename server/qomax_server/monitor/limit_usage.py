"""Measure a study's progress towards its limits."""

from qomax_server.store.studies import StoredStudy
from qomax_server.study.stopping import FinishReason


def measure_limits(stored: StoredStudy, now: float) -> dict[FinishReason, tuple[float, float]]:
    """Return the used amount and the value of each limit that is set, except for the target."""
    settings = stored.settings
    summary = stored.summary
    seconds = 0.0
    if settings.max_seconds and summary.first_trial_time is not None:
        stop_time = stored.updated if summary.is_finished(settings) else now
        seconds = min(max(stop_time - summary.first_trial_time, 0), settings.max_seconds)
    usage: dict[FinishReason, tuple[float, float | None]] = {
        "budget": (summary.budget_used, settings.budget),
        "max_seconds": (seconds, settings.max_seconds),
        "max_cost": (summary.cost_used, settings.max_cost),
        "max_trials_without_improvement": (
            summary.stale_result_count,
            settings.max_trials_without_improvement,
        ),
    }
    return {name: (used, limit) for name, (used, limit) in usage.items() if limit}
