"""Immutable data types that describe studies, trials and events."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Self, cast, get_args

from qomax.space import Parameter, parse_parameter
from qomax.v1 import qomax_pb2 as pb

type State = Literal["open", "completed", "failed", "released", "expired", "voided"]
type EventKind = Literal["best", "leader", "finished", "outage", "recovery"]
type Direction = Literal["maximize", "minimize"]
type FinishReason = Literal[
    "budget", "target", "max_seconds", "max_cost", "max_trials_without_improvement"
]

STATE_BY_CODE = frozendict(
    (code, cast(State, name.removeprefix("TRIAL_STATE_").lower()))
    for name, code in pb.TrialState.items()
    if code
)


class Record(NamedTuple):
    """The stored data of one trial, as a named tuple.

    Attributes:
        id: The trial id.
        arm: The name of the arm.
        state: `open`, `completed`, `failed`, `released`, `expired` or `voided`.
        reward: The reward, if the trial completed. A voided trial keeps its reward.
        seed: The trial's seed. An imported trial may have none.
        metadata: The metadata that was stored with the result.
        reason: The failure reason, if there is one.
        worker: The name of the worker that requested the trial.
        started: The time at which the trial was opened, in UTC.
        finished: The time at which it was closed, in UTC.
        seconds: The duration from `started` to `finished`, or 0 if the clock was set back.
        params: The arm's constants and the sampled values, or an empty dict if there are none.
        cost: The cost that the worker reported, if any.
        source_id: For an imported trial, the id that it had in its original source.
    """

    id: str
    arm: str
    state: State
    reward: float | None
    seed: int | None
    metadata: dict[str, Any]
    reason: str | None
    worker: str
    started: datetime
    finished: datetime | None
    seconds: float | None
    params: Any = frozendict()
    cost: float | None = None
    source_id: str | None = None

    @classmethod
    def from_message(cls, record: pb.TrialRecord) -> Self:
        is_closed = record.HasField("finished")
        return cls(
            record.id,
            record.arm,
            STATE_BY_CODE[record.state],
            record.reward if record.HasField("reward") else None,
            record.seed if record.HasField("seed") else None,
            json.loads(record.metadata_json) if record.metadata_json else {},
            record.reason or None,
            record.worker,
            datetime.fromtimestamp(record.started, UTC),
            datetime.fromtimestamp(record.finished, UTC) if is_closed else None,
            max(0.0, round(record.finished - record.started, 6)) if is_closed else None,
            json.loads(record.params_json) if record.params_json else {},
            record.cost if record.HasField("cost") else None,
            record.source_id or None,
        )


@dataclass(frozen=True, kw_only=True)
class Event:
    """A new best result, a leader change, the start or end of an outage, or the end of a study.

    Attributes:
        sequence: The event's number in the study, starting at 1.
        kind: `best`, `leader`, `outage`, `recovery` or `finished`.
        time: The time of the event, in UTC.
        trials: The number of trials that the study had opened by then.
        arm: The arm of the best trial, the new leader, or the arm of an outage.
        trial_id: The id of the best trial.
        reward: The best reward.
        host: The host of an outage.
        reason: The latest failure reason of an outage, or the study's `finish_reason`.
    """

    sequence: int
    kind: EventKind
    time: datetime
    trials: int
    arm: str | None
    trial_id: str | None
    reward: float | None
    host: str | None
    reason: str | None

    @classmethod
    def from_message(cls, event: pb.Event) -> Self:
        return cls(
            sequence=event.sequence,
            kind=cast(EventKind, pb.EventKind.Name(event.kind).removeprefix("EVENT_KIND_").lower()),
            time=datetime.fromtimestamp(event.time, UTC),
            trials=event.trials,
            arm=event.arm or None,
            trial_id=event.trial_id or None,
            reward=event.reward if event.HasField("reward") else None,
            host=event.host if event.HasField("host") else None,
            reason=event.reason or None,
        )


@dataclass(frozen=True, kw_only=True)
class Outage:
    """An unlikely run of failures of one arm, of one host or, if both are None, of the study.

    Attributes:
        arm: The name of the failing arm.
        host: The failing host, which is a worker name up to its last colon.
        started: The time at which the server detected the outage, in UTC.
        failures: The number of failures so far.
        reason: The latest failure reason.
    """

    arm: str | None
    host: str | None
    started: datetime
    failures: int
    reason: str

    def __str__(self) -> str:
        scope = "the study"
        if self.arm is not None:
            scope = f"arm {self.arm!r}"
        elif self.host is not None:
            scope = f"host {self.host!r}"
        return f"{scope} has {self.failures:,} consecutive failures, the latest {self.reason!r}"

    @classmethod
    def from_message(cls, outage: pb.Outage) -> Self:
        return cls(
            arm=outage.arm if outage.HasField("arm") else None,
            host=outage.host if outage.HasField("host") else None,
            started=datetime.fromtimestamp(outage.started, UTC),
            failures=outage.failures,
            reason=outage.reason,
        )


@dataclass(frozen=True)
class Duels:
    """The outcomes of an arm's duels as a challenger of the leader.

    Attributes:
        won: The number of duels in which its QoMax was better.
        tied: The number in which its QoMax was equal, or the leader was at a reward ceiling.
        lost: The number in which its QoMax was worse.
        forced: The number in which it had too few rewards to compare, and was pulled regardless.
    """

    won: int
    tied: int
    lost: int
    forced: int


@dataclass(frozen=True, kw_only=True)
class ArmStatus:
    """The state and the trial counts of one arm.

    Attributes:
        name: The name of the arm.
        params: The arm's constant parameters, or an empty dict if it has none.
        space: The arm's search space by parameter name, or an empty dict if it has none.
        paused: Whether the arm is excluded from new trials.
        suspended_until: The end of a `retry_after_seconds` that is in effect, in UTC.
        open: The number of open trials.
        completed: The number of trials with a reward.
        failed: The number of failed trials.
        released: The number of times that a trial was released.
        expired: The number of times that a lease expired.
        voided: The number of voided trials.
        seconds: The total duration of the trials that have a result.
        cost: Their total reported cost.
        best_reward: The arm's best reward, or None until a trial completes.
        qomax: The policy's estimate of the arm's upper tail, if the policy has one.
        duels: The outcomes of the arm's duels with the leader.
    """

    name: str
    params: Any
    space: dict[str, Parameter]
    paused: bool
    suspended_until: datetime | None
    open: int
    completed: int
    failed: int
    released: int
    expired: int
    voided: int
    seconds: float
    cost: float
    best_reward: float | None
    qomax: float | None
    duels: Duels

    @classmethod
    def from_message(cls, arm: pb.ArmStatus) -> Self:
        return cls(
            name=arm.name,
            params=json.loads(arm.params_json or "{}"),
            space={parameter.name: parse_parameter(parameter) for parameter in arm.space},
            paused=arm.paused,
            suspended_until=_convert_optional_time(arm.suspended_until),
            open=arm.open,
            completed=arm.completed,
            failed=arm.failed,
            released=arm.released,
            expired=arm.expired,
            voided=arm.voided,
            seconds=arm.seconds,
            cost=arm.cost,
            best_reward=arm.best_reward if arm.HasField("best_reward") else None,
            qomax=arm.qomax if arm.HasField("qomax") else None,
            duels=Duels(
                won=arm.duels.won, tied=arm.duels.tied, lost=arm.duels.lost, forced=arm.duels.forced
            ),
        )


@dataclass(frozen=True, kw_only=True)
class Status:
    """The settings and the progress of a study.

    Attributes:
        name: The name of the study.
        policy: The name of the policy.
        policy_options: The policy's options, including the defaults.
        sampler: The name of the sampler for arms with a search space.
        direction: `maximize` or `minimize`.
        budget: The number of results that finishes the study, or None for no limit.
        target: The reward that finishes the study, if there is one.
        max_seconds: The time limit, counted from `started`, if there is one.
        max_cost: The limit on `cost`, if there is one.
        max_trials_without_improvement: The limit on results without a new best, if there is one.
        prior: The names of the studies that the prior was computed from.
        seed: The seed of the policy's tie-breaks, the sampler and the trials' seeds.
        started: The time at which the first trial was opened, in UTC.
        finished: Whether one of the limits is reached.
        finish_reason: The name of that limit, such as `budget` or `max_cost`, or None.
        cost: The total reported cost. It includes voided trials, and excludes imported ones.
        completed: The number of trials with a reward.
        failed: The number of failed trials.
        open: The number of open trials.
        spent: The number of results that use budget, which excludes imported ones.
        trials_without_improvement: The number of results since the best one.
        leader: The name of the arm that the policy ranks first, or None until it has one.
        leader_explanation: One sentence on why that arm leads, or on the warm-up.
        best: The trial with the best reward, or None until a trial completes.
        rounds: The number of rounds that the policy has started.
        leader_changes: The number of times that the leader has changed.
        arms: The status of each arm by name, in the order in which the arms were added.
        outages: The outages that are in progress.
    """

    name: str
    policy: str
    policy_options: dict[str, Any]
    sampler: str
    direction: Direction
    budget: int | None
    target: float | None
    max_seconds: float | None
    max_cost: float | None
    max_trials_without_improvement: int | None
    prior: list[str]
    seed: int
    started: datetime | None
    finished: bool
    finish_reason: FinishReason | None
    cost: float
    completed: int
    failed: int
    open: int
    spent: int
    trials_without_improvement: int
    leader: str | None
    leader_explanation: str
    best: Record | None
    rounds: int
    leader_changes: int
    arms: dict[str, ArmStatus]
    outages: list[Outage]

    @classmethod
    def from_message(cls, study: pb.Study) -> Self:
        arms = [ArmStatus.from_message(arm) for arm in study.arms]
        return cls(
            name=study.name,
            policy=study.policy,
            policy_options=json.loads(study.policy_options_json),
            sampler=study.sampler,
            direction="minimize" if study.direction == pb.DIRECTION_MINIMIZE else "maximize",
            **{name: _get_optional_field(study, name) for name in get_args(FinishReason.__value__)},
            prior=list(study.prior),
            seed=study.seed,
            started=_convert_optional_time(study.started),
            finished=study.finished,
            finish_reason=cast(FinishReason, study.finish_reason) or None,
            cost=study.cost,
            completed=sum(arm.completed for arm in arms),
            failed=sum(arm.failed for arm in arms),
            open=sum(arm.open for arm in arms),
            spent=study.spent,
            trials_without_improvement=study.trials_without_improvement,
            leader=study.leader or None,
            leader_explanation=study.leader_explanation,
            best=Record.from_message(study.best) if study.HasField("best") else None,
            rounds=study.rounds,
            leader_changes=study.leader_changes,
            arms={arm.name: arm for arm in arms},
            outages=[Outage.from_message(outage) for outage in study.outages],
        )


def _convert_optional_time(timestamp: float) -> datetime | None:
    return datetime.fromtimestamp(timestamp, UTC) if timestamp else None


def _get_optional_field(message: pb.Study, name: Any) -> Any:
    return getattr(message, name) if message.HasField(name) else None
