"""The stored form of a study's settings."""

from typing import Any

from msgspec import Struct, field, msgpack

from qomax_server.samplers.tasks import SamplerName
from qomax_server.store.codec.blobs import decode_blob, encode_blob
from qomax_server.study.arm import Arm
from qomax_server.study.priors import Prior
from qomax_server.study.settings import Direction, Settings


class _StoredSettings(Struct, omit_defaults=True):
    arms: tuple[Arm, ...]
    policy: str
    policy_options: dict[str, Any]
    direction: Direction
    budget: int | None
    target: float | None
    seed: int
    first_arms: int
    first_budget: int | None
    sampler: SamplerName = "gaussian-process"
    max_seconds: float | None = None
    max_cost: float | None = None
    max_trials_without_improvement: int | None = None
    initial_limits: dict[str, float | None] = field(default_factory=dict)
    prior: Prior | None = None


_decode_settings = msgpack.Decoder(_StoredSettings).decode


def encode_settings(settings: Settings) -> bytes:
    return encode_blob(
        _StoredSettings(
            arms=settings.arms,
            policy=settings.policy,
            policy_options=settings.policy_options,
            direction=settings.direction,
            budget=settings.budget,
            target=settings.target,
            seed=settings.seed,
            first_arms=settings.initial_arm_count,
            first_budget=settings.initial_budget,
            sampler=settings.sampler,
            max_seconds=settings.max_seconds,
            max_cost=settings.max_cost,
            max_trials_without_improvement=settings.max_trials_without_improvement,
            initial_limits=settings.initial_limits,
            prior=settings.prior,
        )
    )


def decode_settings(blob: bytes) -> Settings:
    stored = decode_blob(_decode_settings, blob)
    return Settings(
        arms=stored.arms,
        policy=stored.policy,
        policy_options=stored.policy_options,
        direction=stored.direction,
        budget=stored.budget,
        target=stored.target,
        seed=stored.seed,
        initial_arm_count=stored.first_arms,
        initial_budget=stored.first_budget,
        sampler=stored.sampler,
        max_seconds=stored.max_seconds,
        max_cost=stored.max_cost,
        max_trials_without_improvement=stored.max_trials_without_improvement,
        initial_limits=stored.initial_limits,
        prior=stored.prior,
    )
