"""Open an outage when a run of failures or of expired leases is too unlikely."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set

from qomax_server.study.journal import FailuresDiscarded
from qomax_server.study.outages import MIN_RUN_LENGTH, FailureRun, Outage, parse_host
from qomax_server.study.summary import ArmTotals
from qomax_server.study.transaction import StudyTransaction
from qomax_server.study.trial import Trial

MIN_SURPRISAL = -math.log(1e-3)
"""A run is an outage if its probability is below 0.001."""
MAX_CONSECUTIVE_EXPIRIES = 3
MAX_REASON_LENGTH = 500
FAILING_ARM_RESULT_COUNT = 3
"""An arm with this many failures and no success is no alternative to an arm in an outage."""


def detect_outages(transaction: StudyTransaction, trials: Sequence[Trial]) -> None:
    """Open an outage if the study, or the arm or host of a failure, has an unlikely run."""
    summary = transaction.study.summary
    state = summary.outage_state
    if state.find_outage():
        return
    runs = state.study_run_by_arm
    successful_arm_runs = {arm: run for arm, run in runs.items() if summary.arms[arm].completed}
    if _is_study_run_unlikely(transaction, runs, state.min_study_run_length) or (
        _is_study_run_unlikely(transaction, successful_arm_runs, MIN_RUN_LENGTH)
    ):
        length = sum(run.length for run in runs.values())
        outage = _create_outage(transaction, None, None, trials[-1].reason, length)
        _open_outages(transaction, [outage])
        if not summary.best_trial_id:
            discard_sampled_failures(transaction, outage)
        return

    arm_outages = _find_arm_outages(transaction, trials)
    _open_outages(transaction, arm_outages)
    arms = {outage.arm for outage in arm_outages}
    reason_by_host = {parse_host(t.worker): t.reason for t in trials if t.arm not in arms}
    host_outages = [
        _create_outage(transaction, None, host, reason, run.length)
        for host, reason in reason_by_host.items()
        if (run := state.run_by_host.get(host))
        and run.length >= MIN_RUN_LENGTH
        and run.surprisal >= MIN_SURPRISAL
        and run.has_later_success
    ]
    _open_outages(transaction, host_outages)


def open_expiry_outages(transaction: StudyTransaction, arms: Set[int]) -> None:
    """Open an outage for each of `arms` whose leases keep expiring: it may crash its workers."""
    summary = transaction.study.summary
    outages = [
        _create_outage(transaction, arm, None, "the lease expired", expiry_count)
        for arm in sorted(arms - {outage.arm for outage in summary.outage_state.outages})
        if (expiry_count := summary.arms[arm].consecutive_expiry_count) > MAX_CONSECUTIVE_EXPIRIES
    ]
    _open_outages(transaction, outages)


def has_alternative_arm(transaction: StudyTransaction, excluded_arm: int | None = None) -> bool:
    """Return whether an arm other than `excluded_arm` is unpaused and may give rewards."""
    return any(arm != excluded_arm for arm in _iterate_usable_arms(transaction))


def estimate_failure_rate(totals: ArmTotals, unconfirmed_count: int) -> float:
    """Apply Laplace's rule of succession to the arm's confirmed results."""
    failure_count = totals.failed - unconfirmed_count
    return (failure_count + 1) / (totals.completed + failure_count + 2)


def discard_sampled_failures(transaction: StudyTransaction, outage: Outage) -> None:
    """Remove the outage's first failures from the samplers: their parameters were not the cause."""
    if outage.sampled_failures:
        transaction.apply_record(FailuresDiscarded(outage.sampled_failures))
        outage.sampled_failures = []


def _iterate_usable_arms(transaction: StudyTransaction) -> Iterator[int]:
    summary = transaction.study.summary
    outage_arms = {outage.arm for outage in summary.outage_state.outages}
    held_counts = Counter(failure.arm for failure in summary.outage_state.held_failures)
    for arm, totals in enumerate(summary.arms):
        is_failing = totals.failed - held_counts[arm] >= FAILING_ARM_RESULT_COUNT
        if (
            summary.is_arm_enabled(arm)
            and arm not in outage_arms
            and (totals.completed or not is_failing)
        ):
            yield arm


