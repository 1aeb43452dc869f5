"""The study-level values that the study list and the study page show."""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from qomax_server import formatting
from qomax_server.formatting import format_duration, format_number
from qomax_server.monitor.limit_usage import measure_limits
from qomax_server.store.studies import StoredStudy
from qomax_server.study.outages import Outage
from qomax_server.study.stopping import FinishReason

IDLE_SECONDS = 30
"""A study stays "running" for this long after a commit, which covers the gaps between trials."""

_FINISH_TEXT_BY_REASON: frozendict[FinishReason, str] = frozendict(
    {
        "budget": "the budget is used",
        "target": "the target is reached",
        "max_seconds": "the time limit is reached",
        "max_cost": "the cost limit is reached",
        "max_trials_without_improvement": "the best reward stopped improving",
    }
)
_LABEL_AND_FORMAT_BY_LIMIT: frozendict[FinishReason, tuple[str, Callable[[float], str]]] = (
    frozendict(
        {
            "budget": ("budget", format_number),
            "max_seconds": ("time", format_duration),
            "max_cost": ("cost", format_number),
            "max_trials_without_improvement": ("since best", format_number),
        }
    )
)


class LimitProgress(NamedTuple):
    name: FinishReason
    label: str
    text: str
    fraction: float | None


class StudyOverview(NamedTuple):
    name: str
    state: Literal["running", "idle", "finished"]
    finish_reason: FinishReason | None
    finish_text: str
    policy_name: str
    arm_count: int
    result_count: int
    progress_text: str
    limits: list[LimitProgress]
    failed_trial_count: int
    open_trial_count: int
    leader_name: str | None
    best_reward: float | None
    update_time: float
    outage_text: str
    """The scopes of the outages in progress, or "" if there are none."""

    @property
    def used_fraction(self) -> float | None:
        """The progress towards the closest limit."""
        fractions = [limit.fraction for limit in self.limits if limit.fraction is not None]
        return max(fractions, default=None)


def build_overview(stored: StoredStudy) -> StudyOverview:
    settings = stored.settings
    summary = stored.summary
    leader = stored.policy_stats.leader
    failed_trial_count = sum([arm.failed for arm in summary.arms])
    result_count = failed_trial_count + sum([arm.completed for arm in summary.arms])
    scopes = [format_scope(stored, outage) for outage in summary.outage_state.outages]
    finish_reason = summary.get_finish_reason(settings)
    is_recent = summary.next_number and time.time() - stored.updated < IDLE_SECONDS
    is_running = summary.open_trial_count or is_recent
    return StudyOverview(
        name=stored.name,
        state="finished" if finish_reason else "running" if is_running else "idle",
        finish_reason=finish_reason,
        finish_text=_FINISH_TEXT_BY_REASON[finish_reason] if finish_reason else "",
        policy_name=settings.policy,
        arm_count=len(settings.arms),
        result_count=result_count,
        progress_text=formatting.format_progress(
            summary.budget_used, settings.budget, result_count
        ),
        limits=_list_limits(stored),
        failed_trial_count=failed_trial_count,
        open_trial_count=summary.open_trial_count,
        leader_name=None if leader is None else settings.arms[leader].name,
        best_reward=settings.convert_to_reward(summary.best_score),
        update_time=stored.updated,
        outage_text=formatting.format_outage_scopes(scopes) if scopes else "",
    )


def format_scope(stored: StoredStudy, outage: Outage) -> str:
    arm_name = None if outage.arm is None else stored.settings.arms[outage.arm].name
    return formatting.format_outage_scope(arm_name, outage.host)


def _list_limits(stored: StoredStudy) -> list[LimitProgress]:
    limits = []
    for name, (used, limit) in measure_limits(stored, time.time()).items():
        label, format_value = _LABEL_AND_FORMAT_BY_LIMIT[name]
        text = f"{format_value(used)} of {format_value(limit)}"
        limits.append(LimitProgress(name, label, text, min(used / limit, 1)))
    if (target := stored.settings.target) is not None:
        limits.append(LimitProgress("target", "target", f"{target:,.15g}", None))
    return limits
