"""MessagePack encoding and decoding, with the pinned layouts of the types stored as arrays."""

from collections.abc import Callable

from msgspec import DecodeError, Struct, msgpack

from qomax_server.policies import Duels
from qomax_server.study import journal
from qomax_server.study.arm import Arm
from qomax_server.study.outages import FailureRun, HeldFailure, Outage, OutageState
from qomax_server.study.summary import ArmTotals

ARRAY_LAYOUTS: frozendict[type[Struct], tuple[int | None, str]] = frozendict(
    {
        Arm: (None, "name params space original"),
        ArmTotals: (
            None,
            "open completed failed opened released expired voided voided_completed voided_failed "
            "seconds best_score paused consecutive_expiry_count next_number_at_expiry "
            "open_probe_number cost cost_count",
        ),
        Duels: (None, "won tied lost forced"),
        journal.PullsStarted: (1, "allocations"),
        journal.PullsCancelled: (2, "arm count"),
        journal.ScoresObserved: (3, "arm trial_numbers scores costs params"),
        journal.ArmsAdded: (4, "count"),
        journal.PauseSet: (5, "arm paused"),
        journal.BudgetSet: (6, "budget"),
        journal.TrialsImported: (7, "start stop"),
        journal.ParamsAssigned: (8, "arm params"),
        journal.ProposalsQueued: (9, "arm proposals model_state"),
        journal.ParamsAbandoned: (10, "arm trial_number params is_failure"),
        journal.TrialEnqueued: (11, "arm params"),
        journal.TrialDequeued: (12, "entry_id trial_number"),
        journal.ArmsSuspended: (13, "suspended_arms resumed_arms"),
        journal.SpaceChanged: (14, "arm"),
        journal.TrialRequeued: (15, "trial_number"),
        journal.FailuresDiscarded: (16, "failures"),
        journal.FailureRetracted: (17, "arm trial_number params"),
        journal.CostEnabled: (18, "is_enabled"),
        Outage: (
            None,
            "arm host started first_failure_number first_probe_number reason failure_count "
            "last_failure_time last_probe_time last_probe_number probe_count has_failed_probe "
            "sampled_failures",
        ),
        FailureRun: (None, "first_number last_position length surprisal has_later_success"),
        HeldFailure: (
            None,
            "number arm host seconds position awaits_arm_success awaits_host_success cost",
        ),
        OutageState: (
            None,
            "outages held_failures run_by_host study_run_by_arm success_count min_study_run_length",
        ),
    }
)
"""The tag and the field order of each type. New fields go last, and need a default."""


for _type, (_tag, _fields) in ARRAY_LAYOUTS.items():
    if (_type.__struct_config__.tag, _type.__struct_fields__) != (_tag, tuple(_fields.split())):
        raise TypeError(f"{_type.__name__} does not match its stored layout: {_tag}, {_fields}")


encode_blob = msgpack.Encoder().encode


def decode_blob[T](decode: Callable[[bytes], T], blob: bytes) -> T:
    """Raise `DecodeError` also for invalid UTF-8, and for a column value that is not bytes."""
    try:
        return decode(blob)
    except (TypeError, UnicodeDecodeError) as error:
        raise DecodeError(str(error)) from error
