"""Counter-based random numbers, which need no stored generator state."""

from collections.abc import Sequence

_MASK = 2**64 - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def hash_counter(seed: int, counter: int) -> int:
    """Return 64 pseudorandom bits, using the SplitMix64 finalizer.

    The constants are part of the stored format: replay and trial seeds depend on them.
    """
    bits = (seed * 0xD1342543DE82EF95 + (counter + 1) * _GOLDEN_GAMMA) & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


def choose_random_arm(arms: Sequence[int], seed: int, counter: int) -> int:
    return arms[hash_counter(seed, counter) % len(arms)]


def argmax_random_tie(arms: Sequence[int], indices: list[float], seed: int, counter: int) -> int:
    """Return the arm with the largest index, breaking ties uniformly at random."""
    max_index = max(indices)
    if indices.count(max_index) == 1:
        return arms[indices.index(max_index)]
    tied_arms = [arm for arm, index in zip(arms, indices, strict=True) if index == max_index]
    return choose_random_arm(tied_arms, seed, counter)
