"""A study's page as one self-contained HTML document."""

from qomax_server.monitor.page.analysis import AnalysisLoader
from qomax_server.monitor.page.failures import FailureLoader
from qomax_server.monitor.page.parameters import ParameterLoader
from qomax_server.monitor.page.rendering import render_template
from qomax_server.monitor.page.study_page import build_study_context, rank_arms_with_spaces
from qomax_server.store import Store
from qomax_server.store.studies import StoredStudy

_MAX_PARAMETER_PANELS = 20


async def render_report(store: Store, stored: StoredStudy) -> str:
    failures = await FailureLoader().load(store, stored)
    linked_trials = [*failures.latest_failures, *(trial for trial, _ in failures.latest_expiries)]
    analysis_loader = AnalysisLoader([trial.number for trial in linked_trials], is_report=True)
    arms = rank_arms_with_spaces(stored)[:_MAX_PARAMETER_PANELS]
    context = await build_study_context(
        store,
        stored,
        analysis=await analysis_loader.load(store, stored),
        failures=failures,
        panels=await ParameterLoader(*arms).load(store, stored),
        selectable_arms=arms,
    )
    return await render_template("study.html", is_report=True, **context)
