"""Journal records: the inputs of a study's policy and samplers, from which both are rebuilt."""

from bisect import insort
from collections.abc import Sequence, Set
from typing import Self

from msgspec import Struct, field

from qomax_server.policies import FAILED_SCORE, ArmAllocation, Policy
from qomax_server.policies.base import LeaderChanges
from qomax_server.policies.scores import TOP_SCORE_COUNT, TopScores
from qomax_server.samplers.arm_sampler import ArmSampler
from qomax_server.samplers.space import Params
from qomax_server.study.settings import Settings
from qomax_server.study.trial import Trial
from qomax_server.study.trial_queue import TrialQueue


class PolicyState(Struct):
    """All state that is derived from the journal."""

    policy: Policy
    top_scores: list[TopScores]
    samplers: dict[int, ArmSampler] = field(default_factory=dict)
    """By arm, for the arms that have a search space."""
    trial_queue: TrialQueue = field(default_factory=TrialQueue)


class _Record(Struct, array_like=True, omit_defaults=True):
    def apply(self, state: PolicyState) -> LeaderChanges:
        raise NotImplementedError

    @property
    def replay_cost(self) -> int:
        """The approximate cost of `apply`, in scores."""
        return 1


class PullsStarted(_Record, tag=1):
    allocations: list[ArmAllocation]

    def apply(self, state: PolicyState) -> LeaderChanges:
        for arm, count in self.allocations:
            state.policy.start_pulls(arm, count)
        return ()


class PullsCancelled(_Record, tag=2):
    arm: int
    count: int

    def apply(self, state: PolicyState) -> LeaderChanges:
        state.policy.cancel_pulls(self.arm, self.count)
        return ()


class ScoresObserved(_Record, tag=3):
    arm: int
    trial_numbers: list[int]
    scores: list[float]
    costs: list[float]
    """The reported costs if the policy uses those, and otherwise the durations."""
    params: list[str] = field(default_factory=list)
    """Empty if no trial stores parameters."""

    @classmethod
    def from_trials(cls, trials: Sequence[Trial], settings: Settings) -> Self:
        """Build the record for closed trials of one arm. A trial with no reward is a failure."""
        sign = settings.sign
        params = [trial.params or "" for trial in trials]
        return cls(
            trials[0].arm,
            [trial.number for trial in trials],
            [FAILED_SCORE if trial.reward is None else sign * trial.reward for trial in trials],
            [trial.cost or 0.0 for trial in trials]
            if settings.uses_reported_cost
            else [trial.seconds for trial in trials],
            params if any(params) else [],
        )

    def apply(self, state: PolicyState) -> LeaderChanges:
        top_scores = state.top_scores[self.arm]
        threshold = top_scores[0][0] if len(top_scores) == TOP_SCORE_COUNT else FAILED_SCORE
        for number, score in zip(self.trial_numbers, self.scores, strict=True):
            if score >= threshold and score > FAILED_SCORE:
                insort(top_scores, (score, -number))
                if len(top_scores) > TOP_SCORE_COUNT:
                    del top_scores[0]
                    threshold = top_scores[0][0]
        if sampler := state.samplers.get(self.arm):
            for params, score in zip(self.params, self.scores, strict=False):
                sampler.observe_trial(params, score)
        if state.trial_queue.entries:
            state.trial_queue.remove_trials(self.trial_numbers)
        return state.policy.observe_scores(self.arm, self.scores, sum(self.costs))

    @property
    def replay_cost(self) -> int:
        return len(self.trial_numbers)

    def exclude_trials(self, voided_numbers: Set[int]) -> list[JournalRecord]:
        """Return equivalent records in which the voided trials are cancelled pulls."""
        if voided_numbers.isdisjoint(self.trial_numbers):
            return [self]
        params = self.params or [""] * len(self.scores)
        all_rows = list(zip(self.trial_numbers, self.scores, self.costs, params, strict=True))
        rows = [row for row in all_rows if row[0] not in voided_numbers]
        records: list[JournalRecord] = [PullsCancelled(self.arm, len(self.scores) - len(rows))]
        for number, _, _, trial_params in all_rows:
            if number in voided_numbers:
                records.append(TrialRequeued(number))
                records.append(ParamsAbandoned(self.arm, number, trial_params, is_failure=False))
        if rows:
            records.append(ScoresObserved(self.arm, *map(list, zip(*rows, strict=True))))
        return records


class ArmsAdded(_Record, tag=4):
    count: int

    def apply(self, state: PolicyState) -> LeaderChanges:
        state.top_scores += [[] for _ in range(self.count)]
        return state.policy.add_arms(self.count)


