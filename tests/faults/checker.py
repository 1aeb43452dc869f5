"""Check that worker logs, trial history, summary, journal and policy state are consistent."""

import math
from collections import Counter
from typing import NamedTuple

import qomax
from qomax_server.policies import FAILED_SCORE
from qomax_server.store.codec import Snapshot, encode_policy_state
from qomax_server.study.events import Event
from qomax_server.study.journal import JournalRecord, PullsCancelled, ScoresObserved
from qomax_server.study.outages import OutageState
from qomax_server.study.settings import Settings
from qomax_server.study.state import StudyState
from qomax_server.study.trial import parse_trial_number
from tests.faults.worker_log import LogEntry

_RESULT_STATES = "completed", "failed"


class Trace(NamedTuple):
    log_entries: list[LogEntry]
    killed_workers: set[str]
    history: list[qomax.Record]
    status: qomax.Status
    settings: Settings
    outage_state: OutageState
    events: list[Event]
    commits: list[list[JournalRecord]]
    snapshots: list[Snapshot]
    """The servers' in-memory policy states at some commits, including the last commit."""


def find_violations(trace):
    """Return one `kind: detail` message for each violated invariant."""
    checks = (
        _check_assignments,
        _check_params,
        _check_results,
        _check_outages,
        _check_totals,
        _check_journal,
        _check_policy,
    )
    return [violation for check in checks for violation in check(trace)]


def _check_assignments(trace):
    yield from (f"worker error: {entry.payload}" for entry in _filter_entries(trace, "error"))
    received = Counter(
        (trial_id, entry.worker, arm)
        for entry in _filter_entries(trace, "received")
        for trial_id, arm in entry.payload.items()
    )
    for trial_id in _find_duplicates(trial_id for trial_id, _, _ in received.elements()):
        yield f"duplicate assignment: {trial_id}"
    for trial_id in _find_duplicates(record.id for record in trace.history):
        yield f"duplicate history record: {trial_id}"
    stored = {(record.id, record.worker, record.arm) for record in trace.history}
    for trial_id, _, _ in received.keys() - stored:
        yield f"assignment not in history: {trial_id}"
    # A retried request that opened new trials would leave such records.
    for trial_id, worker, _ in stored - received.keys():
        if worker not in trace.killed_workers:
            yield f"orphaned trial: {trial_id}"


def _check_params(trace):
    params_by_id = {record.id: record.params for record in trace.history}
    for entry in _filter_entries(trace, "params"):
        for trial_id, params in entry.payload.items():
            if params != params_by_id.get(trial_id):
                yield f"stored params differ from received params: {trial_id}"


def _check_results(trace):
    sent = {
        trial_id: None if math.isnan(reward) else reward
        for entry in _filter_entries(trace, "sent")
        for trial_id, reward in entry.payload.items()
    }
    stored = {
        record.id: record.reward
        for record in trace.history
        if record.state in (*_RESULT_STATES, "voided")
    }
    for entry in _filter_entries(trace, "acknowledged"):
        for trial_id in entry.payload:
            if trial_id not in stored:
                yield f"acknowledged result lost: {trial_id}"
    for trial_id, _ in stored.items() - sent.items():
        yield f"stored reward differs from sent reward: {trial_id}"


def _check_outages(trace):
    """Check that events pair up, and that each voided trial is a failure in an outage's scope."""
    arm_names = dict(enumerate(arm.name for arm in trace.settings.arms))
    end_time_by_scope = {}
    for event in trace.events:
        if event.kind in ("outage", "recovery"):
            scope = arm_names.get(event.arm), event.host
            if (end_time_by_scope.get(scope) == math.inf) != (event.kind == "recovery"):
                yield f"unpaired event: {event}"
            end_time_by_scope[scope] = event.time if event.kind == "recovery" else math.inf
    open_scopes = {scope for scope, end_time in end_time_by_scope.items() if end_time == math.inf}
    if open_scopes != {(outage.arm, outage.host) for outage in trace.status.outages}:
        yield f"unpaired event: {open_scopes} are open, expected {trace.status.outages}"
    for record in trace.history:
        if record.state == "voided":
            scopes = (None, None), (record.arm, None), (None, record.worker)
            end_time = max(end_time_by_scope.get(scope, 0) for scope in scopes)
            # `finished` is rounded to microseconds.
            if record.reward is not None or record.finished.timestamp() > end_time + 1e-6:
                yield f"voided outside an outage: {record.id}"


def _check_totals(trace):
    status = trace.status
    counts = Counter((record.arm, record.state) for record in trace.history)
    for name, arm in status.arms.items():
        for state in ("open", *_RESULT_STATES):
            if (total := getattr(arm, state)) != counts[name, state]:
                yield f"total mismatch: {name} has {total} {state}, expected {counts[name, state]}"
    result_count = sum(record.state in _RESULT_STATES for record in trace.history)
    if status.spent != result_count:
        yield f"total mismatch: spent is {status.spent}, expected {result_count}"
    best_reward = max(record.reward or FAILED_SCORE for record in trace.history)
    if status.best.reward != best_reward:
        yield f"total mismatch: the best reward is {status.best.reward}, expected {best_reward}"


def _check_journal(trace):
    """Check that each closed trial is journaled exactly once, unless it is a held failure."""
    arm_names = [arm.name for arm in trace.settings.arms]
    records = [record for commit in trace.commits for record in commit]
    journaled = Counter(
        (number, arm_names[record.arm], score)
        for record in records
        if type(record) is ScoresObserved
        for number, score in zip(record.trial_numbers, record.scores, strict=True)
    )
    journaled.update(
        (failure.number, arm_names[failure.arm], FAILED_SCORE)
        for failure in trace.outage_state.held_failures
    )
    results = Counter(
        (parse_trial_number(record.id), record.arm, record.reward or FAILED_SCORE)
        for record in trace.history
        if record.state in _RESULT_STATES
    )
    yield from (f"result not in journal: trial {number}" for number, _, _ in results - journaled)
    yield from (f"extra score in journal: trial {number}" for number, _, _ in journaled - results)
    actual_count = sum(record.count for record in records if type(record) is PullsCancelled)
    expected_count = sum(arm.expired + arm.released for arm in trace.status.arms.values())
    expected_count += sum(record.state == "voided" for record in trace.history)
    if actual_count != expected_count:
        yield f"count mismatch: {actual_count} trials without a result, expected {expected_count}"


def _check_policy(trace):
    study = StudyState.create_initial(trace.settings)
    for snapshot in sorted(trace.snapshots, key=lambda snapshot: snapshot.sequence):
        for records in trace.commits[study.sequence : snapshot.sequence]:
            study.replay_commit(records)
        if snapshot.encoded_state != encode_policy_state(study.policy_state):
            yield f"live policy differs from rebuilt policy: commit {snapshot.sequence}"
    if study.sequence != len(trace.commits):
        yield f"no final snapshot: the last is at commit {study.sequence} of {len(trace.commits)}"
    pending_counts = study.policy_state.policy.pending_counts
    expected_counts = [arm.open for arm in trace.status.arms.values()]
    for failure in trace.outage_state.held_failures:
        expected_counts[failure.arm] += 1
    if pending_counts != expected_counts:
        yield f"pending pull mismatch: {pending_counts}, expected {expected_counts} open or held"


def _filter_entries(trace, kind):
    return (entry for entry in trace.log_entries if entry.kind == kind)


def _find_duplicates(items):
    return [item for item, count in Counter(items).items() if count > 1]
