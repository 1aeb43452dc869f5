"""Convert between protobuf messages and the study layer's types."""

import json
import math
from typing import Any, cast

from qomax.v1 import qomax_pb2 as pb
from qomax_server.errors import InvalidArgument
from qomax_server.samplers.tasks import DEFAULT_SAMPLER, SamplerName
from qomax_server.service.queries import EventPage, StudyStatus
from qomax_server.service.space_converters import build_space_proto, parse_arms
from qomax_server.service.trial_converters import write_trial
from qomax_server.study import limits
from qomax_server.study.arm import Arm
from qomax_server.study.assignment import TrialAssignment
from qomax_server.study.explanations import explain_leader
from qomax_server.study.outages import Outage
from qomax_server.study.requests import TrialRequest, TrialResult
from qomax_server.study.settings import Direction, StudySpec
from qomax_server.study.stopping import OPTIONAL_LIMITS
from qomax_server.study.updates import UpdateStudy
from qomax_server.time_slicing import TimeSlicer

_DIRECTION_BY_CODE: frozendict[int, Direction] = frozendict(
    {
        pb.DIRECTION_UNSPECIFIED: "maximize",
        pb.DIRECTION_MAXIMIZE: "maximize",
        pb.DIRECTION_MINIMIZE: "minimize",
    }
)


def parse_study_spec(request: pb.CreateStudyRequest) -> StudySpec:
    if request.direction not in _DIRECTION_BY_CODE:
        raise InvalidArgument(f"direction: {request.direction} is not a Direction")
    limits.validate_text("policy", request.policy)
    limits.validate_text("policy_options", " ".join(request.policy_options_json.split()))
    return StudySpec(
        arms=parse_arms("arms", request.arms),
        sampler=cast(SamplerName, request.sampler) or DEFAULT_SAMPLER,
        policy=request.policy or None,
        policy_options=limits.parse_json_object("policy_options", request.policy_options_json),
        direction=_DIRECTION_BY_CODE[request.direction],
        seed=request.seed if request.HasField("seed") else None,
        prior=list(dict.fromkeys(request.prior)),
        **_parse_limits(request),
    )


def parse_update(request: pb.UpdateStudyRequest) -> UpdateStudy:
    new_limits = _parse_limits(request)
    for name in request.remove_limits:
        if name not in OPTIONAL_LIMITS or new_limits.setdefault(name) is not None:
            raise InvalidArgument(
                f"remove_limits: {limits.quote(name)} must be one of {', '.join(OPTIONAL_LIMITS)}, "
                "and have no new value"
            )
    if request.no_budget:
        new_limits["budget"] = None
    return UpdateStudy(
        add_arms=parse_arms("add_arms", request.add_arms),
        update_spaces=parse_arms("update_spaces", request.update_spaces),
        pause_arms=request.pause_arms,
        resume_arms=request.resume_arms,
        new_limits=new_limits,
        request_id=request.request_id,
    )


def _parse_limits(request: pb.CreateStudyRequest | pb.UpdateStudyRequest) -> dict[str, Any]:
    names = "budget", *OPTIONAL_LIMITS
    return {field.name: value for field, value in request.ListFields() if field.name in names}


def parse_lease_seconds(request: pb.NextArmRequest | pb.RenewLeasesRequest) -> float:
    has_lease = request.HasField("lease_seconds")
    return request.lease_seconds if has_lease else limits.DEFAULT_LEASE_SECONDS


def parse_trial_request(request: pb.NextArmRequest) -> TrialRequest:
    count = request.count if request.HasField("count") else 1
    lease_seconds = parse_lease_seconds(request)
    arms = request.arms.names if request.HasField("arms") else None
    return TrialRequest(
        count,
        lease_seconds,
        request.worker,
        request.request_id,
        request.key,
        arms,
        request.prefetch,
    )


def parse_results(request: pb.ReportRequest) -> list[TrialResult]:
    """Return the request's inline result, if it has one, followed by its `results`."""
    has_inline = bool(request.trial_id or request.WhichOneof("outcome") or request.metadata_json)
    result_count = len(request.results) + has_inline
    limits.validate_at_most("results", result_count, limits.MAX_TRIALS_PER_CALL, "trials")
    inline_results = [_parse_result(request)] if has_inline or not result_count else []
    return [*inline_results, *map(_parse_result, request.results)]


def _parse_result(message: pb.Result | pb.ReportRequest) -> TrialResult:
    if not (trial_id := message.trial_id):
        raise InvalidArgument("trial_id: is required")
    match message.WhichOneof("outcome"):
        case "reward":
            result = TrialResult.from_reward(trial_id, message.reward, message.metadata_json)
        case "failure":
            result = TrialResult.from_failure(
                trial_id, message.failure, message.metadata_json, message.expected
            )
        case "release" if message.release:
            return TrialResult.from_release(trial_id, message.retry_after_seconds)
        case "withdraw" if isinstance(message, pb.Result) and message.withdraw:
            return TrialResult.from_withdrawal(trial_id)
        case _:
            raise InvalidArgument(
                f"reward: trial {limits.quote(trial_id)} has none; set reward, failure or release"
            )
    if message.HasField("cost"):
        result.cost = limits.validate_range("cost", message.cost, limits.MAX_COST)
    if message.HasField("seconds"):
        result.seconds = limits.validate_range("seconds", message.seconds, math.inf)
    return result


