"""Conversion of arms and their search spaces to protobuf. The server validates the values."""

from collections.abc import Iterable, Mapping
from typing import Any

from qomax._converters import build_message, convert_strings, encode_json
from qomax.errors import InvalidArgument
from qomax.space import Categorical, Float, Int, Parameter
from qomax.v1 import qomax_pb2 as pb

type Arms = Iterable[str] | Mapping[str, Any]


def convert_arms(field_name: str, arms: Arms) -> list[pb.Arm]:
    params_by_name = arms if isinstance(arms, Mapping) else {}
    messages = []
    for name in convert_strings(field_name, arms):
        message = build_message(pb.Arm, name=name)
        try:
            _write_params(message, params_by_name.get(name))
        except InvalidArgument as error:
            raise InvalidArgument(f"{field_name}: arm {name!r:.80}, {error}") from None
        messages.append(message)
    return messages


def _write_params(message: pb.Arm, params: Any) -> None:
    if isinstance(params, Mapping):
        constants = {}
        for name, value in params.items():
            if not isinstance(value, Float | Int | Categorical):
                constants[name] = value
                continue
            try:
                message.space.append(_convert_parameter(name, value))
            except InvalidArgument as error:
                raise InvalidArgument(f"parameter {name!r:.80}: {error}") from None
        params = constants
    if params is not None:
        message.params_json = encode_json("params", params)


def _convert_parameter(name: str, parameter: Parameter) -> pb.Parameter:
    message = build_message(pb.Parameter, name=name)
    if not isinstance(when := parameter.when or {}, Mapping):
        raise InvalidArgument(f"when: must be a dict from parameter to values, not {when!r:.80}")
    for parent, values in when.items():
        values_json = _encode_values("when", values if _is_collection(values) else [values])
        message.when.append(build_message(pb.Condition, parameter=parent, values_json=values_json))
    if isinstance(parameter, Categorical):
        if not _is_collection(parameter.choices):
            raise InvalidArgument(f"choices: must be a list, not {parameter.choices!r:.80}")
        choices_json = _encode_values("choices", parameter.choices)
        message.categorical.CopyFrom(pb.Categorical(choices_json=choices_json))
        return message
    numbers = {"low": parameter.low, "high": parameter.high, "step": parameter.step}
    for key in ("low", "high"):
        if numbers[key] is None:
            raise InvalidArgument(f"{key}: must be a number, not None")
    if isinstance(parameter, Float):
        message.float_range.CopyFrom(build_message(pb.FloatRange, log=parameter.log, **numbers))
    else:
        for key, number in numbers.items():
            if isinstance(number, float) and number.is_integer():  # Such as 1e6.
                numbers[key] = int(number)
        message.int_range.CopyFrom(build_message(pb.IntRange, log=parameter.log, **numbers))
    return message


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _encode_values(field_name: str, values: Iterable[Any]) -> list[str]:
    return [encode_json(field_name, value) for value in values]
