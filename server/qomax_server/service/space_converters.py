"""Convert arms and their search spaces between protobuf messages and JSON text."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from qomax.v1 import qomax_pb2 as pb
from qomax_server.errors import InvalidArgument
from qomax_server.study import limits
from qomax_server.study.arm import Arm, encode_json, prefix_errors_with_arm


class _Definition(Struct):
    """A stored parameter. Its values stay encoded, because a space can have 200,000 of them."""

    type: str
    when: dict[str, list[Raw]]
    choices: list[Raw] = msgspec.field(default_factory=list)
    low: int | float = 0
    high: int | float = 0
    log: bool = False
    step: int | float | None = None


_decode_definitions = msgspec.json.Decoder(dict[str, _Definition]).decode


def parse_arms(field: str, messages: Sequence[pb.Arm]) -> list[Arm]:
    limits.validate_at_most(field, len(messages), limits.MAX_ARM_COUNT, "arms")
    arms = []
    for message in messages:
        space = ""
        if message.space:
            with prefix_errors_with_arm(field, message.name):
                space = _parse_space(message.space)
        arms.append(Arm(message.name, message.params_json, space))
    return arms


def build_space_proto(space_json: str) -> list[pb.Parameter]:
    parameters = []
    for name, definition in _decode_definitions(space_json or "{}").items():
        parameter = pb.Parameter(name=name)
        for parent, values in definition.when.items():
            parameter.when.add(parameter=parent, values_json=[str(v, "utf-8") for v in values])
        if definition.type == "categorical":
            parameter.categorical.choices_json.extend([str(v, "utf-8") for v in definition.choices])
        else:
            bounds: Any = (
                parameter.float_range if definition.type == "float" else parameter.int_range
            )
            bounds.CopyFrom(
                type(bounds)(
                    low=definition.low,
                    high=definition.high,
                    log=definition.log,
                    step=definition.step,
                )
            )
        parameters.append(parameter)
    return parameters


def _parse_space(messages: Iterable[pb.Parameter]) -> str:
    definitions = {}
    for message in messages:
        field = f"parameter {limits.quote(message.name)}"
        when = {c.parameter: _parse_values(field, c.values_json) for c in message.when}
        if message.name in definitions or len(when) < len(message.when):
            raise InvalidArgument(f"{field}: is repeated, or repeats a parameter in `when`")
        definitions[message.name] = _parse_distribution(field, message) | {"when": when}
    return encode_json(definitions)


def _parse_distribution(field: str, message: pb.Parameter) -> dict[str, Any]:
    match message.WhichOneof("distribution"):
        case "categorical":
            choices = _parse_values(field, message.categorical.choices_json)
            return {"type": "categorical", "choices": choices}
        case "float_range":
            return {"type": "float"} | _parse_range(message.float_range)
        case "int_range":
            return {"type": "int"} | _parse_range(message.int_range)
    raise InvalidArgument(f"{field}: set float_range, int_range or categorical")


def _parse_range(message: pb.FloatRange | pb.IntRange) -> dict[str, Any]:
    step = message.step if message.HasField("step") else None
    return {"low": message.low, "high": message.high, "log": message.log, "step": step}


def _parse_values(field: str, texts: Iterable[str]) -> list[Any]:
    return [limits.parse_json(field, text) for text in texts]
