"""A bounded set of the largest scores over all arms."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from qomax_server.policies.scores import FAILED_SCORE


class TopRewards(Struct, array_like=True):
    """All scores above `threshold`. Equal scores are evicted together, which favours no arm."""

    threshold: float = FAILED_SCORE
    entries: list[tuple[float, int]] = field(default_factory=list)
    """(score, arm) pairs, in ascending order."""

    def add_scores(self, arm: int, scores: Sequence[float], capacity: int) -> None:
        """Add `scores`, then raise the threshold until at most `capacity` entries remain."""
        threshold = self.threshold
        entries = self.entries
        if max(scores) <= threshold:
            return
        entries += [(score, arm) for score in scores if score > threshold]
        entries.sort()
        self.evict_scores(capacity)

    def evict_scores(self, capacity: int) -> None:
        entries = self.entries
        if len(entries) > capacity:
            self.threshold = entries[-capacity - 1][0]
            del entries[: bisect_right(entries, (self.threshold, math.inf))]

    def iterate_ranks(self) -> Iterator[tuple[int, int]]:
        """Yield (arm, rank) per distinct entry. The rank counts the scores at least as large."""
        previous_score = FAILED_SCORE
        previous_arm = -1
        rank = 0
        for index, (score, arm) in enumerate(self.entries):
            if score > previous_score:
                previous_score = score
                rank = len(self.entries) - index
            elif arm == previous_arm:
                continue
            previous_arm = arm
            yield arm, rank
