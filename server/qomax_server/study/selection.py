"""Select the arms of new trials: outage probes, then enqueued trials, then the policy's choices."""

import math
from collections import Counter
from collections.abc import Set
from typing import NamedTuple

from qomax_server.policies import ArmAllocation
from qomax_server.study import limits
from qomax_server.study.costs import CostReservation
from qomax_server.study.exhaustion import count_useful_trials
from qomax_server.study.journal import ArmsSuspended, PullsStarted, TrialDequeued
from qomax_server.study.outage_detection import has_alternative_arm
from qomax_server.study.outages import Outage
from qomax_server.study.prefetch import limit_prefetch_count
from qomax_server.study.transaction import StudyTransaction


class Selection(NamedTuple):
    arms: list[int]
    """The arm of each new trial."""
    params_by_index: dict[int, str]
    """The parameters of the new trials that must not be sampled."""


class ArmSelector:
    """Starts the pulls of one call."""

    def __init__(self, transaction: StudyTransaction, subset: Set[int] | None) -> None:
        """`subset` has the arms that the worker can run. None means all."""
        self._transaction = transaction
        self._summary = summary = transaction.study.summary
        self._state = transaction.study.policy_state
        self._subset = subset
        self._selection = Selection([], {})
        max_cost = transaction.study.settings.max_cost
        self._reservation = None if max_cost is None else CostReservation(summary, max_cost)
        self._failing_arms: set[int] = set()
        if (outages := summary.outage_state.outages) and has_alternative_arm(transaction):
            self._failing_arms = {outage.arm for outage in outages if outage.arm is not None}

    def has_capacity(self) -> bool:
        """Return whether the cost limit allows a trial, and the worker has an available arm."""
        if self._reservation and self._reservation.is_exhausted:
            return False
        if not any(map(self.is_arm_available, self._subset or range(len(self._summary.arms)))):
            return False
        is_shared = self._subset and self._summary.open_trial_count
        if is_shared and self._state.samplers and not self._failing_arms:
            # Repeats of exhausted arms must not use the budget of workers that have other arms.
            self._sync_active_arms()
            return bool(self._list_active_arms())
        return True

    def is_arm_available(self, arm: int) -> bool:
        return (self._subset is None or arm in self._subset) and self._summary.is_arm_enabled(arm)

    def find_outage(self, worker: str) -> Outage | None:
        """Return the outage that limits `worker` to probes: of its host, the study or its arms."""
        outage_state = self._summary.outage_state
        if outage := outage_state.find_worker_outage(worker):
            return outage
        if self._failing_arms and self._failing_arms.issuperset(arms := self._list_arms()):
            return outage_state.find_outage(arm=arms[0])
        return None

    def select_arms(self, count: int, *, is_prefetch: bool) -> Selection:
        """Start 1 to `count` pulls. Requires `has_capacity`, and no result from `find_outage`."""
        state = self._state
        arms = self._selection.arms
        if state.samplers and count > 1:
            max_bytes = max(sampler.max_params_bytes for sampler in state.samplers.values())
            count = min(count, limits.MAX_PARAMS_BYTES_PER_CALL // max_bytes)
        if is_prefetch and count > 1:
            self._sync_active_arms()
            count = limit_prefetch_count(self._transaction, count) if self._can_run_all() else 1
            if count > 1 and not self._summary.open_trial_count:
                return self._select_sequence(count)
        if self._failing_arms:
            self._add_arm_probes(count)
        if state.trial_queue.entries:
            self._add_enqueued_trials(count)
        while self._can_add_trial(count):
            remaining_count = 1 if self._reservation else count - len(arms)
            self._start_pulls(self._select_from_policy(remaining_count))
        return self._selection

    def select_probe(self, outage: Outage) -> Selection:
        """Start one pull for `outage`. Even probes use an arm that has succeeded."""
        totals = self._summary.arms
        arms = self._list_arms()
        rotation, is_odd = divmod(outage.probe_count, 2)
        if successful_arms := [arm for arm in arms if totals[arm].completed]:
            arms = arms if is_odd else successful_arms
        else:
            rotation = outage.probe_count
        self._add_probe(outage, arms[(outage.first_probe_number + rotation) % len(arms)])
        return self._selection

    def _list_arms(self) -> list[int]:
        return list(filter(self.is_arm_available, range(len(self._summary.arms))))

    def _list_active_arms(self) -> list[int]:
        """Return the worker's arms in the policy's order. Requires `_sync_active_arms`."""
        assert self._subset is not None
        return list(filter(self._subset.__contains__, self._state.policy.active_arms))

    def _can_add_trial(self, count: int) -> bool:
        is_exhausted = self._reservation and self._reservation.is_exhausted
        return len(self._selection.arms) < count and not is_exhausted

    def _start_pulls(self, allocations: list[ArmAllocation]) -> None:
        """With a cost limit, `allocations` must be a single pull."""
        self._transaction.apply_record(PullsStarted(allocations))
        for arm, pull_count in allocations:
            self._selection.arms.extend([arm] * pull_count)
            if self._reservation:
                self._reservation.reserve_trial(arm)

    def _add_arm_probes(self, count: int) -> None:
        summary = self._summary
        for outage in summary.outage_state.outages:
            if (
                (arm := outage.arm) is not None
                and self._can_add_trial(count)
                and self.is_arm_available(arm)
                and summary.arms[arm].open_probe_number is None
                and outage.is_arm_probe_due(summary.next_number)
            ):
                number = summary.next_number + len(self._selection.arms)
                self._transaction.mark_arm_probe(arm, number)
                self._add_probe(outage, arm)

    def _add_probe(self, outage: Outage, arm: int) -> None:
        """Even probes repeat the arm's best configuration, which rules out a failing region."""
        sampler = self._state.samplers.get(arm)
        if sampler and not outage.probe_count % 2 and (best := sampler.find_best_configuration()):
            arm_definition = self._transaction.study.settings.arms[arm]
            [params] = arm_definition.encode_trial_params(sampler.space, [best])
            self._selection.params_by_index[len(self._selection.arms)] = params
        outage.probe_count += 1
        outage.last_probe_time = self._transaction.now
        outage.last_probe_number = self._summary.next_number
        self._start_pulls([(arm, 1)])

    def _add_enqueued_trials(self, count: int) -> None:
        for entry_id, entry in self._state.trial_queue.entries.items():
            if not self._can_add_trial(count):
                break
            is_runnable = self.is_arm_available(entry.arm) and entry.arm not in self._failing_arms
            if is_runnable and not entry.is_running:
                index = len(self._selection.arms)
                self._start_pulls([(entry.arm, 1)])
                number = self._summary.next_number + index
                self._transaction.apply_record(TrialDequeued(entry_id, number))
                self._selection.params_by_index[index] = entry.params

    def _can_run_all(self) -> bool:
        active_arms = self._state.policy.active_arms
        return self._subset is None or all(map(self._subset.__contains__, active_arms))

    def _select_sequence(self, count: int) -> Selection:
        arms = self._state.policy.select_sequence(count)
        self._transaction.apply_record(PullsStarted(list(Counter(arms).items())))
        return Selection(arms, {})

    def _select_from_policy(self, count: int) -> list[ArmAllocation]:
        state = self._state
        capacity_by_arm = self._sync_active_arms()
        if self._can_run_all():
            allocations = state.policy.select_arms(count)
        else:
            # If the worker's arms are all exhausted, they are inactive, and repeat configurations.
            arms = self._list_active_arms() or [
                arm for arm in self._list_arms() if arm not in self._failing_arms
            ]
            allocations = state.policy.select_from_subset(count, arms, state.top_scores)
        if capacity_by_arm:
            return [(arm, min(n, capacity_by_arm.get(arm, n))) for arm, n in allocations]
        return allocations

    def _sync_active_arms(self) -> dict[int, int]:
        """Hide from the policy the disabled, failing and exhausted arms.

        Returns:
            The number of trials that the policy must not exceed, for the arms that have a limit.
        """
        summary = self._summary
        state = self._state
        has_exhaustible_arm = self._transaction.study.settings.has_exhaustible_arm
        if not (has_exhaustible_arm or summary.outage_state.outages or summary.has_hidden_arms):
            return {}
        offered_arms = summary.offered_arms or range(len(summary.arms))
        arms = set(filter(summary.is_arm_enabled, offered_arms)) - self._failing_arms
        count_by_arm = count_useful_trials(
            self._transaction.study, arms, Counter(self._selection.arms)
        )
        expected_arms = {arm for arm in arms if count_by_arm.get(arm, 1) > 0}
        if (active_arms := set(state.policy.active_arms)) != expected_arms:
            self._transaction.apply_record(
                ArmsSuspended(
                    sorted(active_arms - expected_arms), sorted(expected_arms - active_arms)
                )
            )
        self._transaction.confirm_hidden_arms(has_exhausted_arms=expected_arms != arms)
        return {arm: int(count) for arm, count in count_by_arm.items() if 0 < count < math.inf}
