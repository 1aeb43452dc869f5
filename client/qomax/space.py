"""The parameter types of a search space."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from qomax.v1 import qomax_pb2 as pb

type Conditions = Mapping[str, Iterable[Any]]
type Parameter = Float | Int | Categorical


@dataclass(frozen=True)
class Float:
    """A floating-point parameter.

    Attributes:
        low: The lower bound, inclusive.
        high: The upper bound, inclusive.
        log: Whether to search on a log scale, which requires `low` to be above 0.
        step: If set, each value is `low` plus a multiple of it.
        when: By categorical parameter, the values for which this parameter is active.
    """

    low: float
    high: float
    _: KW_ONLY
    log: bool = False
    step: float | None = None
    when: Conditions | None = None


@dataclass(frozen=True)
class Int:
    """An integer parameter.

    Attributes:
        low: The lower bound, inclusive.
        high: The upper bound, inclusive.
        log: Whether to search on a log scale, which requires `low` to be above 0.
        step: If set, each value is `low` plus a multiple of it.
        when: By categorical parameter, the values for which this parameter is active.
    """

    low: int
    high: int
    _: KW_ONLY
    log: bool = False
    step: int | None = None
    when: Conditions | None = None


@dataclass(frozen=True)
class Categorical:
    """A parameter with unordered choices.

    Attributes:
        choices: Distinct JSON values.
        when: By categorical parameter, the values for which this parameter is active.
    """

    choices: Iterable[Any]
    _: KW_ONLY
    when: Conditions | None = None


def parse_parameter(message: pb.Parameter) -> Parameter:
    when = {c.parameter: [*map(json.loads, c.values_json)] for c in message.when} or None
    if message.HasField("categorical"):
        return Categorical([*map(json.loads, message.categorical.choices_json)], when=when)
    is_float = message.HasField("float_range")
    bounds: Any = message.float_range if is_float else message.int_range
    step: Any = bounds.step if bounds.HasField("step") else None
    return (Float if is_float else Int)(
        bounds.low, bounds.high, log=bounds.log, step=step, when=when
    )
