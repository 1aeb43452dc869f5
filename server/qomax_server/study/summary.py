"""A study's totals. Every commit stores them, so a status query needs no policy."""

from msgspec import Struct, field

from qomax_server.policies import FAILED_SCORE
from qomax_server.study.limits import MAX_TRIALS_PER_STUDY
from qomax_server.study.outages import OutageState
from qomax_server.study.settings import Settings
from qomax_server.study.stopping import FinishReason
from qomax_server.study.trial import Trial, TrialState


class ArmTotals(Struct, array_like=True, gc=False):
    """`open`, `completed` and `failed` count current states. The other counts only increase."""

    open: int = 0
    completed: int = 0
    failed: int = 0
    opened: int = 0
    released: int = 0
    expired: int = 0
    voided: int = 0
    voided_completed: int = 0
    voided_failed: int = 0
    seconds: float = 0
    best_score: float | None = None
    paused: bool = False
    consecutive_expiry_count: int = 0
    next_number_at_expiry: int = 0
    open_probe_number: int | None = None
    """The open trial that probes an outage of this arm."""
    cost: float = 0
    cost_count: int = 0
    """The number of completed trials that have a cost. Failures would lower the mean cost."""

    @property
    def has_reported_cost(self) -> bool:
        return bool(self.cost or self.cost_count)

    def add_result(self, trial: Trial) -> None:
        if trial.state == "completed":
            self.completed += 1
        else:
            self.failed += 1
        self.seconds += trial.seconds
        if trial.cost is not None:
            self.cost += trial.cost
            self.cost_count += trial.state == "completed"

    def count_transitions(self) -> dict[TrialState, int]:
        """Return the cumulative number of transitions into each state."""
        return {
            "open": self.opened,
            "completed": self.completed + self.voided_completed,
            "failed": self.failed + self.voided_failed,
            "released": self.released,
            "expired": self.expired,
            "voided": self.voided,
        }


class Summary(Struct, kw_only=True):
    """Only `StudyTransaction` modifies this, except for `outage_state`."""

    arms: list[ArmTotals]
    next_number: int = 0
    open_trial_count: int = 0
    budget_used: int = 0
    best_score: float = FAILED_SCORE
    best_trial_id: str = ""
    event_count: int = 0
    finished_event_emitted: bool = False
    import_ranges: list[tuple[int, int]] = field(default_factory=list)
    """The start and stop trial number of each published import."""
    import_generation: int = 0
    """Incremented when an import begins or is cancelled, which invalidates any in progress."""
    import_start_time: float = 0
    max_text_length: int = 0
    """The most characters of variable-length text in one trial."""
    epoch: int = 0
    """Incremented by a void or an import, which invalidates every copy of the policy state."""
    is_stale: bool = False
    """Whether the best scores and the policy's stats predate the current epoch."""
    outage_state: OutageState = field(default_factory=OutageState)
    first_trial_time: float | None = None
    cost_used: float = 0
    """The reported cost of all but imported trials. A void does not refund it."""
    budget_used_at_best: int = 0
    latched_limit: FinishReason | None = None
    """A reached limit that the totals alone would not show: it needs a clock, or can be undone."""
    is_cost_enabled: bool = True
    offered_arms: set[int] | None = None
    """The union of all workers' arm subsets, or None once a worker has offered every arm."""
    suspension_by_arm: dict[int, tuple[float, float]] = field(default_factory=dict)
    """The start and end time of each `retry_after_seconds` that is in effect."""
    has_hidden_arms: bool = False
    """Whether `offered_arms`, `suspension_by_arm` or an exhausted space hides an arm from the
    policy, or did at the last selection."""
    settings_version: int = 0
    """Incremented by each change of the settings."""
    arm_table_version: int = 0
    """Incremented when the values of all arms are stored apart from the summary. 0 means never."""
    changed_arms: set[int] = field(default_factory=set)
    """The arms whose totals or QoMax may differ from those in the arm table."""

    @property
    def stale_result_count(self) -> int:
        """The number of results since the best one, except failures that may be an outage."""
        held_count = len(self.outage_state.held_failures)
        return max(0, self.budget_used - self.budget_used_at_best - held_count)

    @property
    def first_staged_number(self) -> int:
        """The lowest trial number that an unpublished import can have."""
        return self.import_ranges[-1][1] if self.import_ranges else MAX_TRIALS_PER_STUDY

    def is_arm_enabled(self, arm: int) -> bool:
        return (
            not self.arms[arm].paused
            and arm not in self.suspension_by_arm
            and (self.offered_arms is None or arm in self.offered_arms)
        )

    def get_page_size(self) -> int:
        """Return a number of trials whose text is certain to fit in one page."""
        return max(1, min(1000, 2**21 // (self.max_text_length + 1)))

    def list_number_ranges(self) -> list[range]:
        """Return the numbers of all trials, imported ones first."""
        bounds = (*self.import_ranges, (0, self.next_number))
        return [range(start, stop) for start, stop in bounds if start < stop]

    def is_finished(self, settings: Settings) -> bool:
        return self.get_finish_reason(settings) is not None

    def get_finish_reason(self, settings: Settings) -> FinishReason | None:
        if self.latched_limit:
            return self.latched_limit
        if settings.target is not None and self.best_score >= settings.target * settings.sign:
            return "target"
        if settings.budget is not None and self.budget_used >= settings.budget:
            return "budget"
        if settings.max_cost is not None and self.compute_remaining_cost(settings.max_cost) <= 0:
            return "max_cost"
        return None

    def compute_remaining_cost(self, max_cost: float) -> float:
        # The tolerance lets ten costs of 0.1 reach a limit of 1.
        return max_cost * (1 - 1e-9) - self.cost_used

    def get_deadline(self, settings: Settings) -> float | None:
        """Return the time at which `max_seconds` will finish the study, unless it is finished."""
        if settings.max_seconds is None or self.first_trial_time is None:
            return None
        return None if self.is_finished(settings) else self.first_trial_time + settings.max_seconds
