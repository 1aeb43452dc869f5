"""The immutable result of a study transaction, which the store persists."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from qomax_server.policies import PolicyStats
from qomax_server.study.events import Event
from qomax_server.study.journal import JournalRecord, PolicyState
from qomax_server.study.settings import Settings
from qomax_server.study.summary import Summary
from qomax_server.study.trial import Trial


class Commit(Struct, frozen=True, kw_only=True):
    """One journal entry, and the study's state after it."""

    sequence: int
    time: float
    records: Sequence[JournalRecord]
    events: Sequence[Event]
    summary: Summary
    policy_stats: PolicyStats
    has_new_arm_table: bool
    deadline: float | None
    """The time at which the study must be finished even if no call arrives."""
    settings: Settings | None
    """None if unchanged."""
    snapshot: PolicyState | None
    """None unless a snapshot is due."""


class WriteSet(Struct, frozen=True, kw_only=True):
    """The trial writes must run in field order: one trial can appear in several fields."""

    time: float
    removed_numbers: range
    opened_trials: Sequence[Trial]
    staged_trials: Sequence[Trial]
    leased_trials: Sequence[Trial]
    sampled_trials: Sequence[Trial]
    closed_trials: Sequence[Trial]
    voided_numbers: Sequence[int]
    idempotency_keys: Mapping[str, range]
    commit: Commit | None
    """None if the transaction only renewed leases, staged trials or saved keys."""