def write_assignment(response: pb.NextArmResponse, assignment: TrialAssignment) -> None:
    arms = assignment.arms
    add_trial = response.trials.add
    for trial in assignment.trials:
        add_trial(
            id=trial.id, arm=arms[trial.arm].name, seed=trial.seed, params_json=trial.params or None
        )
    for arm_index in {trial.arm for trial in assignment.trials if not trial.params}:
        if params := arms[arm_index].default_params:
            response.params_json[arms[arm_index].name] = params
    if not assignment.trials:
        response.finished = assignment.is_finished
        response.wait = not assignment.is_finished
        response.deferred = assignment.is_deferred
    if assignment.target:
        response.target, direction = assignment.target
        response.direction = _build_direction_proto(direction)
    if assignment.start_within_seconds is not None:
        response.start_within_seconds = assignment.start_within_seconds
    if assignment.outage:
        response.outage.CopyFrom(_build_outage_proto(assignment.outage, arms))
        response.has_reward = assignment.has_reward


def _build_direction_proto(direction: Direction) -> pb.Direction.ValueType:
    return pb.Direction.Value(f"DIRECTION_{direction.upper()}")


def _build_outage_proto(outage: Outage, arms: tuple[Arm, ...]) -> pb.Outage:
    return pb.Outage(
        arm=None if outage.arm is None else arms[outage.arm].name,
        host=outage.host,
        started=outage.started,
        failures=outage.failure_count,
        reason=outage.reason,
    )


def build_watch_response(page: EventPage, include_outages: bool) -> pb.WatchStudyResponse:
    response = pb.WatchStudyResponse(last=page.is_last)
    for event in page.events:
        if event.kind in ("outage", "recovery") and not include_outages:
            continue
        response.events.add(
            sequence=event.sequence,
            kind=pb.EventKind.Value(f"EVENT_KIND_{event.kind.upper()}"),
            time=event.time,
            trials=event.trial_count,
            arm="" if event.arm is None else page.arms[event.arm].name,
            trial_id=event.trial_id,
            reward=event.reward,
            host=event.host,
            reason=event.reason,
        )
    return response


async def build_study_proto(status: StudyStatus) -> pb.Study:
    settings = status.stored.settings
    summary = status.stored.summary
    stats = status.stored.policy_stats
    message = pb.Study(
        name=status.stored.name,
        id=status.stored.id,
        policy=settings.policy,
        policy_options_json=json.dumps(settings.policy_options),
        sampler=settings.sampler,
        direction=_build_direction_proto(settings.direction),
        budget=settings.budget,
        target=settings.target,
        seed=settings.seed,
        max_seconds=settings.max_seconds,
        max_cost=settings.max_cost,
        max_trials_without_improvement=settings.max_trials_without_improvement,
        prior=settings.prior.study_names if settings.prior else (),
        finished=summary.is_finished(settings),
        finish_reason=summary.get_finish_reason(settings) or "",
        cost=summary.cost_used,
        trials_without_improvement=summary.stale_result_count,
        started=summary.first_trial_time,
        leader_explanation=explain_leader(settings, summary, stats),
        leader="" if stats.leader is None else settings.arms[stats.leader].name,
        outages=[_build_outage_proto(o, settings.arms) for o in summary.outage_state.outages],
        spent=summary.budget_used,
        rounds=stats.counters.rounds,
        leader_changes=stats.counters.leader_changes,
    )
    if status.best_trial:
        write_trial(message.best, status.best_trial, settings.arms)
    time_slicer = TimeSlicer()
    for index, (arm, totals) in enumerate(zip(settings.arms, summary.arms, strict=True)):
        await time_slicer.yield_if_due()
        duels = stats.counters.duels[index]
        message.arms.add(
            name=arm.name,
            params_json=arm.params,
            space=build_space_proto(arm.space) if arm.space else None,
            paused=totals.paused,
            suspended_until=status.suspension_end_by_arm.get(index),
            open=totals.open,
            completed=totals.completed,
            failed=totals.failed,
            released=totals.released,
            expired=totals.expired,
            voided=totals.voided,
            seconds=totals.seconds,
            cost=totals.cost,
            best_reward=settings.convert_to_reward(totals.best_score),
            qomax=settings.convert_to_reward(stats.qomax[index] if stats.qomax else None),
            duels=pb.Duels(won=duels.won, tied=duels.tied, lost=duels.lost, forced=duels.forced),
        )
    return message
