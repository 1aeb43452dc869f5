"""Simulate one run, in which a policy spends a budget on arms with random rewards."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Literal

import numpy as np
from msgspec import Struct

from qomax_server.errors import InvalidArgument
from qomax_server.lab.distributions import Distribution, FloatArray
from qomax_server.policies import (
    FAILED_SCORE,
    ArmAllocation,
    Policy,
    create_policy,
    parse_policy_spec,
)

MAX_HORIZON = 10**7
MAX_WORKER_COUNT = 10_000
MAX_ARM_COUNT = 1000

type CostUnit = Literal["pulls", "time", "reported"]
"""What a horizon measures. The values are those of the policy option `cost`."""

_MAX_PULLS_PER_SELECTION = 2**16
# The overhead of one SciPy call equals the cost of about 1,000 samples.
_SAMPLE_BUFFER_SIZE = 2048


class RunResult(Struct, array_like=True):
    """The final state of one run."""

    pull_counts: list[int]
    best_reward: float
    stored_value_count: int


class Experiment(Struct, frozen=True):
    """The configuration that many runs share. The constructor validates it."""

    arms: Sequence[Distribution]
    policy_spec: str
    """A policy name with optional options, such as `qomax-sda:q=0.9,gamma=0.5`."""
    horizon: int
    worker_count: int = 1
    seed: int = 0
    task_index: int = 0
    """Experiments with different task indices have independent random streams."""
    pull_seconds: Sequence[float] = ()
    """The duration of a pull by arm, or empty if `horizon` is a pull count."""
    reported_costs: Sequence[float] = ()
    """The cost of a pull by arm. If it is not empty, `horizon` is a total cost."""

    def __post_init__(self) -> None:
        validate_range("arms", len(self.arms), minimum=1, maximum=MAX_ARM_COUNT)
        validate_range("horizon", self.horizon, minimum=1, maximum=MAX_HORIZON)
        validate_range("workers", self.worker_count, minimum=1, maximum=MAX_WORKER_COUNT)
        validate_range("seed", self.seed, minimum=0, maximum=2**64 - 1)
        min_cost = min(self.pull_costs)
        max_cost = max(self.pull_costs)
        if not max_cost <= self.horizon <= MAX_HORIZON * min_cost:
            raise InvalidArgument(
                f"horizon: {self.horizon:,} must allow one pull of the most expensive arm, which "
                f"uses {max_cost:g}, and at most {MAX_HORIZON:,} of the cheapest, which uses "
                f"{min_cost:g}"
            )
        self._create_policy(seed=0)  # Validates `policy_spec`.

    @property
    def pull_costs(self) -> Sequence[float]:
        """The amount of `horizon` that one pull uses, by arm."""
        return self.reported_costs or self.pull_seconds or [1] * len(self.arms)

    def run_trial_sequence(self, run_index: int) -> RunResult:
        """Simulate the run with `run_index`.

        An arm's n-th reward in a run is the same for every policy and worker count.
        """

        def create_rng(stream_index: int) -> np.random.Generator:
            spawn_key = self.task_index, run_index, stream_index
            return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=spawn_key))

        def create_reward_stream(arm: int) -> Iterator[float]:
            rng = create_rng(arm + 1)
            return self._buffer_samples(
                lambda size: self.arms[arm].rvs(size=size, random_state=rng)
            )

        rng = create_rng(0)
        policy = self._create_policy(seed=int(rng.integers(2**63)))
        reward_streams = [create_reward_stream(arm) for arm in range(len(self.arms))]
        budget = _Budget(self.horizon, self.pull_costs)
        if self.worker_count == 1:
            best_reward = _simulate_sequential(policy, reward_streams, budget)
        else:
            best_reward = _simulate_parallel(
                policy,
                reward_streams,
                budget,
                worker_count=self.worker_count,
                is_cost_reported=bool(self.reported_costs),
                duration_factors=self._buffer_samples(lambda size: rng.lognormal(size=size)),
            )
        return RunResult(
            pull_counts=list(policy.pull_counts),
            best_reward=best_reward,
            stored_value_count=policy.get_stats().stored_value_count,
        )

    def _create_policy(self, seed: int) -> Policy:
        name, options = parse_policy_spec(self.policy_spec)
        budget = round(self.horizon / fmean(self.pull_costs))
        return create_policy(name, len(self.arms), seed=seed, budget=budget, options=options)

    def _buffer_samples(self, draw_samples: Callable[[int], FloatArray]) -> Iterator[float]:
        """Return an infinite iterator over samples that are drawn in blocks."""
        sizes = itertools.repeat(min(self.horizon, _SAMPLE_BUFFER_SIZE))
        blocks = (draw_samples(size).astype(float).tolist() for size in sizes)
        return itertools.chain.from_iterable(blocks)


def validate_range(name: str, value: int, *, minimum: int, maximum: int) -> None:
    """Raise `InvalidArgument` unless `value` is from `minimum` to `maximum`, inclusive."""
    if not minimum <= value <= maximum:
        raise InvalidArgument(f"{name}: {value:,} is not between {minimum:,} and {maximum:,}")


class _Budget:
    """The unused part of a run's horizon. The run ends at the first pull that would exceed it."""

    def __init__(self, horizon: int, pull_costs: Sequence[float]) -> None:
        self.pull_costs = pull_costs
        self.min_cost = min(pull_costs)
        self.max_cost = max(pull_costs)
        # The tolerance absorbs rounding errors, so that 1 s allows ten pulls of 0.1 s.
        self.remaining = horizon + self.min_cost / 100

    def start_pulls(self, policy: Policy, limit: int) -> list[ArmAllocation]:
        """Start and return up to `limit` pulls. Return none if the budget is exhausted."""
        if self.remaining < self.min_cost:
            return []
        allocations = policy.select_arms(min(limit, int(self.remaining / self.max_cost)) or 1)
        for arm, count in allocations:
            self.remaining -= count * self.pull_costs[arm]
            if self.remaining < 0:
                return []
            policy.start_pulls(arm, count)
        return allocations


