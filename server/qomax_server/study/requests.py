"""The parts of requests that can be validated without the study."""

import math
from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from qomax_server.errors import InvalidArgument
from qomax_server.study import limits
from qomax_server.study.trial import TrialState, parse_trial_number


class TrialRequest(Struct, frozen=True, gc=False):
    count: int = 1
    lease_seconds: float = limits.DEFAULT_LEASE_SECONDS
    worker: str = ""
    request_id: str = ""
    key: str = ""
    arms: Sequence[str] | None = None
    """The arms that the worker can run. None means all."""
    is_prefetch: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.count <= limits.MAX_TRIALS_PER_CALL:
            raise InvalidArgument(
                f"count: must be from 1 to {limits.MAX_TRIALS_PER_CALL:,}, not {self.count}"
            )
        limits.validate_lease(self.lease_seconds)
        limits.validate_text("worker", self.worker)
        limits.validate_text("request_id", self.request_id)
        if self.arms is not None:
            if not self.arms:
                raise InvalidArgument("arms: the subset is empty; name an arm, or omit it for all")
            limits.validate_at_most("arms", len(self.arms), limits.MAX_ARM_COUNT, "arms")
        if self.key:
            limits.validate_text("key", self.key)
            if self.count > 1:
                raise InvalidArgument(f"key: names one trial, so count must be 1, not {self.count}")

    @property
    def idempotency_keys(self) -> list[str]:
        """The keys under which the assigned trial numbers are stored."""
        return [key for key in (self.stored_request_id, self.stored_key) if key]

    @property
    def stored_request_id(self) -> str:
        return self.request_id and f"n:{self.request_id}"

    @property
    def stored_key(self) -> str:
        return self.key and f"k:{self.key}"


class TrialResult(Struct, gc=False):
    trial_id: str
    number: int
    state: TrialState
    reward: float | None = None
    reason: str = ""
    metadata: str = ""
    is_expected: bool = False
    """Whether a failure is a deliberate outcome, which is never part of an outage."""
    cost: float | None = None
    seconds: float | None = None
    """The duration that the worker measured."""
    retry_after_seconds: float = 0
    is_withdrawal: bool = False
    """Whether a release is of a prefetched trial that never started."""

    @classmethod
    def from_reward(cls, trial_id: str, reward: float, metadata: str = "") -> Self:
        if not math.isfinite(reward):
            return cls.from_failure(trial_id, f"the reward was {reward}", metadata)
        if metadata:
            limits.parse_json_object("metadata", metadata)
        return cls(trial_id, parse_trial_number(trial_id), "completed", reward, "", metadata)

    @classmethod
    def from_failure(
        cls, trial_id: str, reason: str, metadata: str = "", is_expected: bool = False
    ) -> Self:
        if metadata:
            limits.parse_json_object("metadata", metadata)
        # The reason is often raw program output, so it is sanitized instead of rejected.
        reason = reason[: limits.MAX_REASON_LENGTH].replace("\0", "\N{REPLACEMENT CHARACTER}")
        return cls(
            trial_id, parse_trial_number(trial_id), "failed", None, reason, metadata, is_expected
        )

    @classmethod
    def from_release(cls, trial_id: str, retry_after_seconds: float = 0) -> Self:
        limits.validate_range("retry_after_seconds", retry_after_seconds, limits.MAX_LEASE_SECONDS)
        number = parse_trial_number(trial_id)
        return cls(trial_id, number, "released", retry_after_seconds=retry_after_seconds)

    @classmethod
    def from_withdrawal(cls, trial_id: str) -> Self:
        return cls(trial_id, parse_trial_number(trial_id), "released", is_withdrawal=True)


def validate_trial_ids(trial_ids: Sequence[str]) -> None:
    if not trial_ids:
        raise InvalidArgument("trial_ids: give at least one")
    limits.validate_at_most("trial_ids", len(trial_ids), limits.MAX_TRIALS_PER_CALL, "trials")
