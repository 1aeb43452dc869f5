"""Distinguish failures of an arm from outages of an arm, a host or the study.

A failure is held back from the policy until its arm and its host succeed again, which confirms it.
If a run of failures first becomes too unlikely, an outage begins: its failures are voided, as is
every further one in its scope, until a success in that scope ends it.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from qomax_server.study.journal import ArmsSuspended, ParamsAbandoned
from qomax_server.study.outage_detection import (
    MAX_REASON_LENGTH,
    detect_outages,
    discard_sampled_failures,
    estimate_failure_rate,
)
from qomax_server.study.outages import MIN_RUN_LENGTH, FailureRun, HeldFailure, Outage, parse_host
from qomax_server.study.transaction import StudyTransaction
from qomax_server.study.trial import Trial

MAX_HELD_FAILURES = 256
MAX_TRACKED_HOSTS = 256
MIN_IDLE_HOST_SUCCESSES = 8
"""A host is idle after this many successes without its failures, plus two per open trial."""
HOST_OUTAGE_TIMEOUT_SECONDS = 3600


def classify_results(
    transaction: StudyTransaction, trials: Sequence[Trial], expected_numbers: Collection[int]
) -> Sequence[Trial]:
    """Return the results that the policy must observe now: of `trials`, and confirmed failures.

    A failure in `expected_numbers` is a deliberate outcome, and counts as a success here.
    """
    state = transaction.study.summary.outage_state
    failures = [t for t in trials if t.state == "failed" and t.number not in expected_numbers]
    if not failures and state.is_clear:
        return trials
    failed_numbers = {trial.number for trial in failures}
    successes = [trial for trial in trials if trial.number not in failed_numbers]
    checked_trials = _record_failures(transaction, failures)
    if successes:
        _record_successes(transaction, successes)
    if checked_trials:
        detect_outages(transaction, checked_trials)

    # Confirmed failures keep their position among the results of this call.
    confirmed = {failure.number: _build_trial(failure) for failure in _pop_confirmed(transaction)}
    results = [confirmed.pop(t.number, None) if t.number in failed_numbers else t for t in trials]
    return [*confirmed.values(), *filter(None, results)]


def _record_failures(transaction: StudyTransaction, trials: Sequence[Trial]) -> list[Trial]:
    """Extend the runs, and void or hold each failure. Return those that may open an outage."""
    if not trials:
        return []
    summary = transaction.study.summary
    state = summary.outage_state
    unconfirmed_counts = Counter([f.arm for f in state.held_failures] + [t.arm for t in trials])
    surprisal_by_arm = {
        arm: -math.log(estimate_failure_rate(summary.arms[arm], unconfirmed_count))
        for arm, unconfirmed_count in unconfirmed_counts.items()
    }

    checked_trials = []
    outage_by_scope = {(outage.arm, outage.host): outage for outage in state.outages}
    for trial in trials:
        host = parse_host(trial.worker)
        surprisal = surprisal_by_arm[trial.arm]
        has_succeeded = summary.arms[trial.arm].completed > 0
        _extend_run(transaction, state.run_by_host, host, trial.number, surprisal)
        if not (outage := outage_by_scope.get((None, host))):
            checked_trials.append(trial)
            _extend_run(transaction, state.study_run_by_arm, trial.arm, trial.number, surprisal)
            outage = outage_by_scope.get((None, None)) or outage_by_scope.get((trial.arm, None))
        elif study_outage := outage_by_scope.get((None, None)):
            _record_outage_failure(transaction, study_outage, trial)
        if outage:
            _record_outage_failure(transaction, outage, trial)
            transaction.void_unobserved_failure(trial.arm, trial.number, trial.params)
            continue
        state.held_failures.append(
            HeldFailure(
                trial.number,
                trial.arm,
                host,
                trial.seconds,
                state.success_count,
                has_succeeded,
                cost=trial.cost,
            )
        )
        if trial.params:  # The sampler must avoid a failing region without waiting.
            transaction.apply_record(ParamsAbandoned(trial.arm, trial.number, trial.params, True))
    for host in list(state.run_by_host)[:-MAX_TRACKED_HOSTS]:
        del state.run_by_host[host]
    return checked_trials


def _extend_run[K](
    transaction: StudyTransaction, runs: dict[K, FailureRun], key: K, number: int, surprisal: float
) -> None:
    position = transaction.study.summary.outage_state.success_count
    run = runs[key] = runs.pop(key, FailureRun(number, position))  # Moves it to the end.
    run.last_position = position
    run.length += 1
    run.surprisal += surprisal


def _record_outage_failure(transaction: StudyTransaction, outage: Outage, trial: Trial) -> None:
    outage.reason = trial.reason[:MAX_REASON_LENGTH]
    outage.failure_count += 1
    outage.last_failure_time = transaction.now
    if trial.number >= outage.first_probe_number and not outage.has_failed_probe:
        outage.has_failed_probe = True
        discard_sampled_failures(transaction, outage)


def _record_successes(transaction: StudyTransaction, trials: Sequence[Trial]) -> None:
    """End the runs. Only a trial opened after a failure confirms it or ends its outage."""
    state = transaction.study.summary.outage_state
    trials = sorted(trials, key=lambda trial: trial.number)
    last_number_by_arm = {trial.arm: trial.number for trial in trials}
    last_number_by_host = {parse_host(trial.worker): trial.number for trial in trials}
    state.success_count += len(trials)
    state.study_run_by_arm.clear()
    for host in last_number_by_host:
        state.run_by_host.pop(host, None)
    for run in state.run_by_host.values():
        run.has_later_success |= trials[-1].number > run.first_number
    for failure in state.held_failures:
        failure.awaits_arm_success &= last_number_by_arm.get(failure.arm, -1) < failure.number
        failure.awaits_host_success &= last_number_by_host.get(failure.host, -1) < failure.number
    outages = state.outages
    state.outages = []
    recovered_arms = []
    for outage in outages:
        if outage.arm is not None:
            last_number = last_number_by_arm.get(outage.arm, -1)
        elif outage.host is not None:
            last_number = last_number_by_host.get(outage.host, -1)
        else:
            last_number = trials[-1].number
            if outage.has_failed_probe:
                state.min_study_run_length = MIN_RUN_LENGTH
            elif last_number >= outage.first_probe_number:
                state.min_study_run_length *= 2
        idle_seconds = 0 if outage.host is None else transaction.now - outage.last_failure_time
        if last_number >= outage.first_failure_number or idle_seconds > HOST_OUTAGE_TIMEOUT_SECONDS:
            transaction.emit_outage_event("recovery", outage)
            if outage.arm is not None and not transaction.study.summary.arms[outage.arm].paused:
                recovered_arms.append(outage.arm)
        else:
            state.outages.append(outage)
    if recovered_arms:
        transaction.apply_record(ArmsSuspended([], recovered_arms))


def _pop_confirmed(transaction: StudyTransaction) -> list[HeldFailure]:
    summary = transaction.study.summary
    state = summary.outage_state
    idle_position = state.success_count - MIN_IDLE_HOST_SUCCESSES - 2 * summary.open_trial_count
    confirmed: list[HeldFailure] = []
    remaining: list[HeldFailure] = []
    for failure in state.held_failures:
        host_run = state.run_by_host.get(failure.host)
        if (host_run.last_position if host_run else failure.position) <= idle_position:
            failure.awaits_host_success = False
        is_confirmed = not (failure.awaits_arm_success or failure.awaits_host_success)
        (confirmed if is_confirmed else remaining).append(failure)
    overflow_count = max(0, len(remaining) - MAX_HELD_FAILURES)
    state.held_failures = remaining[overflow_count:]
    return confirmed + remaining[:overflow_count]


def _build_trial(failure: HeldFailure) -> Trial:
    """Return the fields that the policy reads. The sampler has already seen the parameters."""
    return Trial(
        number=failure.number,
        id="",
        arm=failure.arm,
        seed=None,
        started=0,
        deadline=None,
        lease_seconds=0,
        state="failed",
        finished=failure.seconds,
        cost=failure.cost,
    )
