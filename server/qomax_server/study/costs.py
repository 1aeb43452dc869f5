"""Reserve the expected cost of open trials against a study's `max_cost`."""

from functools import cached_property

from qomax_server.study.summary import ArmTotals, Summary


class CostReservation:
    """The part of `max_cost` that is neither spent nor expected from open trials."""

    def __init__(self, summary: Summary, max_cost: float) -> None:
        self._totals = summary.arms
        self._remaining_cost = summary.compute_remaining_cost(max_cost)
        if summary.open_trial_count:
            self._remaining_cost -= sum(
                [t.open * self._estimate_cost(t) for t in summary.arms if t.open]
            )

    @property
    def is_exhausted(self) -> bool:
        return self._remaining_cost <= 0

    def reserve_trial(self, arm: int) -> None:
        """Reserve one more trial. If its cost is unknown, it is the last one of this call."""
        totals = self._totals[arm]
        is_known = totals.cost_count or totals.completed
        self._remaining_cost -= self._estimate_cost(totals) if is_known else self._remaining_cost

    def _estimate_cost(self, totals: ArmTotals) -> float:
        return totals.cost / totals.cost_count if totals.cost_count else self._default_cost

    @cached_property
    def _default_cost(self) -> float:
        """An arm with no reported cost is assumed to be as expensive as any other."""
        return max([t.cost / t.cost_count for t in self._totals if t.cost_count], default=0.0)
