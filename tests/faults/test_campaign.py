"""Run a short campaign on each store, and verify that the checker detects corrupted traces."""

import pytest

from qomax_server.study.journal import ScoresObserved
from tests.faults.campaign import run_campaign
from tests.faults.checker import find_violations
from tests.faults.injection import FAULTS
from tests.faults.worker_log import LogEntry
from tests.postgres import find_postgres_directory


@pytest.mark.parametrize("store", FAULTS)
def test_no_fault_loses_or_duplicates_a_result(store, tmp_path, require_program):
    require_program(store == "sqlite" or find_postgres_directory(), "PostgreSQL")
    fault_counts, trace = run_campaign(
        store, tmp_path, min_fault_count=len(FAULTS[store]), min_trial_count=0, seed=1
    )

    assert fault_counts.keys() == {fault.__name__ for fault in FAULTS[store]}
    assert any(record.state == "voided" for record in trace.history)
    assert any("variant" in record.params for record in trace.history)
    assert find_violations(trace) == []
    # These are not separate tests, because each xdist process would run its own campaign.
    for mutate_trace, expected_kinds in VIOLATIONS_BY_MUTATION.items():
        kinds = {violation.partition(":")[0] for violation in find_violations(mutate_trace(trace))}
        assert kinds >= expected_kinds, mutate_trace.__name__


def remove_history_record(trace):
    last_result = get_last_result(trace)
    return trace._replace(history=[record for record in trace.history if record != last_result])


def duplicate_history_record(trace):
    return trace._replace(history=[*trace.history, get_last_result(trace)])


def modify_history_record(trace):
    modified = get_last_result(trace)._replace(reward=0.5)
    return trace._replace(history=[*remove_history_record(trace).history, modified])


def modify_stored_params(trace):
    modified = get_last_result(trace)._replace(params={"tail": 9})
    return trace._replace(history=[*remove_history_record(trace).history, modified])


def void_completed_trial(trace):
    voided = get_last_result(trace)._replace(state="voided")
    return trace._replace(history=[*remove_history_record(trace).history, voided])


def remove_outage_events(trace):
    kinds = "outage", "recovery"
    return trace._replace(events=[event for event in trace.events if event.kind not in kinds])


def remove_recovery_events(trace):
    return trace._replace(events=[event for event in trace.events if event.kind != "recovery"])


def remove_journal_scores(trace):
    return edit_last_commit(trace, lambda column: column[1:])


def duplicate_journal_scores(trace):
    return edit_last_commit(trace, lambda column: column + column[:1])


def duplicate_assignment(trace):
    record = get_last_result(trace)
    return append_log_entry(trace, LogEntry(0, "other", "received", {record.id: record.arm}))


def add_orphaned_trial(trace):
    orphan = get_last_result(trace)._replace(id="999999-0", state="expired", reward=None)
    return trace._replace(history=[*trace.history, orphan])


def add_worker_error(trace):
    return append_log_entry(trace, LogEntry(0, "other", "error", "Unavailable"))


_POLICY_MISMATCH = "live policy differs from rebuilt policy"
VIOLATIONS_BY_MUTATION = {
    remove_history_record: {"acknowledged result lost", "total mismatch"},
    duplicate_history_record: {"duplicate history record", "total mismatch"},
    modify_history_record: {"stored reward differs from sent reward"},
    modify_stored_params: {"stored params differ from received params"},
    void_completed_trial: {"voided outside an outage", "extra score in journal"},
    remove_outage_events: {"voided outside an outage"},
    remove_recovery_events: {"unpaired event"},
    remove_journal_scores: {"result not in journal", _POLICY_MISMATCH},
    duplicate_journal_scores: {"extra score in journal", _POLICY_MISMATCH},
    duplicate_assignment: {"duplicate assignment"},
    add_orphaned_trial: {"orphaned trial"},
    add_worker_error: {"worker error"},
}


def get_last_result(trace):
    return next(record for record in reversed(trace.history) if record.state == "completed")


def append_log_entry(trace, entry):
    return trace._replace(log_entries=[*trace.log_entries, entry])


def edit_last_commit(trace, edit_column):
    """Apply `edit_column` to each column of the last commit's `ScoresObserved` records."""
    *earlier_commits, last_commit = trace.commits
    edited_commit = [
        ScoresObserved(
            arm=record.arm,
            trial_numbers=edit_column(record.trial_numbers),
            scores=edit_column(record.scores),
            costs=edit_column(record.costs),
            params=edit_column(record.params),
        )
        if type(record) is ScoresObserved
        else record
        for record in last_commit
    ]
    return trace._replace(commits=[*earlier_commits, edited_commit])
