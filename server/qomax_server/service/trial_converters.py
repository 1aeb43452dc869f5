"""Convert between `TrialRecord` messages and trials, for listings and imports."""

import math
from typing import get_args

from qomax.v1 import qomax_pb2 as pb
from qomax_server.errors import InvalidArgument
from qomax_server.study import limits
from qomax_server.study.arm import Arm
from qomax_server.study.imports import ImportedTrial
from qomax_server.study.requests import TrialResult
from qomax_server.study.trial import Trial, TrialState

_COMPLETED_CODES = pb.TRIAL_STATE_COMPLETED, pb.TRIAL_STATE_UNSPECIFIED
_CODE_BY_STATE = frozendict(
    (state, pb.TrialState.Value(f"TRIAL_STATE_{state.upper()}"))
    for state in get_args(TrialState.__value__)
)


def parse_imported_trial(record: pb.TrialRecord) -> ImportedTrial:
    state = record.state
    reward = record.reward
    reason = None
    if state == pb.TRIAL_STATE_FAILED:
        reason = TrialResult.from_failure(record.id, record.reason).reason
    # Each access to `record` is slow, so `HasField` is called only for a value of 0.
    elif state not in _COMPLETED_CODES or not (reward or record.HasField("reward")):
        raise InvalidArgument(
            f"trials: {limits.quote(record.id)} is neither completed with a reward nor failed"
        )
    elif not math.isfinite(reward):
        reason = TrialResult.from_reward(record.id, reward).reason
    return ImportedTrial(
        record.id,
        record.arm,
        reward if reason is None else None,
        record.seed or (0 if record.HasField("seed") else None),
        record.worker,
        record.started,
        record.finished,
        record.params_json,
        record.cost if record.HasField("cost") else None,
        reason or "",
        record.metadata_json,
        record.source_id,
    )


def parse_state_filter(code: int) -> TrialState | None:
    state_by_code: dict[int, TrialState] = {code: state for state, code in _CODE_BY_STATE.items()}
    if code and code not in state_by_code:
        raise InvalidArgument(f"state: {code} is not a TrialState")
    return state_by_code.get(code)


def write_trial(record: pb.TrialRecord, trial: Trial, arms: tuple[Arm, ...]) -> None:
    """Fill the empty `record` in place, which is faster than constructing and copying one."""
    arm = arms[trial.arm]
    record.id = trial.id
    record.arm = arm.name
    record.state = _CODE_BY_STATE[trial.state]
    record.worker = trial.worker
    record.started = started = trial.started
    if trial.seed is not None:
        record.seed = trial.seed
    if trial.reward is not None:
        record.reward = trial.reward
    if (finished := trial.finished) is not None:
        # A closed trial is not shifted when the clock is set back, but may get a late result.
        record.finished = max(finished, started)
    if params := trial.params or arm.default_params:
        record.params_json = params
    if trial.cost is not None:
        record.cost = trial.cost
    if trial.reason:
        record.reason = trial.reason
    if trial.metadata:
        record.metadata_json = trial.metadata
    if trial.source_id:
        record.source_id = trial.source_id
