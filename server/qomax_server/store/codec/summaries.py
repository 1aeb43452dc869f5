"""The stored form of a study's summary, and of its arm table."""

from msgspec import DecodeError, Struct, field, msgpack

from qomax_server.policies import Duels, PolicyCounters, PolicyStats
from qomax_server.store.codec.blobs import decode_blob, encode_blob
from qomax_server.study.outages import OutageState
from qomax_server.study.stopping import FinishReason
from qomax_server.study.summary import ArmTotals, Summary


class _StoredCounters(Struct):
    rounds: int
    leader_changes: int
    duels: list[Duels]


class _StoredPolicyStats(Struct):
    leader: int | None
    tally: _StoredCounters
    stored_values: int
    queued_values: int
    qomax: list[float]


class _StoredSummary(Struct, omit_defaults=True):
    arms: list[ArmTotals]
    policy: _StoredPolicyStats
    next_number: int
    open: int
    spent: int
    best_score: float
    best_id: str
    events: int
    finish_told: bool
    imports: list[tuple[int, int]]
    imports_begun: int
    longest_record: int
    epoch: int
    stale: bool
    outages: OutageState = field(default_factory=OutageState)
    first_trial_time: float | None = None
    cost_used: float = 0
    budget_used_at_best: int | None = None
    latched_limit: FinishReason | None = None
    is_cost_enabled: bool = True
    offered_arms: set[int] | None = None
    suspension_by_arm: dict[int, tuple[float, float]] = field(default_factory=dict)
    has_hidden_arms: bool = False
    settings_version: int = 0
    arm_table_version: int = 0
    """Unless it is 0, `arms`, `duels` and `qomax` are empty, and the arm table has their values."""
    changed_totals: dict[int, ArmTotals] = field(default_factory=dict)
    changed_qomax: dict[int, float] = field(default_factory=dict)
    """With `changed_totals`, the values that replace those of the arm table."""
    import_start_time: float = 0


class ArmTable(Struct):
    """The values of every arm of a study with many arms. The attribute names are stored keys."""

    version: int
    totals: list[ArmTotals]
    duels: list[Duels]
    qomax: list[float]


_decode_summary = msgpack.Decoder(_StoredSummary).decode
_decode_arm_table = msgpack.Decoder(ArmTable).decode


def encode_summary(summary: Summary, stats: PolicyStats) -> bytes:
    counters = stats.counters
    is_inline = not summary.arm_table_version
    changed_arms = () if is_inline else summary.changed_arms
    duels = counters.duels if is_inline else []
    return encode_blob(
        _StoredSummary(
            arms=summary.arms if is_inline else [],
            policy=_StoredPolicyStats(
                leader=stats.leader,
                tally=_StoredCounters(counters.rounds, counters.leader_changes, duels),
                stored_values=stats.stored_value_count,
                queued_values=stats.queued_value_count,
                qomax=stats.qomax if is_inline else [],
            ),
            next_number=summary.next_number,
            open=summary.open_trial_count,
            spent=summary.budget_used,
            best_score=summary.best_score,
            best_id=summary.best_trial_id,
            events=summary.event_count,
            finish_told=summary.finished_event_emitted,
            imports=summary.import_ranges,
            imports_begun=summary.import_generation,
            longest_record=summary.max_text_length,
            epoch=summary.epoch,
            stale=summary.is_stale,
            outages=summary.outage_state,
            first_trial_time=summary.first_trial_time,
            cost_used=summary.cost_used,
            budget_used_at_best=summary.budget_used_at_best,
            latched_limit=summary.latched_limit,
            is_cost_enabled=summary.is_cost_enabled,
            offered_arms=summary.offered_arms,
            suspension_by_arm=summary.suspension_by_arm,
            has_hidden_arms=summary.has_hidden_arms,
            settings_version=summary.settings_version,
            arm_table_version=summary.arm_table_version,
            changed_totals={arm: summary.arms[arm] for arm in changed_arms},
            changed_qomax={arm: stats.qomax[arm] for arm in changed_arms} if stats.qomax else {},
            import_start_time=summary.import_start_time,
        )
    )


