"""Enqueue a trial with given parameters, to run before the policy's own selections."""

import hashlib
import json
from typing import Any, override

from qomax_server.errors import InvalidArgument
from qomax_server.policies.prng import hash_counter
from qomax_server.study import limits
from qomax_server.study.arm import Arm, prefix_errors_with_arm
from qomax_server.study.journal import TrialEnqueued
from qomax_server.study.transaction import Command, ReadSet, StudyTransaction


class EnqueueTrial(Command[bool], frozen=True):
    """Return False if the same arm and parameters were enqueued before."""

    arm: str
    params: str
    """A JSON object. Missing parameters are sampled uniformly."""

    def __post_init__(self) -> None:
        limits.parse_json_object("params", self.params)

    @property
    def idempotency_key(self) -> str:
        params = json.loads(self.params or "{}", parse_float=_parse_number)
        text = json.dumps([self.arm, params], sort_keys=True)
        return f"e:{hashlib.sha256(text.encode()).hexdigest()}"

    @property
    @override
    def read_set(self) -> ReadSet:
        return ReadSet(idempotency_keys=[self.idempotency_key])

    @override
    def apply(self, transaction: StudyTransaction) -> bool:
        # Checked before the values, which may be outside a space that has changed since.
        if self.idempotency_key in transaction.idempotency_keys:
            return False
        settings = transaction.study.settings
        queue = transaction.study.policy_state.trial_queue
        [arm_index] = settings.get_arm_indices("arm", [self.arm])
        limits.validate_at_most(
            "study", len(queue.entries) + 1, limits.MAX_ENQUEUED_TRIALS, "enqueued trials"
        )
        seed = hash_counter(settings.seed, ~queue.next_id)
        with prefix_errors_with_arm("params", self.arm):
            params = _complete_params(
                settings.arms[arm_index], json.loads(self.params or "{}"), seed
            )
        transaction.apply_record(TrialEnqueued(arm_index, params))
        transaction.save_idempotency_key(self.idempotency_key, range(0))
        return True


def _complete_params(arm: Arm, params: dict[str, Any], seed: int) -> str:
    """Return the parameters to store with the trial. `params` may repeat the arm's constants."""
    for name, constant in arm.get_constants().items() if params else ():
        if (value := params.pop(name, constant)) != constant:
            raise InvalidArgument(
                f"parameter {limits.quote(name)}: value {value!r:.80} differs from "
                f"the constant {constant!r:.80}"
            )
    space = arm.get_search_space()
    configuration = space.sample(seed, params)
    return arm.encode_trial_params(space, [configuration])[0] if arm.space else ""


def _parse_number(text: str) -> float:
    """Parse 5.0 as 5, so that both spellings give the same idempotency key."""
    number = float(text)
    return int(number) if number.is_integer() else number
