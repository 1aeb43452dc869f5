"""The values that one parameter can take, and their mapping to the unit interval.

A uniform position in [0, 1] decodes to a uniform value, or to a log-uniform one on a log scale.
"""

import copy
import json
import math
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any, TypeIs

type Domain = Interval | Grid | Choices

GRID_TOLERANCE = 1e-6
"""In steps: how far a float may be from a grid value and still match it."""

LINEAR_OFFSET_FACTOR = 2.0**60
"""With an offset this many times a grid's length, its log scale is linear in double precision."""

_DECIMAL_CONTEXT = Context(prec=80)


def is_finite_number(value: object) -> TypeIs[int | float]:
    """Return whether `value` is an int or a float, not a bool, within the range of floats."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    try:
        return math.isfinite(value)
    except OverflowError:
        return False


def format_key(value: Any) -> str:
    """Return canonical text for a JSON value. It differs between true, 1 and 1.0."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, sort_keys=True)
    return ascii(value)


class Interval:
    """The floats from `low` to `high`, where `low` < `high`."""

    def __init__(self, low: float, high: float, log: bool) -> None:
        self.low = low + 0.0  # Converts -0.0 to 0.0.
        self.high = high + 0.0
        self.count = math.inf
        self._log = log
        self._start = self._transform(low)
        self._span = self._transform(high) - self._start or 1.0

    def project(self, value: object) -> float:
        """Return `value` as a float. Raise ValueError if it is outside the interval."""
        if not is_finite_number(value) or not self.low <= value <= self.high:
            raise ValueError(f"is not a number from {self.low!r} to {self.high!r}")
        return value + 0.0

    def encode(self, value: float) -> float:
        return (self._transform(value) - self._start) / self._span

    def decode(self, position: float) -> float:
        if not 0 < position < 1:
            return self.low if position <= 0 else self.high
        transformed = self._start + position * self._span
        value = math.exp(transformed) if self._log else 2 * transformed
        return min(max(value, self.low), self.high)

    def _transform(self, value: float) -> float:
        # Halving keeps the span finite for bounds near the largest float.
        return math.log(value) if self._log else value / 2


class Grid:
    """The values `low`, `low` + `step`, ... up to `high`: ints if `low` is an int, else floats.

    Index i covers the positions from f(i) to f(i + 1), where f(x) = log1p(x / offset) / span.
    """

    def __init__(self, low: float, high: float, step: float, log: bool) -> None:
        self._low = low
        self._step = step
        self._decimal_low = Decimal(repr(low))
        self._decimal_step = Decimal(repr(step))
        length = _DECIMAL_CONTEXT.subtract(Decimal(repr(high)), self._decimal_low)
        step_count = _DECIMAL_CONTEXT.divide(length, self._decimal_step)
        self._is_integer = isinstance(low, int)
        self._high = high
        # The tolerance includes a `high` that was computed in floats, such as 0.7 - 0.4.
        tolerance = Decimal(0 if self._is_integer else GRID_TOLERANCE)
        self.count = int(_DECIMAL_CONTEXT.add(step_count, tolerance)) + 1
        self.offset = self.count * LINEAR_OFFSET_FACTOR
        if log:
            self.offset = max(low / step - 0.5, low / step / 2, 1 / LINEAR_OFFSET_FACTOR)
        self.span = math.log1p(self.count / self.offset)

    def get_value(self, index: int) -> float:
        if self._is_integer:
            return self._low + index * self._step
        value = float(_DECIMAL_CONTEXT.fma(index, self._decimal_step, self._decimal_low))
        return min(value, self._high)

    def project(self, value: object) -> float:
        """Return the grid value that `value` matches. Raise ValueError if there is none."""
        if is_finite_number(value):
            index = self._find_index(value)
            tolerance = 0 if self._is_integer else GRID_TOLERANCE * self._step
            if 0 <= index < self.count and abs(self.get_value(index) - value) <= tolerance:
                return self.get_value(index)
        raise ValueError(
            f"is not a number from {self._low!r} to {self._high!r} in steps of {self._step!r}"
        )

    def encode(self, value: float) -> float:
        return math.log1p((self._find_index(value) + 0.5) / self.offset) / self.span

    def decode(self, position: float) -> float:
        index = int(math.expm1(position * self.span) * self.offset)
        return self.get_value(min(index, self.count - 1))

    def _find_index(self, value: float) -> int:
        if self._is_integer:
            return int((int(value) - self._low) // self._step)
        distance = _DECIMAL_CONTEXT.subtract(Decimal(repr(value)), self._decimal_low)
        return round(_DECIMAL_CONTEXT.divide(distance, self._decimal_step))


class Choices:
    """Unordered JSON values. Each covers an equal part of the unit interval."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.count = len(values)
        self._values = values
        self._index_by_key = {format_key(value): index for index, value in enumerate(values)}

    def get_value(self, index: int) -> Any:
        value = self._values[index]
        return copy.deepcopy(value) if isinstance(value, list | dict) else value

    def get_index(self, value: Any) -> int:
        """Return the index of `value`. Raise ValueError if it is not a choice.

        Without an exact match, 3.0 matches the choice 3, and 3 matches the choice 3.0.
        """
        index = self._index_by_key.get(format_key(value))
        if index is None and is_finite_number(value) and value == int(value):
            equal_number = float(value) if isinstance(value, int) else int(value)
            if equal_number == value:
                index = self._index_by_key.get(format_key(equal_number))
        if index is None:
            raise ValueError(f"is not one of the {self.count:,} choices")
        return index

    def project(self, value: object) -> Any:
        """Return the choice that `value` matches. Raise ValueError if there is none."""
        return self.get_value(self.get_index(value))

    def encode(self, value: Any) -> float:
        return (self.get_index(value) + 0.5) / self.count

    def decode(self, position: float) -> Any:
        return self.get_value(min(int(position * self.count), self.count - 1))
