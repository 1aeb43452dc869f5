"""Counting and indexing the configurations of a finite search space.

A dynamic program runs over the axes in order. Its state is a bit mask of the later axes that the
choices so far have deactivated.
"""

import math
from collections.abc import Sequence
from typing import Any

from qomax_server.samplers.conditions import Axis
from qomax_server.samplers.domains import Interval

MAX_TRANSITION_COUNT = 100_000
"""Bounds the work, which is exponential for densely interlocking conditions."""


class Enumeration:
    """A bijection between range(`size`) and the configurations, if `size` is finite."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.size: float = math.inf
        self._axes = axes
        self._child_masks = [0] * len(axes)
        self._branches: list[dict[int, Sequence[int]]] = []
        """By axis, its value indices, grouped by the mask of the children that they deactivate."""
        self._completion_counts: list[dict[int, int]] = []
        """By axis and state, the number of ways to assign the axes after it."""
        if not any(isinstance(axis.domain, Interval) for axis in axes):
            self._branches = [self._group_values(index) for index in range(len(axes))]
            self._count_configurations()

    def get_configuration(self, rank: int) -> dict[str, Any]:
        """Return the configuration at `rank`, which is in range(`size`)."""
        params = {}
        state = 0
        for index, (name, domain, _) in enumerate(self._axes):
            assert not isinstance(domain, Interval)
            for next_state, value_indices, value_count in self._list_transitions(index, state):
                completion_count = self._completion_counts[index][next_state]
                if rank < value_count * completion_count:
                    offset, rank = divmod(rank, completion_count)
                    if value_indices is not None:
                        params[name] = domain.get_value(value_indices[offset])
                    state = next_state
                    break
                rank -= value_count * completion_count
        return params

    def _group_values(self, index: int) -> dict[int, Sequence[int]]:
        value_indices = range(int(self._axes[index].domain.count))
        children = [
            (1 << child, axis.conditions[index])
            for child, axis in enumerate(self._axes)
            if index in axis.conditions
        ]
        if not children:
            return {0: value_indices}
        self._child_masks[index] = sum(bit for bit, _ in children)
        groups: dict[int, list[int]] = {}
        for value in value_indices:
            mask = sum(bit for bit, choices in children if value not in choices)
            groups.setdefault(mask, []).append(value)
        return dict(groups)

    def _list_transitions(
        self, index: int, state: int
    ) -> list[tuple[int, Sequence[int] | None, int]]:
        """List (next state, value indices or None if the axis is inactive, value count)."""
        if state >> index & 1:
            return [(state ^ 1 << index | self._child_masks[index], None, 1)]
        # `len` overflows on a range of 2**63 values or more.
        return [
            (state | mask, values, values.stop if isinstance(values, range) else len(values))
            for mask, values in self._branches[index].items()
        ]

    def _count_configurations(self) -> None:
        states = [{0}]
        transition_count = 0
        for index, branches in enumerate(self._branches):
            transition_count += len(states[index]) * len(branches)
            if transition_count > MAX_TRANSITION_COUNT:
                return
            states.append(
                {
                    step[0]
                    for state in states[index]
                    for step in self._list_transitions(index, state)
                }
            )
        counts = {0: 1}
        for index in reversed(range(len(self._axes))):
            self._completion_counts.insert(0, counts)
            counts = {
                state: sum(
                    value_count * counts[next_state]
                    for next_state, _, value_count in self._list_transitions(index, state)
                )
                for state in states[index]
            }
        self.size = counts[0]