def _simulate_sequential(
    policy: Policy, reward_streams: list[Iterator[float]], budget: _Budget
) -> float:
    """Simulate one worker, and return the best reward."""
    best_reward = FAILED_SCORE
    while allocations := budget.start_pulls(policy, _MAX_PULLS_PER_SELECTION):
        for arm, count in allocations:
            rewards = list(itertools.islice(reward_streams[arm], count))
            policy.observe_scores(arm, rewards, count * budget.pull_costs[arm])
            best_reward = max(best_reward, *rewards)
    return best_reward


def _simulate_parallel(
    policy: Policy,
    reward_streams: list[Iterator[float]],
    budget: _Budget,
    *,
    worker_count: int,
    is_cost_reported: bool,
    duration_factors: Iterator[float],
) -> float:
    """Simulate concurrent workers as discrete events, and return the best reward."""
    best_reward = FAILED_SCORE
    now = 0.0
    pending_pulls: list[tuple[float, float, int]] = []  # A heap of (end time, duration, arm).
    while True:
        while (idle_count := worker_count - len(pending_pulls)) and (
            allocations := budget.start_pulls(policy, idle_count)
        ):
            for arm, count in allocations:
                for factor in itertools.islice(duration_factors, count):
                    seconds = factor * (1 if is_cost_reported else budget.pull_costs[arm])
                    heapq.heappush(pending_pulls, (now + seconds, seconds, arm))
        if not pending_pulls:
            return best_reward
        now, seconds, arm = heapq.heappop(pending_pulls)
        reward = next(reward_streams[arm])
        policy.observe_scores(
            arm, (reward,), budget.pull_costs[arm] if is_cost_reported else seconds
        )
        best_reward = max(best_reward, reward)
