"""Conversion between configurations and points: rows of positions in the unit interval."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qomax_server.samplers.domains import LINEAR_OFFSET_FACTOR, Choices, Grid, Interval
from qomax_server.samplers.space import Int, Params, SearchSpace

type Array = NDArray[np.float64]
type Mask = NDArray[np.bool_]

INACTIVE_NUMBER = 0.5
"""The position of an inactive numeric parameter: the nearest, on average, to an active one."""

INACTIVE_CHOICE = -1.0
"""The position of an inactive categorical parameter, which differs from every choice."""

KEY_RESOLUTION = 1e-13
"""Coarser than the rounding error of decoding a point and encoding it again."""


def compute_point_key(point: Array) -> bytes:
    """Return a hashable key that is equal for points of the same configuration."""
    return np.rint(point / KEY_RESOLUTION).tobytes()


class Encoder:
    """Maps the configurations of `space` to points with one column per axis."""

    def __init__(self, space: SearchSpace) -> None:
        self._axes = space.axes
        domains = [axis.domain for axis in space.axes]
        self.is_categorical: Mask = np.array([isinstance(domain, Choices) for domain in domains])
        self.is_integer: Mask = np.array(
            [isinstance(space.parameters[axis.name], Int) for axis in space.axes]
        )
        self._inactive = np.where(self.is_categorical, INACTIVE_CHOICE, INACTIVE_NUMBER)
        self._discrete = np.flatnonzero([not isinstance(domain, Interval) for domain in domains])
        self._counts = np.array([float(domain.count) for domain in domains])
        self._offsets = np.array(
            [
                domain.offset if isinstance(domain, Grid) else domain.count * LINEAR_OFFSET_FACTOR
                for domain in domains
            ]
        )[self._discrete]
        self._spans = np.log1p(self._counts[self._discrete] / self._offsets)
        self._conditions: list[tuple[int, int, Mask]] = []
        for child, axis in enumerate(space.axes):
            for parent, choices in axis.conditions.items():
                is_allowed = np.zeros(int(self._counts[parent]), dtype=bool)
                is_allowed[list(choices)] = True
                self._conditions.append((child, parent, is_allowed))

    def encode(self, configurations: Sequence[Params]) -> Array:
        """Return one point per configuration."""
        columns = [
            [domain.encode(params[name]) if name in params else fill for params in configurations]
            for (name, domain, _), fill in zip(self._axes, self._inactive.tolist(), strict=True)
        ]
        return np.array(columns).T.copy()

    def decode(self, point: Array, is_active: Mask) -> Params:
        """Return the configuration at a row of the results of `snap`."""
        entries = zip(self._axes, point.tolist(), is_active.tolist(), strict=True)
        return {axis.name: axis.domain.decode(position) for axis, position, used in entries if used}

    def round_points(self, points: Array) -> tuple[Array, Mask]:
        """Return the points of the nearest configurations, and which of their axes are active."""
        points = points.clip(0, 1)
        indices = np.floor(np.expm1(points[:, self._discrete] * self._spans) * self._offsets)
        indices = np.minimum(indices, self._counts[self._discrete] - 1)
        points[:, self._discrete] = np.log1p((indices + 0.5) / self._offsets) / self._spans
        is_active = np.ones(points.shape, dtype=bool)
        for child, parent, is_allowed in self._conditions:
            choices = (points[:, parent] * len(is_allowed)).astype(int)
            is_active[:, child] &= is_active[:, parent] & is_allowed[choices]
        return np.where(is_active, points, self._inactive), is_active
