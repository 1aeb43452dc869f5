"""Allocate many pulls at once, evenly or in fixed proportions."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence

type ArmAllocation = tuple[int, int]
"""An arm index and a pull count."""


MAX_SCANNED_ARM_COUNT = 32
"""Up to this many arms, a scan finds the next arm faster than an `ArmHeap`."""


class ArmHeap:
    """Finds the arm with the lowest key in amortized O(log n). Ties follow the order of `arms`.

    `get_key` returns inf for an arm that cannot be selected. A key may increase at any time, but
    `update_arm` must follow a decrease.
    """

    def __init__(self, arms: Iterable[int], get_key: Callable[[int], float]) -> None:
        self._order_by_arm = {arm: order for order, arm in enumerate(arms)}
        self._rebuild_heap(get_key)

    def find_min_arm(self, get_key: Callable[[int], float]) -> int | None:
        heap = self._heap
        while True:
            cached_key, order, arm = heap[0]
            if (key := get_key(arm)) == cached_key:
                return None if key == math.inf else arm
            heapq.heapreplace(heap, (key, order, arm))

    def update_arm(self, arm: int, get_key: Callable[[int], float]) -> None:
        if len(self._heap) > 2 * len(self._order_by_arm):
            self._rebuild_heap(get_key)
        elif arm in self._order_by_arm:
            heapq.heappush(self._heap, (get_key(arm), self._order_by_arm[arm], arm))

    def _rebuild_heap(self, get_key: Callable[[int], float]) -> None:
        self._heap = [(get_key(arm), order, arm) for arm, order in self._order_by_arm.items()]
        heapq.heapify(self._heap)


def allocate_evenly(
    limit: int, capacity_by_arm: Mapping[int, int], pull_counts: Sequence[int]
) -> list[ArmAllocation]:
    """Allocate up to `limit` pulls, each to the arm with the lowest pull count.

    Each capacity is at least 1. Ties follow the order of `capacity_by_arm`.
    """
    if limit == 1:
        return [(min(capacity_by_arm, key=pull_counts.__getitem__), 1)]
    if sum(capacity_by_arm.values()) <= limit:
        return list(capacity_by_arm.items())
    if len(capacity_by_arm) > 2 * limit:  # Only the `limit` arms with the fewest pulls can get one.
        candidates = set(heapq.nsmallest(limit, capacity_by_arm, key=pull_counts.__getitem__))
        capacity_by_arm = {arm: n for arm, n in capacity_by_arm.items() if arm in candidates}

    def compute_counts_at(level: int) -> list[int]:
        return [
            min(capacity, max(0, level - pull_counts[arm]))
            for arm, capacity in capacity_by_arm.items()
        ]

    min_level = min(pull_counts[arm] for arm in capacity_by_arm)
    levels = range(min_level, max(pull_counts[arm] for arm in capacity_by_arm) + limit)
    level = min_level + bisect_left(levels, limit, key=lambda level: sum(compute_counts_at(level)))
    base_counts = compute_counts_at(level - 1)
    remainder = limit - sum(base_counts)
    allocations = []
    for arm, count, max_count in zip(
        capacity_by_arm, base_counts, compute_counts_at(level), strict=True
    ):
        extra_count = min(remainder, max_count - count)
        remainder -= extra_count
        if count + extra_count:
            allocations.append((arm, count + extra_count))
    return allocations


def allocate_by_stride(
    limit: int, arms: Sequence[int], pull_counts: Sequence[int], strides: Sequence[float]
) -> list[ArmAllocation]:
    """Allocate `limit` pulls by stride scheduling.

    Each pull goes to the arm with the lowest pass value, which is its pull count times its stride.
    Ties follow the order of `arms`.
    """
    counts = {}
    if limit > len(arms):
        counts = _allocate_proportionally(limit - len(arms), arms, pull_counts, strides)
    heap = [
        ((pull_counts[arm] + counts.get(arm, 0)) * strides[arm], order, arm)
        for order, arm in enumerate(arms)
    ]
    heapq.heapify(heap)
    for _ in range(limit - sum(counts.values())):
        _, order, arm = heap[0]
        counts[arm] = count = counts.get(arm, 0) + 1
        heapq.heapreplace(heap, ((pull_counts[arm] + count) * strides[arm], order, arm))
    return list(counts.items())


def _allocate_proportionally(
    total: int, arms: Sequence[int], pull_counts: Sequence[int], strides: Sequence[float]
) -> dict[int, int]:
    """Return each arm's fractional share of `total` pulls, rounded down."""
    level = math.inf
    total_rate = 0.0
    for pass_value, arm in sorted([(pull_counts[arm] * strides[arm], arm) for arm in arms]):
        if pass_value >= level:
            break
        total += pull_counts[arm]
        total_rate += 1 / strides[arm]
        level = total / total_rate
    return {
        arm: count for arm in arms if (count := int(level / strides[arm]) - pull_counts[arm]) > 0
    }
