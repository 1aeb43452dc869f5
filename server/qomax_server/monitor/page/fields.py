"""Convert parameters, metadata and search spaces to named text fields."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from qomax_server.formatting import format_count, split_optuna_metadata
from qomax_server.study import limits
from qomax_server.study.arm import Arm
from qomax_server.study.trial import Trial

type Fields = list[tuple[str, str]]

_MAX_FIELD_COUNT = 1000
_MAX_PREFIX_LENGTH = 80
_MAX_PREVIEW_LENGTH = 1000
_MAX_PREVIEW_VALUE_LENGTH = 200
_LONG_FLOAT = re.compile(r"-?\d{1,4}\.\d{7,}(e[-+]\d{1,2})?")

_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def list_trial_fields(trial: Trial, arm: Arm) -> tuple[Fields, Fields]:
    """Return the parameters and the metadata."""
    params = parse_fields(trial.params or arm.default_params, "params")
    optuna_params, metadata = split_optuna_metadata(json.loads(trial.metadata or "{}"))
    if optuna_params:
        params = list(dict(params + _list_fields(optuna_params, "params")).items())
    return params, _list_fields(metadata, "metadata")


def parse_fields(text: str, default_name: str) -> Fields:
    """Return the members of a JSON object, with dotted names for nested ones.

    Any other value, or an object with too many members, is one field named `default_name`.
    """
    # An arm's constants can have several megabytes, and parsing them would block the event loop.
    if len(text) > limits.MAX_TRIAL_PARAMS_BYTES:
        return [(default_name, text)]
    return _list_fields(json.loads(text or "{}"), default_name)


def _list_fields(value: object, default_name: str) -> Fields:
    if isinstance(value, dict):
        members = list(islice(_flatten_object(value, ""), _MAX_FIELD_COUNT + 1))
        if len(members) <= _MAX_FIELD_COUNT:
            return [(name, format_value(member)) for name, member in members]
    return [(default_name, format_value(value))]


def _flatten_object(value: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for key, member in value.items():
        name = prefix + key
        if member and isinstance(member, dict) and len(name) < _MAX_PREFIX_LENGTH:
            yield from _flatten_object(member, f"{name}.")
        else:
            yield name, member


def format_value(value: object) -> str:
    """Return a string as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return repr(value) if type(value) in (int, float) else _encode_json(value)


def truncate_fields(fields: Fields) -> Fields:
    """Return about `_MAX_PREVIEW_LENGTH` characters, and then the number of omitted fields."""
    preview: Fields = []
    length = 0
    for name, text in fields:
        if length > _MAX_PREVIEW_LENGTH:
            return [*preview, ("…", format_count(len(fields) - len(preview), "more field"))]
        preview.append((truncate_text(name), truncate_text(text)))
        length += sum(map(len, preview[-1])) + 1
    return preview


def truncate_text(text: str) -> str:
    return text[:_MAX_PREVIEW_VALUE_LENGTH] + "…" * (len(text) > _MAX_PREVIEW_VALUE_LENGTH)


def round_float_text(text: str) -> str:
    """Shorten the text of a float to 4 significant digits, for a summary. Other text is kept."""
    return f"{float(text):.4g}" if _LONG_FLOAT.fullmatch(text) else text


def list_definition_fields(arm: Arm) -> Fields:
    """Return a preview of an arm's search space and constants."""
    space = json.loads(arm.space or "{}")
    definitions = [(name, _format_definition(definition)) for name, definition in space.items()]
    return truncate_fields(definitions + parse_fields(arm.params, "params"))


def _format_definition(definition: dict[str, Any]) -> str:
    if "choices" in definition:
        text = " | ".join(map(format_value, definition["choices"]))
    else:
        text = f"{definition['low']} to {definition['high']}"
        text += ", log" if definition.get("log") else ""
        text += f", step {step}" if (step := definition.get("step")) else ""
    conditions = [
        f"{parent} is {' or '.join(map(format_value, values))}"
        for parent, values in definition.get("when", {}).items()
    ]
    return f"{text}, if {' and '.join(conditions)}" if conditions else text
