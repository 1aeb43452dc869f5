"""Discretize a reward distribution, with the highest resolution in its upper tail."""

import math
from collections.abc import Iterable

import numpy as np

from qomax_server.lab.distributions import (
    Constant,
    Distribution,
    Empirical,
    FloatArray,
    Mixture,
    SciPyDistribution,
)
from qomax_server.policies import FAILED_SCORE

MIN_TAIL_PROBABILITY = 1e-12
"""The smallest tabulated probability. Below it, SciPy's 1 − p loses precision."""

_PROBABILITY_GRID = np.geomspace(1, MIN_TAIL_PROBABILITY, 10_000)


class TailTable:
    """The tabulated survival function of a distribution."""

    def __init__(self, distribution: Distribution) -> None:
        rewards, masses = _discretize_distribution(distribution)
        descending_order = np.argsort(-rewards)
        self.rewards = rewards[descending_order]
        self.tail_probabilities = np.minimum(1, np.cumsum(masses[descending_order]))
        """The total probability of each reward and of those at lower indices."""

    def get_tail_probability(self, threshold: float) -> float:
        """Return the probability that a reward is at least `threshold`."""
        reward_count = np.count_nonzero(self.rewards >= threshold)
        return float(self.tail_probabilities[reward_count - 1]) if reward_count else 0.0

    def get_upper_quantile(self, probability: float) -> float:
        """Return the largest reward whose tail probability is at least `probability`."""
        return float(self.rewards[np.searchsorted(self.tail_probabilities[:-1], probability)])

    def compute_expected_maximum(self, pull_count: float, failure_reward: float) -> float:
        """Return the expected maximum of `pull_count` pulls. A failure is `failure_reward`."""
        with np.errstate(divide="ignore"):
            maximum_tail = -np.expm1(pull_count * np.log1p(-self.tail_probabilities))
        return float(np.maximum(self.rewards, failure_reward) @ np.diff(maximum_tail, prepend=0))


def find_min_reward(tail_tables: Iterable[TailTable]) -> float:
    """Return the smallest reward of a successful pull, or 0 if every pull fails."""
    rewards = np.concatenate([table.rewards for table in tail_tables])
    successful_rewards = rewards[rewards > FAILED_SCORE]
    return float(successful_rewards.min()) if successful_rewards.size else 0.0


def _discretize_distribution(distribution: Distribution) -> tuple[FloatArray, FloatArray]:
    """Return an array of rewards and an array of their probability masses."""
    match distribution:
        case Constant(reward):
            return np.array([reward], dtype=float), np.ones(1)
        case Empirical(rewards):
            return rewards, np.full(len(rewards), 1 / len(rewards))
        case Mixture(parts):
            tables = [(weight, _discretize_distribution(part)) for weight, part in parts]
            return (
                np.concatenate([rewards for _, (rewards, _) in tables]),
                np.concatenate([weight * masses for weight, (_, masses) in tables]),
            )
        case _:
            rewards = distribution.isf(np.sqrt(_PROBABILITY_GRID[:-1] * _PROBABILITY_GRID[1:]))
            tail_mean = _extrapolate_tail_mean(distribution)
            return np.append(rewards, tail_mean), -np.diff(_PROBABILITY_GRID, append=0)


def _extrapolate_tail_mean(distribution: SciPyDistribution) -> float:
    """Return the mean reward beyond `MIN_TAIL_PROBABILITY`, assuming a power-law tail."""
    probabilities = np.array([10 * MIN_TAIL_PROBABILITY, MIN_TAIL_PROBABILITY])
    lower_quantile, upper_quantile = distribution.isf(probabilities)
    if lower_quantile <= 0:
        return float(upper_quantile)
    exponent = math.log10(upper_quantile / lower_quantile)
    return float(upper_quantile / (1 - exponent)) if exponent < 0.999 else math.inf
