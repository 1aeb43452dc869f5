"""One transaction on one study: the only writer of its summary, trial states and events.

`CommitBuilder` and `TrialWriter` implement its study-wide and its per-trial operations.
"""

from collections.abc import Collection, Mapping, Sequence, Set

from msgspec import Struct

from qomax_server.study.journal import TrialsImported
from qomax_server.study.state import StudyState
from qomax_server.study.summary import ArmTotals
from qomax_server.study.trial import Trial
from qomax_server.study.trial_writer import TrialWriter
from qomax_server.study.write_set import WriteSet


class ReadSet(Struct, frozen=True, gc=False):
    """The rows that must be loaded before a command runs."""

    trial_numbers: Collection[int] = ()
    idempotency_keys: Collection[str] = ()
    needs_deadlines: bool = False
    """Whether the trials' deadlines must be current. Those of an idempotency key always are."""


class Command[T](Struct, frozen=True):
    """An operation on a study. `apply` raises `RequestError` before any change, or not at all."""

    @property
    def read_set(self) -> ReadSet:
        return ReadSet()

    @property
    def max_new_trial_count(self) -> int:
        return 0

    def apply(self, transaction: StudyTransaction) -> T:
        raise NotImplementedError


class StudyTransaction(TrialWriter):
    def __init__(
        self,
        study: StudyState,
        now: float,
        trials: dict[int, Trial],
        idempotency_keys: dict[str, range],
    ) -> None:
        super().__init__(study, now, trials)
        self.idempotency_keys = idempotency_keys
        """The trial numbers that were assigned to each key."""
        self._new_keys: dict[str, range] = {}
        self._staged_trials: list[Trial] = []

    def offer_arms(self, subset: Set[int] | None) -> None:
        """Record the arms that a worker can run, and end the suspensions that are over."""
        summary = self.study.summary
        if subset is not None and summary.first_trial_time is None and not summary.next_number:
            summary.offered_arms = summary.offered_arms or set()
        if (offered_arms := summary.offered_arms) is not None:
            summary.offered_arms = None if subset is None else offered_arms.union(subset)
            summary.has_hidden_arms = True
            self._summary_dirty |= summary.offered_arms != offered_arms
        for arm, (start, end) in list(summary.suspension_by_arm.items()):
            if not start <= self.now < end:  # It also ends if the clock is set back.
                del summary.suspension_by_arm[arm]
                self._summary_dirty = True

    def suspend_arm(self, arm: int, seconds: float) -> None:
        summary = self.study.summary
        _, end = summary.suspension_by_arm.get(arm, (0, 0))
        summary.suspension_by_arm[arm] = self.now, max(end, self.now + seconds)
        summary.has_hidden_arms = True

    def end_suspension(self, arm: int) -> None:
        self._summary_dirty |= self.study.summary.suspension_by_arm.pop(arm, None) is not None

    def confirm_hidden_arms(self, *, has_exhausted_arms: bool) -> None:
        """Record that the policy's active arms omit the unoffered, suspended and exhausted arms."""
        summary = self.study.summary
        is_restricted = summary.offered_arms is not None or bool(summary.suspension_by_arm)
        summary.has_hidden_arms = is_restricted or has_exhausted_arms

    def set_paused_flags(self, paused_arms: Set[int], resumed_arms: Set[int]) -> None:
        for arm in paused_arms | resumed_arms:
            self._edit_totals(arm).paused = arm in paused_arms

    def mark_arm_probe(self, arm: int, trial_number: int) -> None:
        self._edit_totals(arm).open_probe_number = trial_number

    def save_idempotency_key(self, key: str, trial_numbers: range) -> None:
        self.idempotency_keys[key] = self._new_keys[key] = trial_numbers

    def begin_import(self) -> int:
        """Return a new import generation, which invalidates any import in progress."""
        self._summary_dirty = True
        self.study.summary.import_generation += 1
        self.study.summary.import_start_time = self.now
        return self.study.summary.import_generation

    def stage_trials(self, trials: Sequence[Trial]) -> None:
        """Insert imported trials, which stay invisible until `publish_import`."""
        self._staged_trials += trials

    def publish_import(
        self, trial_numbers: range, totals_by_arm: Mapping[int, ArmTotals], max_text_length: int
    ) -> None:
        summary = self.study.summary
        for arm, totals in totals_by_arm.items():
            arm_totals = self._edit_totals(arm)
            arm_totals.completed += totals.completed
            arm_totals.failed += totals.failed
            arm_totals.seconds += totals.seconds
            arm_totals.cost += totals.cost
            arm_totals.cost_count += totals.cost_count
        summary.max_text_length = max(summary.max_text_length, max_text_length)
        summary.import_ranges.append((trial_numbers.start, trial_numbers.stop))
        self.apply_record(TrialsImported(trial_numbers.start, trial_numbers.stop))

    def refresh_stale_summary(self) -> None:
        """Update the bests and the leader after a rebuild. `trials` must contain the best trial."""
        best_number = self.study.find_best_trial_number()
        self._refresh_bests(None if best_number is None else self.trials[best_number])

    def prepare_commit(self) -> WriteSet:
        """End the transaction, and return what the store must write."""
        self._update_trial_cache()
        return WriteSet(
            time=self.now,
            removed_numbers=range(self._first_new_number, self._initial_next_number),
            opened_trials=self._opened_trials,
            staged_trials=self._staged_trials,
            leased_trials=[*self._leased_trials.values()],
            sampled_trials=self._sampled_trials,
            closed_trials=[*self._closed_trials.values()],
            voided_numbers=self._voided_numbers,
            idempotency_keys=self._new_keys,
            commit=self._build_commit(),
        )