class PauseSet(_Record, tag=5):
    """Occurs only in journals that schema version 1 wrote."""

    arm: int
    paused: bool

    def apply(self, state: PolicyState) -> LeaderChanges:
        return state.policy.set_paused(self.arm, self.paused)


class BudgetSet(_Record, tag=6):
    budget: int | None

    def apply(self, state: PolicyState) -> LeaderChanges:
        return state.policy.set_budget(self.budget)


class TrialsImported(_Record, tag=7):
    """A range of trial numbers. It starts a new epoch, and the replay reads those trials' rows."""

    start: int
    stop: int

    def apply(self, state: PolicyState) -> LeaderChanges:
        return ()


class ParamsAssigned(_Record, tag=8):
    """The parameters of trials that were opened."""

    arm: int
    params: list[str]

    def apply(self, state: PolicyState) -> LeaderChanges:
        for params in self.params:
            state.samplers[self.arm].start_trial(params)
        return ()

    @property
    def replay_cost(self) -> int:
        return len(self.params)


class ProposalsQueued(_Record, tag=9):
    """The surplus proposals of a model fit, and the warm start for the next fit."""

    arm: int
    proposals: list[Params]
    model_state: list[float]

    def apply(self, state: PolicyState) -> LeaderChanges:
        state.samplers[self.arm].set_proposals(self.proposals, self.model_state)
        return ()


class ParamsAbandoned(_Record, tag=10):
    """Ends a trial for the sampler alone, as a failure or else as an untried configuration."""

    arm: int
    trial_number: int
    params: str
    is_failure: bool

    def apply(self, state: PolicyState) -> LeaderChanges:
        if sampler := state.samplers.get(self.arm):
            if self.is_failure:
                sampler.observe_provisional_failure(self.params, self.trial_number)
            else:
                sampler.cancel_trial(self.params)
        return ()


class TrialEnqueued(_Record, tag=11):
    arm: int
    params: str

    def apply(self, state: PolicyState) -> LeaderChanges:
        state.trial_queue.add_entry(self.arm, self.params)
        return ()


class TrialDequeued(_Record, tag=12):
    entry_id: int
    trial_number: int

    def apply(self, state: PolicyState) -> LeaderChanges:
        state.trial_queue.start_entry(self.entry_id, self.trial_number)
        return ()


class ArmsSuspended(_Record, tag=13):
    """Hides arms from the policy or shows them again: for a pause, an outage or exhaustion."""

    suspended_arms: list[int]
    resumed_arms: list[int]

    def apply(self, state: PolicyState) -> LeaderChanges:
        return state.policy.update_active_arms(self.suspended_arms, self.resumed_arms)


class SpaceChanged(_Record, tag=14):
    """It starts a new epoch, whose replay projects all results onto the arm's current space."""

    arm: int

    def apply(self, state: PolicyState) -> LeaderChanges:
        if sampler := state.samplers.get(self.arm):
            sampler.set_proposals([], [])  # They belong to the previous space.
        return ()


class TrialRequeued(_Record, tag=15):
    """An enqueued trial ended with no result."""

    trial_number: int

    def apply(self, state: PolicyState) -> LeaderChanges:
        state.trial_queue.requeue_trial(self.trial_number)
        return ()


class FailuresDiscarded(_Record, tag=16):
    """An outage caused these failures, so the samplers must forget them."""

    failures: list[tuple[int, int]]
    """Pairs of an arm and a trial number."""

    def apply(self, state: PolicyState) -> LeaderChanges:
        for arm, trial_number in self.failures:
            state.samplers[arm].discard_failure(trial_number)
        return ()


class FailureRetracted(_Record, tag=17):
    """Undoes a sampler's failure: its trial was voided by a user, or resumed after an expiry."""

    arm: int
    trial_number: int
    params: str

    def apply(self, state: PolicyState) -> LeaderChanges:
        if sampler := state.samplers.get(self.arm):
            sampler.retract_failure(self.params, self.trial_number)
        return ()


class CostEnabled(_Record, tag=18):
    """Whether the time or cost limit is now closer than the budget."""

    is_enabled: bool

    def apply(self, state: PolicyState) -> LeaderChanges:
        state.policy.set_cost_enabled(self.is_enabled)
        return ()


type JournalRecord = (
    PullsStarted
    | PullsCancelled
    | ScoresObserved
    | ArmsAdded
    | PauseSet
    | BudgetSet
    | TrialsImported
    | ParamsAssigned
    | ProposalsQueued
    | ParamsAbandoned
    | TrialEnqueued
    | TrialDequeued
    | ArmsSuspended
    | SpaceChanged
    | TrialRequeued
    | FailuresDiscarded
    | FailureRetracted
    | CostEnabled
)
