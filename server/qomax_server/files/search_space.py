"""The file form of a search space: a table per parameter, with a `type` key."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from typing import Any

lazy import msgspec

import qomax
from qomax.space import Parameter
from qomax_server.errors import InvalidArgument
lazy from qomax_server.samplers import space as sampler_space

_CLASS_BY_TYPE: frozendict[str, type[Parameter]] = frozendict(
    float=qomax.Float, int=qomax.Int, categorical=qomax.Categorical
)


def parse_space(tables: Mapping[str, Any]) -> dict[str, Parameter]:
    """Convert tables to SDK parameters. This checks keys and types, but not ranges."""
    space = {}
    for name, table in tables.items():
        try:
            space[name] = _parse_parameter(table)
        except InvalidArgument as error:
            raise InvalidArgument(f"parameter {name!r:.80}: {error}") from None
    return space


def format_space(space: Mapping[str, Parameter]) -> dict[str, dict[str, Any]]:
    """Convert SDK parameters to tables, omitting unset keys."""
    type_by_class = {parameter_class: name for name, parameter_class in _CLASS_BY_TYPE.items()}
    return {
        name: {"type": type_by_class[type(parameter)]}
        | {key: value for key, value in asdict(parameter).items() if value is not None}
        for name, parameter in space.items()
    }


def build_search_space(space: Mapping[str, Parameter]) -> sampler_space.SearchSpace:
    """Convert the result of `parse_space`, or `ArmStatus.space`, to the server's representation.

    Raises:
        InvalidArgument: The server would reject a range, a choice or a condition.
    """
    parameters = msgspec.convert(format_space(space), dict[str, sampler_space.Parameter])
    return sampler_space.SearchSpace(parameters)


def is_parameter_table(value: object) -> bool:
    """Return whether `value` has the type and the values of a parameter definition."""
    return (
        isinstance(value, Mapping)
        and value.get("type") in tuple(_CLASS_BY_TYPE)
        and bool(value.keys() & {"low", "high", "choices"})
    )


def convert_whole_float(value: Any) -> Any:
    """Convert a float such as 1e6 to an int. Return any other value unchanged."""
    return int(value) if type(value) is float and value.is_integer() else value


def validate_type(key: str, value: Any, types: tuple[type, ...], description: str) -> None:
    """Raise `InvalidArgument` unless `value` has exactly one of `types`: a bool is not an int."""
    if type(value) not in types:
        raise InvalidArgument(f"{key}: must be {description}, not {value!r:.80}")


def _parse_parameter(table: Any) -> Parameter:
    if not isinstance(table, Mapping) or table.get("type") not in tuple(_CLASS_BY_TYPE):
        raise InvalidArgument(
            f"{table!r:.80} must be a table whose type is one of {', '.join(_CLASS_BY_TYPE)}"
        )
    parameter_class = _CLASS_BY_TYPE[table["type"]]
    is_required = {field.name: field.default is MISSING for field in fields(parameter_class)}
    arguments = {}
    for key, value in table.items():
        if key == "type":
            continue
        if key not in is_required:
            raise InvalidArgument(
                f"{key:.80} = {value!r:.80} is unknown; "
                f"type {table['type']} takes {', '.join(is_required)}"
            )
        if value is not None:
            arguments[key] = _parse_argument(key, value, is_integer=parameter_class is qomax.Int)
    if missing_keys := [key for key in is_required if is_required[key] and key not in arguments]:
        raise InvalidArgument(f"{table!r:.80} lacks {missing_keys[0]}")
    return parameter_class(**arguments)


def _parse_argument(key: str, value: Any, *, is_integer: bool) -> Any:
    match key:
        case "log":
            validate_type(key, value, (bool,), "true or false")
        case "choices":
            validate_type(key, value, (list,), "a list")
        case "when":
            validate_type(key, value, (dict,), "a table from parameter name to values")
            return {name: item if type(item) is list else [item] for name, item in value.items()}
        case _:
            if is_integer:
                value = convert_whole_float(value)
                validate_type(key, value, (int,), "an integer")
            validate_type(key, value, (int, float), "a number")
            if type(value) is int and not -(2**63) <= value < 2**63:
                raise InvalidArgument(f"{key}: {value!r:.80} is not a 64-bit integer")
    return value
