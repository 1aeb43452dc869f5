"""Administrative changes to a running study: arms, spaces, limits and voided trials."""

from collections.abc import Iterable, Sequence
from typing import override

from msgspec import msgpack
from msgspec.structs import replace

from qomax_server.errors import Conflict, InvalidArgument
from qomax_server.study import limits
from qomax_server.study.arm import (
    Arm,
    encode_json,
    prefix_errors_with_arm,
    validate_arms,
    validate_total_size,
)
from qomax_server.study.journal import (
    ArmsAdded,
    ArmsSuspended,
    BudgetSet,
    JournalRecord,
    PolicyState,
    SpaceChanged,
)
from qomax_server.study.limits import quote
from qomax_server.study.requests import validate_trial_ids
from qomax_server.study.settings import Settings
from qomax_server.study.stopping import LimitValues, validate_limits
from qomax_server.study.transaction import Command, ReadSet, StudyTransaction
from qomax_server.study.trial import parse_trial_number


class UpdateStudy(Command[None], frozen=True, kw_only=True):
    add_arms: Sequence[Arm] = ()
    update_spaces: Sequence[Arm] = ()
    pause_arms: Sequence[str] = ()
    resume_arms: Sequence[str] = ()
    new_limits: LimitValues = frozendict()
    request_id: str = ""

    def __post_init__(self) -> None:
        validate_arms("add_arms", self.add_arms)
        validate_arms("update_spaces", self.update_spaces)
        limits.validate_at_most("pause_arms", len(self.pause_arms), limits.MAX_ARM_COUNT, "arms")
        limits.validate_at_most("resume_arms", len(self.resume_arms), limits.MAX_ARM_COUNT, "arms")
        limits.validate_text("request_id", self.request_id)
        validate_limits(self.new_limits)
        if overlap := set(self.pause_arms) & set(self.resume_arms):
            raise InvalidArgument(f"pause_arms: {quote(min(overlap))} is in resume_arms too")

    @property
    def idempotency_key(self) -> str:
        return self.request_id and f"u:{self.request_id}"

    @property
    @override
    def read_set(self) -> ReadSet:
        return ReadSet(idempotency_keys=[self.idempotency_key])

    @override
    def apply(self, transaction: StudyTransaction) -> None:
        if self.idempotency_key in transaction.idempotency_keys:
            return
        study = transaction.study
        new_arms = _filter_new_arms(study.settings, self.add_arms)
        settings = replace(study.settings, arms=(*study.settings.arms, *new_arms))

        records: list[JournalRecord] = []
        if new_arms:
            validate_total_size("add_arms", settings.arms)
            records.append(ArmsAdded(len(new_arms)))
        arms = list(settings.arms)
        indices = settings.get_arm_indices("update_spaces", [a.name for a in self.update_spaces])
        for index, update in zip(indices, self.update_spaces, strict=True):
            if (arm := _replace_space(arms[index], update)) != arms[index]:
                validate_arms("update_spaces", [arm])
                arms[index] = arm
                records.append(SpaceChanged(index))
        if indices:
            validate_total_size("update_spaces", arms)
            settings = replace(settings, arms=tuple(arms))
        paused_arms = {arm for arm, totals in enumerate(study.summary.arms) if totals.paused}
        arms_to_pause = set(settings.get_arm_indices("pause_arms", self.pause_arms)) - paused_arms
        requested_arms = settings.get_arm_indices("resume_arms", self.resume_arms)
        arms_to_resume = paused_arms.intersection(requested_arms)
        if arms_to_pause or arms_to_resume:
            # One record for all arms, because each record costs the policy a pass over its arms.
            records.append(ArmsSuspended(sorted(arms_to_pause), sorted(arms_to_resume)))
        previous_limits = {n: getattr(settings, n) for n in self.new_limits if n != "budget"}
        initial_limits = previous_limits | settings.initial_limits
        settings = replace(settings, initial_limits=initial_limits, **self.new_limits)
        if settings.budget != study.settings.budget:
            records.append(BudgetSet(settings.budget))

        if new_arms or settings.budget != study.settings.budget:
            # The policy may reject these changes, so apply the records to a copy first.
            policy = study.policy_state.policy
            policy_copy = msgpack.decode(msgpack.encode(policy), type=type(policy))
            state_copy = PolicyState(policy_copy, top_scores=[])
            for record in records:
                record.apply(state_copy)

        transaction.update_settings(settings)
        for record in records:
            transaction.apply_record(record)
        transaction.set_paused_flags(arms_to_pause, arms_to_resume)
        for arm_index in requested_arms:
            transaction.end_suspension(arm_index)
        if self.idempotency_key:
            transaction.save_idempotency_key(self.idempotency_key, range(0))


class VoidTrials(Command[None], frozen=True):
    trial_ids: Sequence[str]

    def __post_init__(self) -> None:
        validate_trial_ids(self.trial_ids)

    @property
    @override
    def read_set(self) -> ReadSet:
        return ReadSet([parse_trial_number(trial_id) for trial_id in self.trial_ids])

    @override
    def apply(self, transaction: StudyTransaction) -> None:
        trials = [
            transaction.get_trial(parse_trial_number(trial_id), trial_id)
            for trial_id in self.trial_ids
        ]
        for trial in trials:
            if trial.state == "open":
                raise InvalidArgument(f"trial_ids: {quote(trial.id)} is open; release it instead")
        outage_state = transaction.study.summary.outage_state
        numbers = {trial.number for trial in trials}
        for failure in outage_state.held_failures.copy():
            if failure.number in numbers:
                outage_state.held_failures.remove(failure)
                transaction.cancel_pull(failure.arm, failure.number, params=None)
        for trial in trials:
            if trial.state != "voided":
                transaction.transition_trial(trial, "voided")


def _filter_new_arms(settings: Settings, arms: Iterable[Arm]) -> list[Arm]:
    existing = {arm.name: arm for arm in settings.arms}
    for arm in arms:
        if arm.name in existing and (difference := existing[arm.name].find_difference(arm)):
            raise Conflict(
                f"add_arms: the study has {quote(arm.name)} with other params: it has {difference}"
            )
    return [arm for arm in arms if arm.name not in existing]


def _replace_space(arm: Arm, update: Arm) -> Arm:
    """Return `arm` with the space of `update`. Constants stay unless `update` redefines them."""
    with prefix_errors_with_arm("update_spaces", arm.name):
        parameters = update.get_search_space().parameters
        constants = {k: v for k, v in arm.get_constants().items() if k not in parameters}
        params = encode_json(constants | update.get_constants())
    updated_arm = Arm(arm.name, params, update.space or "{}", original=arm.original or arm)
    return updated_arm if replace(arm, original=None).find_difference(updated_arm) else arm
