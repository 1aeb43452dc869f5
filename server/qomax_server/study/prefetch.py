"""Decide how many trials a worker may take in advance, and remove those that it returns."""

from collections.abc import Sequence

from qomax_server.study.journal import PullsCancelled
from qomax_server.study.limits import MAX_OPEN_TRIALS
from qomax_server.study.summary import Summary
from qomax_server.study.transaction import StudyTransaction
from qomax_server.study.trial import Trial

RESULTS_PER_PREFETCHED_TRIAL = 100
"""With several workers, one call takes at most 1% of the study's result count."""
RESULTS_PER_OPEN_TRIAL = 25
"""With several workers, prefetching stops when the open trials reach 4% of the result count.

The best arm's share falls by about a fifth of that fraction.
"""
MAX_SEQUENCE_COST = 50_000
"""Bounds a sole worker's trials times the arms, because each can take a pass over the arms."""
MIN_DEFERRED_COUNT = 256
"""The SDK requests this many only if a trial takes under 4% of a round trip."""
ACTIVE_PREFETCH_SECONDS = 0.05


def should_defer_prefetch(transaction: StudyTransaction, count: int) -> bool:
    """Return whether a request for `count` trials is deferred instead of getting under half a bulk.

    Few calls with large bulks have a higher throughput than many with small ones. Deferral requires
    a recent prefetch, so long-running open trials alone never cause it.
    """
    study = transaction.study
    max_count = study.summary.budget_used // RESULTS_PER_PREFETCHED_TRIAL
    return (
        count >= MIN_DEFERRED_COUNT
        and 0 <= transaction.now - study.last_prefetch_time < ACTIVE_PREFETCH_SECONDS
        and study.summary.open_trial_count > 0
        and 2 * _count_permitted_trials(study.summary) < min(count, max_count)
    )


def limit_prefetch_count(transaction: StudyTransaction, count: int) -> int:
    """Return how many of `count` trials can be selected now, and at least 1.

    A sole worker gets only the trials whose arms do not depend on each other's results. Its study
    is therefore the same for any prefetch sizes.
    """
    settings = transaction.study.settings
    summary = transaction.study.summary
    state = transaction.study.policy_state
    outage_state = summary.outage_state
    if (
        state.samplers
        or state.trial_queue.entries
        or settings.max_cost is not None
        or outage_state.outages
        or outage_state.held_failures
    ):
        return 1
    if (limit := settings.max_trials_without_improvement) is not None:
        count = min(count, limit - summary.stale_result_count - summary.open_trial_count)
    if summary.open_trial_count:
        count = min(
            count,
            summary.budget_used // RESULTS_PER_PREFETCHED_TRIAL,
            _count_permitted_trials(summary),
        )
    elif count > 1 and (arm_count := len(state.policy.active_arms)) > 1:
        count = min(count, MAX_SEQUENCE_COST // arm_count)
        count = sum([pull_count for _, pull_count in state.policy.select_arms(count)])
    return max(count, 1)


def withdraw_trials(transaction: StudyTransaction, trials: Sequence[Trial]) -> None:
    """Remove the open `trials` that are the study's latest ones, and release the others."""
    count_by_arm: dict[int, int] = {}
    for trial in sorted(trials, key=lambda trial: -trial.number):
        is_latest = trial.number == transaction.study.summary.next_number - 1
        if is_latest and _is_removable(transaction, trial):
            transaction.remove_latest_trial(trial)
            count_by_arm[trial.arm] = count_by_arm.get(trial.arm, 0) + 1
        else:
            transaction.transition_trial(trial, "released")
            transaction.cancel_pull(trial.arm, trial.number, trial.params)
    for arm, count in count_by_arm.items():
        transaction.apply_record(PullsCancelled(arm, count))


def _count_permitted_trials(summary: Summary) -> int:
    max_open_count = min(summary.budget_used // RESULTS_PER_OPEN_TRIAL, MAX_OPEN_TRIALS // 2)
    return max_open_count - summary.open_trial_count


def _is_removable(transaction: StudyTransaction, trial: Trial) -> bool:
    """Return whether no sampler, queue entry or outage refers to `trial`."""
    study = transaction.study
    return (
        trial.params == ""
        and trial.number not in study.policy_state.trial_queue.id_by_trial_number
        and trial.number != study.summary.arms[trial.arm].open_probe_number
    )
