"""Reward distributions. Any frozen `scipy.stats` distribution is also a `Distribution`."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]


class SciPyDistribution(Protocol):
    """The methods of a frozen `scipy.stats` distribution that the lab calls."""

    def rvs(self, *, size: int, random_state: np.random.Generator) -> FloatArray: ...

    def isf(self, probabilities: FloatArray, /) -> FloatArray: ...


class Constant(Struct, frozen=True):
    """A distribution with a single value.

    Args:
        reward: The reward of every pull.
    """

    reward: float

    def rvs(self, *, size: int, random_state: np.random.Generator) -> FloatArray:
        return np.full(size, self.reward, dtype=float)


class Empirical(Struct, frozen=True):
    """A distribution that samples recorded rewards with replacement."""

    rewards: FloatArray

    def rvs(self, *, size: int, random_state: np.random.Generator) -> FloatArray:
        return self.rewards[random_state.integers(len(self.rewards), size=size)]


class Mixture(Struct, frozen=True):
    """A weighted mixture of distributions.

    Args:
        parts: Pairs of a weight and a distribution. The weights must sum to 1.
    """

    parts: Sequence[tuple[float, Distribution]]

    def rvs(self, *, size: int, random_state: np.random.Generator) -> FloatArray:
        weights = [weight for weight, _ in self.parts]
        part_indices = random_state.choice(len(self.parts), size, p=weights)
        samples = [part.rvs(size=size, random_state=random_state) for _, part in self.parts]
        return np.array(samples, dtype=float)[part_indices, np.arange(size)]


type Distribution = SciPyDistribution | Constant | Empirical | Mixture
