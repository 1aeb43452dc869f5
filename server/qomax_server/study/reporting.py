"""Close trials with the results that workers report."""

from collections import Counter
from collections.abc import Sequence

from qomax_server.errors import Conflict
from qomax_server.study.journal import PullsStarted, ScoresObserved
from qomax_server.study.limits import quote
from qomax_server.study.prefetch import withdraw_trials
from qomax_server.study.requests import TrialResult
from qomax_server.study.result_classification import classify_results
from qomax_server.study.transaction import StudyTransaction
from qomax_server.study.trial import STATES_WITHOUT_RESULT, Trial


def report_results(transaction: StudyTransaction, results: Sequence[TrialResult]) -> None:
    """Apply all of `results`, or raise `RequestError` and apply none."""
    summary = transaction.study.summary
    settings = transaction.study.settings
    sign = settings.sign
    trials = []
    expected_numbers = set()
    late_arms = []
    withdrawn_trials = []
    for trial, result in _filter_duplicate_results(transaction, results):
        if result.is_withdrawal:
            withdrawn_trials.append(trial)
            continue
        if result.state == "released":
            if result.retry_after_seconds:
                transaction.suspend_arm(trial.arm, result.retry_after_seconds)
            transaction.transition_trial(trial, "released")
            transaction.cancel_pull(trial.arm, trial.number, trial.params)
            continue
        if trial.state != "open":
            late_arms.append(trial.arm)
            transaction.retract_expiry(trial)
        if result.is_expected:
            expected_numbers.add(trial.number)
        trial.reward = result.reward
        trial.reason = result.reason
        trial.metadata = result.metadata
        trial.cost = result.cost
        transaction.transition_trial(trial, result.state, result.seconds)
        if result.reward is not None and sign * result.reward >= summary.best_score:
            transaction.update_best_trial(trial, result.reward)
        trials.append(trial)
    if withdrawn_trials:
        withdraw_trials(transaction, withdrawn_trials)
    if late_arms:
        transaction.apply_record(PullsStarted(list(Counter(late_arms).items())))

    trials_by_arm: dict[int, list[Trial]] = {}
    for trial in classify_results(transaction, trials, expected_numbers):
        trials_by_arm.setdefault(trial.arm, []).append(trial)
    for arm_trials in trials_by_arm.values():
        transaction.apply_record(ScoresObserved.from_trials(arm_trials, settings))
    transaction.check_limits()


def _filter_duplicate_results(
    transaction: StudyTransaction, results: Sequence[TrialResult]
) -> list[tuple[Trial, TrialResult]]:
    """Return at most one new result per trial. Raise `Conflict` on a different result."""
    new_results: dict[int, tuple[Trial, TrialResult]] = {}
    for result in results:
        if result.is_withdrawal and not transaction.find_trial(result.number, result.trial_id):
            continue  # An earlier attempt of this call removed it.
        trial = transaction.get_trial(result.number, result.trial_id)
        earlier = new_results.get(result.number)
        current = earlier[1] if earlier else trial
        if result.state == "released":
            if current.state == "open":
                new_results[result.number] = trial, result
        elif current.state in STATES_WITHOUT_RESULT:
            new_results[result.number] = trial, result
        elif current.reward != result.reward:
            suffix = "" if current.reward is None else f" with {current.reward}"
            raise Conflict(
                f"trial_id: {quote(trial.id)} has another result: it is {current.state}{suffix}"
            )
    return list(new_results.values())
