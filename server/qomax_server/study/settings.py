"""A study's settings, and the comparison that lets a second request join an existing study."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from qomax_server.errors import Conflict, InvalidArgument
from qomax_server.policies import FAILED_SCORE, parse_options
from qomax_server.samplers.arm_sampler import MAX_FINGERPRINT_COUNT
from qomax_server.samplers.tasks import DEFAULT_SAMPLER, SamplerName
from qomax_server.study import limits
from qomax_server.study.arm import Arm, validate_arms
from qomax_server.study.limits import quote
from qomax_server.study.priors import Prior
from qomax_server.study.stopping import OPTIONAL_LIMITS, validate_limits

SMALL_BUDGET_PER_ARM = 50
SEARCH_SPACE_POLICY = "rising-rank"

type Direction = Literal["maximize", "minimize"]


class Settings(Struct, frozen=True, kw_only=True, dict=True):
    arms: tuple[Arm, ...]
    policy: str
    policy_options: dict[str, Any]
    sampler: SamplerName
    direction: Direction
    budget: int | None
    target: float | None
    seed: int
    initial_arm_count: int
    initial_budget: int | None
    max_seconds: float | None = None
    max_cost: float | None = None
    max_trials_without_improvement: int | None = None
    initial_limits: dict[str, float | None] = field(default_factory=dict)
    """The value at creation of each of the `OPTIONAL_LIMITS` that was updated since."""
    prior: Prior | None = None

    @property
    def has_had_cost_limit(self) -> bool:
        """Whether `max_seconds` or `max_cost` is set now, or was set at creation."""
        initial = self.initial_limits
        return bool(
            self.max_seconds
            or self.max_cost
            or initial.get("max_seconds")
            or initial.get("max_cost")
        )

    @property
    def uses_reported_cost(self) -> bool:
        return self.policy_options.get("cost") == "reported"

    @property
    def sign(self) -> int:
        """The factor that converts a reward to a score, for which larger is better."""
        return 1 if self.direction == "maximize" else -1

    def convert_to_reward(self, score: float | None) -> float | None:
        """Return the reward for `score`, or None if it is None or `FAILED_SCORE`."""
        return None if score is None or score == FAILED_SCORE else self.sign * score

    @cached_property
    def arm_index_by_name(self) -> Mapping[str, int]:
        return {arm.name: index for index, arm in enumerate(self.arms)}

    @cached_property
    def has_exhaustible_arm(self) -> bool:
        """Whether a sampler can find that it has tried every configuration."""
        sizes = (arm.get_search_space().size for arm in self.arms if arm.space)
        return any(size <= MAX_FINGERPRINT_COUNT for size in sizes)

    def get_arm_indices(self, field_name: str, names: Iterable[str]) -> list[int]:
        """Return the index of each arm, or raise `InvalidArgument` for `field_name`."""
        try:
            return list(map(self.arm_index_by_name.__getitem__, names))
        except KeyError as error:
            raise InvalidArgument(
                f"{field_name}: the study has no arm {quote(error.args[0])}"
            ) from None


class StudySpec(Struct, frozen=True, kw_only=True):
    """A request to create a study, or to join it if it exists."""

    arms: Sequence[Arm]
    policy: str | None = None
    policy_options: Mapping[str, Any] = frozendict()
    sampler: SamplerName = DEFAULT_SAMPLER
    direction: Direction = "maximize"
    budget: int | None = None
    target: float | None = None
    seed: int | None = None
    max_seconds: float | None = None
    max_cost: float | None = None
    max_trials_without_improvement: int | None = None
    prior: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.arms:
            raise InvalidArgument("arms: give at least one")
        validate_arms("arms", self.arms)
        validate_limits({name: getattr(self, name) for name in ("budget", *OPTIONAL_LIMITS)})
        limits.validate_at_most("prior", len(self.prior), limits.MAX_PRIOR_STUDY_COUNT, "studies")
        for name in self.prior:
            limits.validate_name("prior", name)
        if self.sampler not in (names := get_args(SamplerName.__value__)):
            raise InvalidArgument(
                f"sampler: {quote(self.sampler)} is unknown; use one of {', '.join(names)}"
            )

    def resolve_settings(self, default_seed: int) -> Settings:
        """Apply the defaults to the fields that the request omits. The caller adds the prior."""
        policy, policy_options = self._resolve_policy()
        return Settings(
            arms=tuple(self.arms),
            policy=policy,
            policy_options=policy_options,
            sampler=self.sampler,
            direction=self.direction,
            budget=self.budget,
            target=self.target,
            seed=default_seed if self.seed is None else self.seed,
            initial_arm_count=len(self.arms),
            initial_budget=self.budget,
            max_seconds=self.max_seconds,
            max_cost=self.max_cost,
            max_trials_without_improvement=self.max_trials_without_improvement,
        )

    def validate_matches_settings(self, study_name: str, settings: Settings) -> None:
        """Raise `Conflict` unless each field matches the initial or the current settings."""
        if differences := "; ".join(self._list_differences(settings)):
            raise Conflict(
                f"study {quote(study_name)} exists with other settings ({differences}). "
                "Use its settings or another name, or update or delete it"
            )

    def _resolve_policy(self) -> tuple[str, dict[str, Any]]:
        policy = self.policy or self._select_default_policy()
        options = _resolve_options(policy, self.policy_options)
        if "cost" in options and "cost" not in self.policy_options:
            if self.max_cost is not None:
                options["cost"] = "reported"
            elif self.max_seconds is not None:
                options["cost"] = "time"
        return policy, options

    def _select_default_policy(self) -> str:
        if any(arm.space for arm in self.arms):
            return SEARCH_SPACE_POLICY
        if self.prior or self.max_seconds is not None or self.max_cost is not None:
            return "tail-rank"
        # `qomax-sda` would spend most of a small budget on its forced rounds.
        is_small = self.budget is not None and self.budget < SMALL_BUDGET_PER_ARM * len(self.arms)
        return "tail-rank" if is_small else "qomax-sda"

    def _list_differences(self, stored: Settings) -> Iterable[str]:
        if _find_arm_difference(self.arms, stored.arms[: stored.initial_arm_count]) and (
            difference := _find_arm_difference(self.arms, stored.arms)
        ):
            yield f"arms: {difference}"
        # The default policy depends on the initial settings, not on the current ones.
        initial_arms = [arm.original or arm for arm in stored.arms[: stored.initial_arm_count]]
        current_limits = {name: getattr(stored, name) for name in ("budget", *OPTIONAL_LIMITS)}
        initial_limits = current_limits | stored.initial_limits | {"budget": stored.initial_budget}
        prior = stored.prior.study_names if stored.prior else ()
        initial_spec = replace(self, arms=initial_arms, prior=prior, **initial_limits)
        policy, policy_options = initial_spec._resolve_policy()
        pairs: dict[str, tuple[object, object]] = {"policy": (policy, stored.policy)}
        if policy == stored.policy:
            stored_options = _resolve_options(policy, stored.policy_options)
            pairs["policy_options"] = policy_options, stored_options
        for name, initial_value in initial_limits.items():
            if getattr(self, name) != initial_value:
                pairs[name] = getattr(self, name), current_limits[name]
        if self.seed is not None:
            pairs["seed"] = self.seed, stored.seed
        pairs["sampler"] = self.sampler, stored.sampler
        pairs["direction"] = self.direction, stored.direction
        pairs["prior"] = sorted(set(self.prior)), sorted(set(prior))
        for name, (requested_value, stored_value) in pairs.items():
            if requested_value != stored_value:
                yield f"{name}: it has {stored_value}, not {requested_value}"


def _resolve_options(policy: str, options: Mapping[str, Any]) -> dict[str, Any]:
    return msgspec.structs.asdict(parse_options(policy, options))


def _find_arm_difference(requested_arms: Sequence[Arm], stored_arms: Sequence[Arm]) -> str | None:
    """Describe the first difference. Order is ignored: each worker may iterate over a set."""
    unmatched_arms = {arm.name: arm for arm in stored_arms}
    for arm in requested_arms:
        stored_arm = unmatched_arms.pop(arm.name, None)
        if stored_arm is None:
            return f"it has no {quote(arm.name)}"
        if difference := stored_arm.find_difference(arm):
            return f"its {quote(arm.name)} has {difference}"
    return f"it also has {quote(next(iter(unmatched_arms)))}" if unmatched_arms else None
