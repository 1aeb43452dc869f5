"""Load the parts of a study's page that need its history or its policy's state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from qomax_server.errors import DataLossError
from qomax_server.monitor.page import chart_data
from qomax_server.monitor.page.cache import is_rebuilding
from qomax_server.monitor.page.chart_data import LeaderInterval, TailBar
from qomax_server.monitor.page.fields import Fields, list_definition_fields
from qomax_server.monitor.page.history import EventHistory, sample_periods
from qomax_server.monitor.page.legend import ArmLegend
from qomax_server.monitor.page.policy_figures import PolicyColumn, list_state_columns
from qomax_server.monitor.page.trial_list import TrialList, load_trial_list
from qomax_server.policies.scores import TOP_SCORE_COUNT
from qomax_server.store import Store
from qomax_server.store.recovery import rebuild_study
from qomax_server.store.studies import StoredStudy, StudyNotFound
from qomax_server.study.best_trials import list_best_numbers
from qomax_server.study.journal import PolicyState
from qomax_server.time_slicing import TimeSlicer


class StudyAnalysis(NamedTuple):
    legend: ArmLegend
    """The arms that these charts have."""
    best_svg: str = ""
    share_svg: str = ""
    tail_svg: str = ""
    tail_bars: Mapping[int, TailBar] = frozendict()
    leader_intervals: Sequence[LeaderInterval] = ()
    policy_columns: Sequence[PolicyColumn] = ()
    definition_by_arm: Mapping[int, Fields] = frozendict()
    trial_list: TrialList | None = None
    """None in the placeholder that is shown until the first load has finished."""
    error: str = ""
    """The reason why the policy's state is missing, if the journal is corrupt."""


class AnalysisLoader:
    def __init__(self, linked_numbers: Iterable[int] = (), *, is_report: bool = False) -> None:
        """`linked_numbers` are trials that the trial list must include."""
        self._linked_numbers = linked_numbers
        self._is_report = is_report
        self._history = EventHistory()

    async def load(self, store: Store, stored: StoredStudy) -> StudyAnalysis:
        legend = ArmLegend(stored)
        history = self._history
        trial_count = stored.summary.next_number
        time_slicer = TimeSlicer()
        state, error = await load_policy_state(store, stored)
        best_numbers = list_best_numbers(state, TOP_SCORE_COUNT) if state else []
        await history.read_new_events(store, stored)
        linked_numbers = [*self._linked_numbers, *(best.number for best in history.best_results)]
        trial_list = await load_trial_list(
            store, stored, best_numbers, linked_numbers, is_report=self._is_report
        )
        if state:
            await history.rescan_after_void(store, stored, trial_list.top_results)
        tail_points = {}
        definition_by_arm = {}
        for arm in legend.listed_arms:
            top_scores = state.top_scores[arm] if state else []
            tail_points[arm] = chart_data.compute_tail_points(stored, arm, top_scores)
            if definition := list_definition_fields(stored.settings.arms[arm]):
                definition_by_arm[arm] = definition
            await time_slicer.yield_if_due()
        periods = await sample_periods(store, stored)
        best_svg = chart_data.render_best_chart(history.best_results, trial_count, legend)
        await time_slicer.yield_if_due()
        share_svg = chart_data.render_share_chart(periods, legend)
        await time_slicer.yield_if_due()
        tail_svg = chart_data.render_tail_chart(tail_points, legend)
        await time_slicer.yield_if_due()
        leader_intervals = chart_data.compute_leader_intervals(history.leader_events, trial_count)
        return StudyAnalysis(
            legend=legend,
            best_svg=best_svg,
            share_svg=share_svg,
            tail_svg=tail_svg,
            tail_bars=chart_data.compute_tail_bars(tail_points),
            leader_intervals=leader_intervals,
            policy_columns=list_state_columns(state.policy, legend.listed_arms) if state else (),
            definition_by_arm=definition_by_arm,
            trial_list=trial_list,
            error=error,
        )


async def load_policy_state(store: Store, stored: StoredStudy) -> tuple[PolicyState | None, str]:
    """Return the policy's state and the top scores, or else None and any error message.

    They come from the snapshot and the journal, because an SQL index on rewards would slow writes.
    """
    if is_rebuilding(stored):
        return None, ""
    try:
        latest_stored, study = await rebuild_study(store, stored.name)
    except DataLossError as error:
        return None, str(error)
    if latest_stored.id != stored.id:
        raise StudyNotFound(stored.name)  # It was deleted and recreated.
    return study.policy_state, ""
