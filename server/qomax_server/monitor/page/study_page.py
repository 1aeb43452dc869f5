"""Assemble the template context of a study's page, which is also that of its report."""

from collections.abc import Sequence
from typing import Any

from qomax_server.formatting import choose_precision
from qomax_server.monitor.page.analysis import StudyAnalysis
from qomax_server.monitor.page.failures import MAX_LISTED_ARMS, Failures
from qomax_server.monitor.page.legend import ArmLegend
from qomax_server.monitor.page.overview import build_overview, format_scope
from qomax_server.monitor.page.parameters import MIN_IMPORTANCE_RESULT_COUNT, ParameterPanel
from qomax_server.monitor.page.policy_figures import list_stored_columns
from qomax_server.monitor.page.trial_list import build_preview
from qomax_server.monitor.page.trial_reading import find_trial
from qomax_server.policies import FAILED_SCORE
from qomax_server.store import Store, overview
from qomax_server.store.studies import StoredStudy
from qomax_server.study.explanations import explain_leader
from qomax_server.study.trial import parse_trial_number

_MAX_OPEN_TRIALS = 50
_MAX_OUTAGES = 50


def rank_arms_with_spaces(stored: StoredStudy) -> list[int]:
    """Return the arms that have a search space, starting with the one with the best result."""
    score_by_arm = {
        arm: FAILED_SCORE if totals.best_score is None else totals.best_score
        for arm, totals in enumerate(stored.summary.arms)
        if stored.settings.arms[arm].space
    }
    return sorted(score_by_arm, key=score_by_arm.__getitem__, reverse=True)


async def build_study_context(
    store: Store,
    stored: StoredStudy,
    *,
    analysis: StudyAnalysis | None,
    failures: Failures | None,
    panels: Sequence[ParameterPanel] | None,
    selectable_arms: Sequence[int],
) -> dict[str, Any]:
    """Add the values that are read at each request. A part that is still loading is None.

    The parameter section offers `selectable_arms`, and initially shows the first of them.
    """
    settings = stored.settings
    summary = stored.summary
    async with store.open_reader() as db:
        open_trials = await overview.list_oldest_open_trials(
            db, stored.id, summary.open_trial_count, _MAX_OPEN_TRIALS
        )
    best_trial = await find_trial(store, stored, parse_trial_number(summary.best_trial_id))
    legend = ArmLegend(stored)
    analysis = analysis or StudyAnalysis(legend)
    outages = summary.outage_state.outages
    precision = choose_precision(summary.arms[arm].best_score for arm in legend.listed_arms)
    return {
        "study": build_overview(stored),
        "settings": settings,
        "summary": summary,
        "policy_stats": stored.policy_stats,
        "leader_explanation": explain_leader(settings, summary, stored.policy_stats),
        "legend": legend,
        "analysis": analysis,
        "policy_columns": [
            *list_stored_columns(stored, legend.listed_arms),
            *analysis.policy_columns,
        ],
        "precision": max(precision, analysis.trial_list.precision if analysis.trial_list else 0),
        "trial_count": sum(map(len, summary.list_number_ranges())),
        "has_costs": any(totals.has_reported_cost for totals in summary.arms),
        "best_trial": best_trial and build_preview(best_trial, stored),
        "panels": panels,
        "selectable_arms": selectable_arms,
        "min_importance_result_count": MIN_IMPORTANCE_RESULT_COUNT,
        "open_trials": open_trials,
        "failures": failures,
        "max_failure_arm_count": MAX_LISTED_ARMS,
        "outages": [(format_scope(stored, outage), outage) for outage in outages[:_MAX_OUTAGES]],
        "outage_arms": {outage.arm for outage in outages},
    }