def _find_arm_outages(transaction: StudyTransaction, trials: Sequence[Trial]) -> list[Outage]:
    """Return outages for the arms with unlikely runs, as long as another arm remains usable."""
    summary = transaction.study.summary
    state = summary.outage_state
    lengths = Counter(failure.arm for failure in state.held_failures if failure.awaits_arm_success)
    reason_by_arm = {
        arm: reason
        for arm, reason in {trial.arm: trial.reason for trial in trials}.items()
        if _is_arm_run_unlikely(summary.arms[arm], lengths[arm])
    }
    if not reason_by_arm:
        return []
    outage_arms = {outage.arm for outage in state.outages}
    usable_arms = set(_iterate_usable_arms(transaction))
    outages = []
    for arm, reason in reason_by_arm.items():
        if arm not in outage_arms and len(usable_arms) > (arm in usable_arms):
            usable_arms.discard(arm)
            outages.append(_create_outage(transaction, arm, None, reason, lengths[arm]))
    return outages


def _is_arm_run_unlikely(totals: ArmTotals, length: int) -> bool:
    """Apply the Chernoff bound. Open trials count as successes, because failures return sooner."""
    if length < MIN_RUN_LENGTH:
        return False
    rate = estimate_failure_rate(totals, length)
    run_rate = length / (length + totals.open)
    surprisal = length * math.log(run_rate / rate)
    if totals.open:
        surprisal += totals.open * math.log((1 - run_rate) / (1 - rate))
    return run_rate > rate and surprisal >= MIN_SURPRISAL


def _is_study_run_unlikely(
    transaction: StudyTransaction, runs: Mapping[int, FailureRun], min_length: int
) -> bool:
    """Return whether an outage of a single arm cannot explain the run, or cannot be bypassed."""
    summary = transaction.study.summary
    if sum(run.length for run in runs.values()) < min_length:
        return False
    top_arm = max(runs, key=lambda arm: runs[arm].surprisal)
    surprisal = sum(run.surprisal for run in runs.values())
    return (
        not summary.best_trial_id
        or surprisal - runs[top_arm].surprisal >= MIN_SURPRISAL
        or (surprisal >= MIN_SURPRISAL and not has_alternative_arm(transaction, top_arm))
    )


def _create_outage(
    transaction: StudyTransaction, arm: int | None, host: str | None, reason: str, length: int
) -> Outage:
    summary = transaction.study.summary
    return Outage(
        arm=arm,
        host=host,
        started=transaction.now,
        first_failure_number=summary.next_number,
        first_probe_number=summary.next_number,
        reason=reason[:MAX_REASON_LENGTH],
        failure_count=length,
        last_failure_time=transaction.now,
        last_probe_time=transaction.now,
        last_probe_number=summary.next_number,
    )


def _open_outages(transaction: StudyTransaction, outages: Sequence[Outage]) -> None:
    """Add `outages`, and void the held failures in their scopes in a single pass."""
    if not outages:
        return
    state = transaction.study.summary.outage_state
    state.outages += outages
    for new_outage in outages:
        transaction.emit_outage_event("outage", new_outage)
    outage_by_scope = {(outage.arm, outage.host): outage for outage in outages}
    held_failures = state.held_failures
    state.held_failures = []
    for failure in held_failures:
        outage = outage_by_scope.get((failure.arm, None)) if failure.awaits_arm_success else None
        if not outage and failure.awaits_host_success:
            outage = outage_by_scope.get((None, failure.host)) or outage_by_scope.get((None, None))
        if outage:
            transaction.void_unobserved_failure(failure.arm, failure.number)
            outage.first_failure_number = min(outage.first_failure_number, failure.number)
            if failure.arm in transaction.study.policy_state.samplers:
                outage.sampled_failures.append((failure.arm, failure.number))
        else:
            state.held_failures.append(failure)
