"""Run one restart of a randomized number-partitioning heuristic, as a command for `qomax run`.

Usage: python partition.py HEURISTIC SEED

It splits 100 fixed 50-bit numbers into two sets with nearly equal sums. It prints one set, and then
the reward: how many times smaller its gap is than that of the Karmarkar-Karp method. A gap near
zero is about as likely as any other small one, so the reward has a power-law tail.
"""

import bisect
import itertools
import random
import sys
from collections.abc import Callable
from functools import partial

NUMBERS = random.Random(0).sample(range(2**50), 100)

type Subset = set[int]


def compute_gap(subset: Subset) -> int:
    """Return the absolute difference between the sums of `subset` and its complement."""
    return abs(2 * sum(subset) - sum(NUMBERS))


def partition_greedily(rng: random.Random) -> Subset:
    """Add each number to the subset with the smaller sum, in roughly descending order."""
    subsets: tuple[Subset, Subset] = set(), set()
    for number in sorted(NUMBERS, key=lambda number: -number * rng.uniform(0.5, 1)):
        min(subsets, key=sum).add(number)
    return subsets[0]


def partition_by_swaps(rng: random.Random) -> Subset:
    """Start from a random partition, and apply the best swap until none reduces the gap."""
    subset = set(rng.sample(NUMBERS, len(NUMBERS) // 2))
    while True:
        signed_gap = 2 * sum(subset) - sum(NUMBERS)
        pairs = itertools.product(sorted(subset), sorted(set(NUMBERS) - subset))
        pair = min(pairs, key=lambda pair: abs(signed_gap - 2 * (pair[0] - pair[1])))
        if compute_gap(swapped := subset ^ set(pair)) >= compute_gap(subset):
            return subset
        subset = swapped


def partition_by_differencing(rng: random.Random, perturbation_count: int) -> Subset:
    """Run Karmarkar-Karp: repeatedly replace the two largest numbers with their difference.

    The two numbers go to opposite subsets. At `perturbation_count` random steps, the third largest
    is used instead of the second.
    """
    parts = sorted((number, [number], list[int]()) for number in NUMBERS)
    perturbed_steps = rng.sample(range(3, len(NUMBERS) + 1), perturbation_count)
    while len(parts) > 1:
        second_index = -2 if len(parts) in perturbed_steps else -1
        larger_gap, major, minor = parts.pop()
        smaller_gap, other_major, other_minor = parts.pop(second_index)
        bisect.insort(parts, (larger_gap - smaller_gap, major + other_minor, minor + other_major))
    return set(parts[0][1])


HEURISTICS: dict[str, Callable[[random.Random], Subset]] = {
    "greedy": partition_greedily,
    "swaps": partition_by_swaps,
    "careful": partial(partition_by_differencing, perturbation_count=3),
    "bold": partial(partition_by_differencing, perturbation_count=8),
}


def compute_reward(subset: Subset) -> float:
    baseline = partition_by_differencing(random.Random(), perturbation_count=0)
    return compute_gap(baseline) / max(1, compute_gap(subset))


if __name__ == "__main__":
    subset = HEURISTICS[sys.argv[1]](random.Random(int(sys.argv[2])))
    print(*sorted(subset))
    print(compute_reward(subset))
