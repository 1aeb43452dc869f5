"""QoMax-SDA (Baudry, Russac and Kaufmann, 2022), extended to parallel workers.

A round fixes the number of scores required from each arm. Surplus scores wait in their arm's queue,
so the rounds do not depend on the worker count or on the order in which arms report.
"""

import heapq
import math
import sys
from collections.abc import Sequence
from typing import Annotated, cast, override

from msgspec import Meta, field

from qomax_server.policies.allocation import (
    MAX_SCANNED_ARM_COUNT,
    ArmAllocation,
    ArmHeap,
    allocate_evenly,
)
from qomax_server.policies.base import BasePolicy, Options, PolicyStats
from qomax_server.policies.batches import Batches, ceil
from qomax_server.policies.scores import FAILED_SCORE

MAX_QUEUE_LENGTH = 20_000

type Shape = tuple[int, int]
"""An arm's batch count and query count."""


class SDAOptions(Options, frozen=True):
    q: Annotated[float, Meta(gt=0, le=1)] = 0.5
    gamma: Annotated[float, Meta(ge=0.1, le=1)] = 2 / 3
    safeguards: bool = True


class QoMaxSDA(BasePolicy, kw_only=True, dict=True):
    options: SDAOptions
    arms: list[Batches] = field(default_factory=list)
    queues: list[list[float]] = field(default_factory=list)
    round: int = 0
    required_by_arm: dict[int, int] = field(default_factory=dict)
    """The score counts still required from active arms. The round ends when this is empty."""
    max_pair_count: int = sys.maxsize
    leader_only_round_count: int = 0
    """The number of later rounds that will query only the leader, unless it reaches a ceiling."""
    qomax: list[float] = field(default_factory=list)
    stored_pair_count: int = 0
    queued_score_count: int = 0
    """These three mirror `arms` and `queues`, so that `get_stats` takes constant time."""
    _heap = cast("ArmHeap | None", None)
    """An index of `required_by_arm`. It has no annotation, so that it is not a stored field."""

    @override
    def select_arms(self, limit: int) -> list[ArmAllocation]:
        required_by_arm = self.required_by_arm
        pending_counts = self.pending_counts
        if limit == 1 and len(required_by_arm) > MAX_SCANNED_ARM_COUNT:
            self._heap = self._heap or ArmHeap(required_by_arm, self._get_priority)
            arm = self._heap.find_min_arm(self._get_priority)
            return self._select_surplus_pulls(1) if arm is None else [(arm, 1)]
        if self.leader_only_round_count:
            [(leader, required_count)] = required_by_arm.items()
            later_count = self.leader_only_round_count * self.arms[leader].planned_batch_count
            required_by_arm = {leader: required_count + later_count}
        capacity_by_arm = {
            arm: required_count - pending_counts[arm]
            for arm, required_count in required_by_arm.items()
            if required_count > pending_counts[arm]
        }
        if not capacity_by_arm:
            return self._select_surplus_pulls(limit)
        return allocate_evenly(limit, capacity_by_arm, self.pull_counts)

    @override
    def start_pulls(self, arm: int, count: int) -> None:
        super().start_pulls(arm, count)
        if count < 0 and self._heap:
            self._heap.update_arm(arm, self._get_priority)

    @override
    def get_stats(self) -> PolicyStats:
        return PolicyStats(
            self.leader,
            self.counters,
            stored_value_count=self.stored_pair_count,
            queued_value_count=self.queued_score_count,
            qomax=self.qomax,
        )

    @override
    def _observe(self, arm: int, scores: Sequence[float], cost: float) -> None:
        self.queues[arm] += scores
        self.queued_score_count += len(scores)
        self._consume_queue(arm)
        self._advance_rounds()
        if (excess_count := len(self.queues[arm]) - MAX_QUEUE_LENGTH) > 0:
            del self.queues[arm][MAX_QUEUE_LENGTH:]
            self.queued_score_count -= excess_count

    @override
    def _extend_arm_state(self, count: int) -> None:
        self.arms += [Batches(added_late=self.round > 1) for _ in range(count)]
        self.queues += [[] for _ in range(count)]
        self.qomax += [FAILED_SCORE] * count

    @override
    def _handle_arms_change(self) -> None:
        self.leader_only_round_count = 0
        self._update_required_counts()
        self._advance_rounds()

    def _get_priority(self, arm: int) -> float:
        """Return the pull count of `arm`, or inf if all of its required pulls have started."""
        has_capacity = self.required_by_arm.get(arm, 0) > self.pending_counts[arm]
        return self.pull_counts[arm] if has_capacity else math.inf

    def _select_surplus_pulls(self, limit: int) -> list[ArmAllocation]:
        """Fill the queues in proportion to past demand. All required pulls are already pending."""
        total_pending_count = sum(self.pending_counts) + limit - 1
        fair_share = total_pending_count / len(self.active_arms)
        heap = []
        for order, arm in enumerate(self.active_arms):
            queue_length = len(self.queues[arm])
            max_length = total_pending_count if arm == self.leader else fair_share
            if arm in self.required_by_arm or queue_length < max_length:
                supply = queue_length + self.pending_counts[arm] + 1
                demand = self.arms[arm].score_count + 1
                heap.append((supply / demand, order, arm, supply, demand))
        heapq.heapify(heap)
        counts: dict[int, int] = {}
        for _ in range(limit):
            _, order, arm, supply, demand = heap[0]
            counts[arm] = counts.get(arm, 0) + 1
            heapq.heapreplace(heap, ((supply + 1) / demand, order, arm, supply + 1, demand))
        return list(counts.items())

    def _consume_queue(self, arm: int) -> None:
        batches = self.arms[arm]
        queue = self.queues[arm]
        required_count = batches.required_score_count
        if not (required_count and queue):
            return
        scores = queue[:required_count]
        batches.add_scores(scores, self.max_pair_count)
        self.queued_score_count -= len(scores)
        del queue[:required_count]
        if not (required_count := batches.required_score_count):
            self._update_qomax(arm)
            self.required_by_arm.pop(arm, None)
        elif arm in self.required_by_arm:
            self.required_by_arm[arm] = required_count

    def _update_qomax(self, arm: int) -> None:
        batches = self.arms[arm]
        self.stored_pair_count -= batches.pair_count
        batches.update_qomax(self.options.q)
        self.stored_pair_count += batches.pair_count
        self.qomax[arm] = batches.qomax

    def _update_required_counts(self) -> None:
        self._heap = None
        self.required_by_arm = {
            arm: count for arm in self.active_arms if (count := self.arms[arm].required_score_count)
        }
        for arm in list(self.required_by_arm):
            self._consume_queue(arm)

    def _advance_rounds(self) -> None:
        while self.active_arms and not self.required_by_arm:
            if self.round == 1 and self.options.safeguards:
                self._reset_if_all_failed()
            if self.leader_only_round_count:
                self._run_leader_only_rounds()
            self._start_round()
            self._update_required_counts()

    def _reset_if_all_failed(self) -> None:
        """Restart at round 1, so that a broken objective does not consume the forced rounds."""
        if all(maximum == FAILED_SCORE for arm in self.arms for maximum in arm.get_maxima()):
            self.arms = [Batches() for _ in self.arms]
            self.stored_pair_count = 0
            self.round = 0

    def _start_round(self) -> None:
        self.round += 1
        self.counters.rounds += 1
        max_batch_count = sys.maxsize
        if self.options.safeguards:
            log_score_count = math.log(max(3, sum([arm.score_count for arm in self.arms])))
            max_batch_count = ceil(2 * log_score_count)
            self.max_pair_count = ceil(3 * log_score_count) + 8

        leader = self._elect_leader()
        queried_arms, max_losing_qomax = self._run_duels(leader)
        is_leader_only = queried_arms == [leader]
        for batches in queried_arms:
            batch_count = ceil((batches.query_count + 1) ** self.options.gamma)
            batches.start_query(1 if is_leader_only else min(batch_count, max_batch_count))

        # The leader's top-up excludes late arms, which would get no pulls until it completed.
        previous_count = leader.planned_batch_count
        batch_counts = [
            self.arms[arm].planned_batch_count
            for arm in self.active_arms
            if not self.arms[arm].added_late
        ]
        leader.planned_batch_count = max([previous_count, *batch_counts])
        self.leader_only_round_count = 0
        if is_leader_only and max_losing_qomax and leader.planned_batch_count == previous_count:
            self.leader_only_round_count = self._count_leader_only_rounds(leader, max_losing_qomax)

    def _elect_leader(self) -> Batches:
        arms = self.arms
        max_query_count = max([arms[arm].query_count for arm in self.active_arms])
        leader = max(
            [arm for arm in self.active_arms if arms[arm].query_count == max_query_count],
            key=lambda arm: (arms[arm].qomax, arm == self.leader),
        )
        if max_query_count:
            self._set_leader(leader)
        return arms[leader]

    def _run_duels(self, leader: Batches) -> tuple[list[Batches], dict[Shape, float]]:
        """Return the arms to query, and the highest losing QoMax of each challenger shape."""
        obligation = self._compute_obligation(self.round)
        is_at_ceiling = self._is_at_ceiling(leader)
        leader_qomax: dict[Shape, float] = {}
        max_losing_qomax: dict[Shape, float] = {}
        queried_arms = []
        skip_leader = False
        for arm in self.active_arms:
            challenger = self.arms[arm]
            duels = self.counters.duels[arm]
            if challenger is leader:
                continue
            if challenger.query_count <= obligation:
                duels.forced += 1
                skip_leader = True
            else:
                shape = challenger.planned_batch_count, challenger.query_count
                if shape not in leader_qomax:
                    leader_qomax[shape] = leader.compute_recent_qomax(*shape, self.options.q)
                if challenger.qomax > leader_qomax[shape]:
                    duels.won += 1
                    skip_leader = True
                elif challenger.qomax == leader_qomax[shape] or is_at_ceiling:
                    duels.tied += 1
                else:
                    duels.lost += 1
                    previous_max = max_losing_qomax.get(shape, FAILED_SCORE)
                    max_losing_qomax[shape] = max(challenger.qomax, previous_max)
                    continue
            queried_arms.append(challenger)
        if leader.query_count <= obligation or not skip_leader:
            queried_arms.append(leader)
        return queried_arms, max_losing_qomax

    def _compute_obligation(self, round: int) -> float:
        """Return the sampling obligation: an arm with at most this many queries is forced."""
        return max(5, math.pow(math.log(round), 1 / self.options.gamma))

    def _is_at_ceiling(self, leader: Batches) -> bool:
        """Return whether all batch maxima are equal, so that more queries add no information."""
        maxima = leader.get_maxima()
        return self.options.safeguards and len(maxima) > 1 and min(maxima) == max(maxima)

    def _count_leader_only_rounds(
        self, leader: Batches, max_losing_qomax: dict[Shape, float]
    ) -> int:
        # Stop before a batch can reach `max_pair_count` and drop a pair that decides a duel.
        count = self.max_pair_count - max([len(batch.scores) for batch in leader.batches]) - 1
        for shape, qomax in max_losing_qomax.items():
            # The leader's query count already includes this round's query.
            count = min(count, leader.count_queries_above(qomax, *shape, self.options.q) + 1)
        min_query_count = min([query_count for _, query_count in max_losing_qomax])
        while count > 0 and min_query_count <= self._compute_obligation(self.round + count):
            count //= 2
        return max(0, count)

    def _run_leader_only_rounds(self) -> None:
        """Run several rounds at once, with the same outcome as running them one by one."""
        assert self.leader is not None
        leader = self.arms[self.leader]
        queue = self.queues[self.leader]
        batch_count = leader.planned_batch_count
        round_count = min(self.leader_only_round_count, len(queue) // batch_count)
        if not round_count:
            return
        scores = queue[: round_count * batch_count]
        maxima = leader.get_maxima()
        lowest_maximum = min(maxima)
        if max(lowest_maximum, *scores[maxima.index(lowest_maximum) :: batch_count]) >= max(maxima):
            return  # The lowest batch reaches the highest, so one of the rounds may have a ceiling.
        leader.add_complete_queries(scores, self.max_pair_count)
        self._update_qomax(self.leader)
        del queue[: len(scores)]
        self.queued_score_count -= len(scores)
        self.round += round_count
        self.counters.rounds += round_count
        for arm in self.active_arms:
            if arm != self.leader:
                self.counters.duels[arm].lost += round_count
