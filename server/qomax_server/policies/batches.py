"""QoMax-SDA's storage for one arm: batches that retain only their suffix maxima."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from qomax_server.policies.scores import FAILED_SCORE


def ceil(value: float) -> int:
    """Round `value` up, ignoring floating-point error just above an integer."""
    return math.ceil(value - 1e-9)


def compute_quantile[T: (int, float)](values: list[T], q: float) -> T:
    """Return the ⌈q·b⌉-th smallest of b values. For batch maxima, this is the QoMax."""
    return sorted(values)[max(1, ceil(q * len(values))) - 1]


class Batch(Struct, array_like=True, gc=False):
    """The (query, score) pairs whose score exceeds all later scores in the batch.

    `scores` is decreasing: the first is the batch maximum, and the last is the newest.
    """

    queries: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    def extend(self, new_scores: Iterable[float], max_pair_count: int) -> None:
        queries = self.queries
        scores = self.scores
        query = queries[-1] if queries else 0
        for score in new_scores:
            while scores and scores[-1] <= score:
                scores.pop()
                queries.pop()
            query += 1
            scores.append(score)
            queries.append(query)
            if len(scores) > max_pair_count:
                self._drop_inner_pair()

    def get_maximum_after(self, query: int) -> float:
        return self.scores[bisect_right(self.queries, query)]

    def find_last_query_above(self, threshold: float) -> int:
        """Return the last query whose score exceeds `threshold`, or 0 if there is none."""
        index = len(self.scores) - 1
        while index >= 0 and self.scores[index] <= threshold:
            index -= 1
        return self.queries[index] if index >= 0 else 0

    def _drop_inner_pair(self) -> None:
        """Drop the inner pair whose neighbours are closest in log-age."""
        next_query = self.queries[-1] + 1
        ages = [next_query - query for query in self.queries]
        gaps = [older / newer for older, newer in zip(ages, ages[2:], strict=False)]
        index = gaps.index(min(gaps)) + 1
        del self.queries[index], self.scores[index]


class Batches(Struct, array_like=True, eq=False):
    """One arm's batches, and the number of scores required to complete them."""

    added_late: bool = False
    """Whether the arm was added after round 1."""
    query_count: int = 0
    planned_batch_count: int = 0
    score_count: int = 0
    incomplete_batch_count: int = 0
    """The number of trailing batches that lack a score for the newest query."""
    batches: list[Batch] = field(default_factory=list)
    qomax: float = FAILED_SCORE
    """Updated whenever all batches are complete."""
    pair_count: int = 0
    """Updated with `qomax`."""

    @property
    def required_score_count(self) -> int:
        return self.query_count * self.planned_batch_count - self.score_count

    def start_query(self, min_batch_count: int) -> None:
        """Require one more score per batch, and new batches up to `min_batch_count`."""
        self.query_count += 1
        self.incomplete_batch_count = self.planned_batch_count
        self.planned_batch_count = max(self.planned_batch_count, min_batch_count)

    def add_scores(self, scores: Sequence[float], max_pair_count: int) -> None:
        """Add at most `required_score_count` scores."""
        batches = self.batches
        offset = min(self.incomplete_batch_count, len(scores))
        incomplete_batches = batches[len(batches) - self.incomplete_batch_count :]
        for batch, score in zip(incomplete_batches, scores, strict=False):
            batch.extend((score,), max_pair_count)
        self.incomplete_batch_count -= offset
        while offset < len(scores):
            last_batch_length = (self.score_count + offset) % self.query_count
            if not last_batch_length:
                batches.append(Batch())
            capacity = self.query_count - last_batch_length
            batches[-1].extend(scores[offset : offset + capacity], max_pair_count)
            offset += capacity
        self.score_count += len(scores)

    def add_complete_queries(self, scores: Sequence[float], max_pair_count: int) -> None:
        """Add several queries that create no batch. All batches must be complete."""
        for index, batch in enumerate(self.batches):
            batch.extend(scores[index :: self.planned_batch_count], max_pair_count)
        self.query_count += len(scores) // self.planned_batch_count
        self.score_count += len(scores)

    def get_maxima(self) -> list[float]:
        return [batch.scores[0] for batch in self.batches]

    def update_qomax(self, q: float) -> None:
        self.qomax = compute_quantile(self.get_maxima(), q)
        self.pair_count = sum([len(batch.scores) for batch in self.batches])

    def compute_recent_qomax(self, batch_count: int, query_count: int, q: float) -> float:
        """Return the QoMax of the last `query_count` queries of the first `batch_count` batches."""
        cutoff = self.query_count - query_count
        maxima = [batch.get_maximum_after(cutoff) for batch in self.batches[:batch_count]]
        return compute_quantile(maxima, q)

    def count_queries_above(
        self, threshold: float, batch_count: int, query_count: int, q: float
    ) -> int:
        """Return for how many more queries the recent QoMax is certain to exceed `threshold`."""
        queries = [batch.find_last_query_above(threshold) for batch in self.batches[:batch_count]]
        return compute_quantile(queries, q) + query_count - self.query_count - 1
