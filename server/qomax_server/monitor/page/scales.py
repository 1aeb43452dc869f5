"""Axis scales, which map values to positions from 0 to 1."""

import math
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Self

from qomax_server.formatting import shorten_name

_MAX_TICK_INTERVALS = 5
_MAX_CATEGORY_LABELS = 8
_CATEGORY_AXIS_CHARACTERS = 36


class Scale:
    """A linear or a symmetric logarithmic scale.

    The latter gives each power of ten one unit, on both sides of 0, and is linear below the
    power of ten under `min_magnitude`. It uses `Decimal`, because a reward range can overflow a
    float or be one ULP wide.
    """

    def __init__(
        self,
        minimum: float,
        maximum: float,
        *,
        is_logarithmic: bool = False,
        min_magnitude: float | None = None,
        is_integer: bool = False,
    ) -> None:
        self._bounds = (Decimal(repr(minimum)), Decimal(repr(maximum)))
        self._is_logarithmic = is_logarithmic and minimum < maximum
        self._is_integer = is_integer
        if self._is_logarithmic:
            self._min_exponent = Decimal(repr(min_magnitude or minimum)).adjusted()
        self._start = self._transform_value(minimum)
        self._stop = self._transform_value(maximum)
        if self._start == self._stop:
            margin = abs(self._start) / 10 or 1
            self._start -= margin
            self._stop += margin

    @classmethod
    def from_values(cls, values: Collection[float]) -> Self:
        """Fit a scale, which is logarithmic if a linear one would crowd many `values` near 0."""
        minimum = min(values, default=0)
        maximum = max(values, default=0)
        magnitudes = sorted([abs(value) for value in values if value]) or [1]
        lower_quartile = magnitudes[(len(magnitudes) - 1) // 4]
        # Values of both signs come arbitrarily close to 0 by chance.
        min_magnitude = lower_quartile if minimum < 0 < maximum else magnitudes[0]
        is_logarithmic = max(min_magnitude * 100, lower_quartile * 20) <= magnitudes[-1]
        return cls(minimum, maximum, is_logarithmic=is_logarithmic, min_magnitude=min_magnitude)

    def get_position(self, value: float) -> float:
        return self._normalize_coordinate(self._transform_value(value))

    def compute_ticks(self) -> dict[float, str]:
        """Return the labels of round values, by position."""
        if not self._is_logarithmic:
            values = self._list_round_values(self._start, self._stop, is_integer=self._is_integer)
            return {self._normalize_coordinate(value): _format_tick(value) for value in values}
        coordinates = self._list_round_values(self._start, self._stop, is_integer=True)
        if len(coordinates) < 2:  # The range includes at most one power of ten.
            values = self._list_round_values(*self._bounds, is_integer=self._is_integer)
            return {self.get_position(float(value)): _format_tick(value) for value in values}
        return {
            self._normalize_coordinate(tick): _format_tick(self._invert_coordinate(tick))
            for tick in coordinates
        }

    @staticmethod
    def _list_round_values(start: Decimal, stop: Decimal, *, is_integer: bool) -> list[Decimal]:
        min_step = max((stop - start) / _MAX_TICK_INTERVALS, Decimal(is_integer))
        steps = (Decimal(mantissa).scaleb(min_step.adjusted()) for mantissa in (1, 2, 5, 10))
        step = next(step for step in steps if step >= min_step)
        indices = range(math.ceil(start / step), math.floor(stop / step) + 1)
        return [step * index for index in indices]

    def _transform_value(self, value: float) -> Decimal:
        decimal = Decimal(repr(value))
        if not self._is_logarithmic:
            return decimal
        if not value or decimal.adjusted() < self._min_exponent:
            return decimal.scaleb(-self._min_exponent)
        return (Decimal(repr(math.log10(abs(value)))) - self._min_exponent + 1).copy_sign(decimal)

    def _invert_coordinate(self, coordinate: Decimal) -> Decimal:
        """Return the value at an integer coordinate."""
        if not coordinate:
            return coordinate
        return (Decimal(10) ** (abs(coordinate) - 1 + self._min_exponent)).copy_sign(coordinate)

    def _normalize_coordinate(self, coordinate: Decimal) -> float:
        return float((coordinate - self._start) / (self._stop - self._start))


class CategoryScale:
    """Gives each of `labels` an equal width. A value is an index, plus any jitter up to 0.5."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels

    def get_position(self, value: float) -> float:
        return (value + 0.5) / len(self._labels)

    def compute_ticks(self) -> dict[float, str]:
        step = math.ceil(len(self._labels) / _MAX_CATEGORY_LABELS)
        indices = range(0, len(self._labels), step)
        max_length = _CATEGORY_AXIS_CHARACTERS // len(indices)
        return {
            self.get_position(index): shorten_name(self._labels[index], max_length)
            for index in indices
        }


def _format_tick(value: Decimal) -> str:
    value = value.normalize()
    return f"{value:,f}" if -5 < value.adjusted() < 9 else f"{value:e}"
