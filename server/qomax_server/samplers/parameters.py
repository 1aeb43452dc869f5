"""Parameter definitions as a study file declares them, and their validation."""

import json
import math
from typing import Any

from msgspec import Struct, field

from qomax_server.samplers.domains import (
    Choices,
    Domain,
    Grid,
    Interval,
    format_key,
    is_finite_number,
)

MAX_CHOICE_COUNT = 2048
MIN_INTEGER = -(2**63)
MAX_INTEGER = 2**64 - 1


class _Definition(
    Struct,
    frozen=True,
    kw_only=True,
    tag_field="type",
    forbid_unknown_fields=True,
):
    when: dict[str, list[Any]] = field(default_factory=dict)
    """For each categorical parent, the values for which this parameter is active."""


class Float(_Definition, frozen=True, tag="float"):
    """A float from `low` to `high`, inclusive. With `step`, it is `low` plus a multiple of it."""

    low: float
    high: float
    log: bool = False
    step: float | None = None


class Int(_Definition, frozen=True, tag="int"):
    """An integer from `low` to `high`, inclusive. `step` defaults to 1."""

    low: int
    high: int
    log: bool = False
    step: int | None = None


class Categorical(_Definition, frozen=True, tag="categorical"):
    """One of `choices`, which are distinct JSON values."""

    choices: list[Any]


type Parameter = Float | Int | Categorical


def create_domain(parameter: Parameter) -> Domain:
    """Return the domain of `parameter`. Raise ValueError, with the value, if it is invalid."""
    if isinstance(parameter, Categorical):
        _validate_choices(parameter.choices)
        return Choices(parameter.choices)
    _validate_range(parameter)
    if isinstance(parameter, Int):
        return Grid(parameter.low, parameter.high, parameter.step or 1, parameter.log)
    low = float(parameter.low)
    high = float(parameter.high)
    if low == high:
        return Grid(low, high, math.ulp(low), log=False)
    if parameter.step is None:
        return Interval(low, high, parameter.log)
    if parameter.step < (min_step := 2 * math.ulp(max(abs(low), abs(high)))):
        raise ValueError(f"step {parameter.step!r} is below the float resolution, {min_step!r}")
    return Grid(low, high, float(parameter.step), parameter.log)


def _validate_range(parameter: Float | Int) -> None:
    numbers = {"low": parameter.low, "high": parameter.high}
    if parameter.step is not None:
        numbers["step"] = parameter.step
    for name, value in numbers.items():
        if not is_finite_number(value):
            raise ValueError(f"{name} {value!r} is not a finite number")
        is_integer = isinstance(value, int) and MIN_INTEGER <= value <= MAX_INTEGER
        if isinstance(parameter, Int) and not is_integer:
            raise ValueError(f"{name} {value!r} is not a 64-bit integer")
    if parameter.low > parameter.high:
        raise ValueError(f"low {parameter.low!r} is above high {parameter.high!r}")
    if parameter.log and parameter.low <= 0:
        raise ValueError(f"low {parameter.low!r} must be above 0 on a log scale")
    if parameter.step is not None and parameter.step <= 0:
        raise ValueError(f"step {parameter.step!r} must be above 0")


def _validate_choices(choices: list[Any]) -> None:
    if not choices:
        raise ValueError("choices [] is empty; give at least one choice")
    if len(choices) > MAX_CHOICE_COUNT:
        raise ValueError(f"{len(choices):,} choices exceed the limit of {MAX_CHOICE_COUNT:,}")
    keys: set[str] = set()
    for choice in choices:
        if not _is_json_value(choice):
            raise ValueError(f"choice {choice!r} is not a JSON value")
        if (key := format_key(choice)) in keys:
            raise ValueError(f"choice {choice!r} appears more than once")
        keys.add(key)


def _is_json_value(value: object) -> bool:
    if value is None or isinstance(value, str | int):
        return True
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    except TypeError, ValueError, RecursionError:
        return False