def decode_summary(blob: bytes, arm_table: ArmTable | None = None) -> tuple[Summary, PolicyStats]:
    """Decode a summary. If it needs `arm_table`, it takes and modifies the lists of that table."""
    stored = decode_blob(_decode_summary, blob)
    if stored.arm_table_version:
        _merge_arm_table(stored, arm_table)
    counters = stored.policy.tally
    summary = Summary(
        arms=stored.arms,
        next_number=stored.next_number,
        open_trial_count=stored.open,
        budget_used=stored.spent,
        best_score=stored.best_score,
        best_trial_id=stored.best_id,
        event_count=stored.events,
        finished_event_emitted=stored.finish_told,
        import_ranges=stored.imports,
        import_generation=stored.imports_begun,
        import_start_time=stored.import_start_time,
        max_text_length=stored.longest_record,
        epoch=stored.epoch,
        is_stale=stored.stale,
        outage_state=stored.outages,
        # Version 1 did not store it, so the count of stale results starts at the upgrade.
        budget_used_at_best=stored.spent
        if stored.budget_used_at_best is None
        else stored.budget_used_at_best,
        first_trial_time=stored.first_trial_time,
        cost_used=stored.cost_used,
        latched_limit=stored.latched_limit,
        is_cost_enabled=stored.is_cost_enabled,
        offered_arms=stored.offered_arms,
        suspension_by_arm=stored.suspension_by_arm,
        has_hidden_arms=stored.has_hidden_arms,
        settings_version=stored.settings_version,
        arm_table_version=stored.arm_table_version,
        changed_arms=set(stored.changed_totals),
    )
    return summary, PolicyStats(
        leader=stored.policy.leader,
        counters=PolicyCounters(
            rounds=counters.rounds, leader_changes=counters.leader_changes, duels=counters.duels
        ),
        stored_value_count=stored.policy.stored_values,
        queued_value_count=stored.policy.queued_values,
        qomax=stored.policy.qomax,
    )


def shift_first_trial_time(summary_blob: bytes, seconds: float) -> bytes:
    stored = decode_blob(_decode_summary, summary_blob)
    if stored.first_trial_time is not None:
        stored.first_trial_time += seconds
    return encode_blob(stored)


def start_epoch(summary_blob: bytes) -> bytes:
    stored = decode_blob(_decode_summary, summary_blob)
    stored.epoch += 1
    stored.stale = True
    return encode_blob(stored)


def cancel_import(summary_blob: bytes) -> bytes:
    stored = decode_blob(_decode_summary, summary_blob)
    stored.imports_begun += 1
    return encode_blob(stored)


def encode_arm_table(summary: Summary, stats: PolicyStats) -> bytes:
    duels = stats.counters.duels
    return encode_blob(ArmTable(summary.arm_table_version, summary.arms, duels, stats.qomax))


def decode_arm_table(blob: bytes) -> ArmTable:
    return decode_blob(_decode_arm_table, blob)


def _merge_arm_table(stored: _StoredSummary, arm_table: ArmTable | None) -> None:
    if arm_table is None or arm_table.version != stored.arm_table_version:
        raise DecodeError(f"version {stored.arm_table_version} of the arm table is missing")
    stored.arms = arm_table.totals
    stored.policy.tally.duels = arm_table.duels
    stored.policy.qomax = arm_table.qomax
    try:
        for arm, totals in stored.changed_totals.items():
            stored.arms[arm] = totals
        for arm, qomax in stored.changed_qomax.items() if arm_table.qomax else ():
            stored.policy.qomax[arm] = qomax
    except IndexError:
        raise DecodeError("a changed arm is not in the arm table") from None
