"""Read a study file: the arguments of `create_study`, as TOML or JSON."""

import datetime
import io
import json
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from qomax_server.errors import InvalidArgument
from qomax_server.files.io import prefix_errors_with_path
from qomax_server.files.search_space import (
    build_search_space,
    convert_whole_float,
    is_parameter_table,
    parse_space,
    validate_type,
)
from qomax_server.study import limits

_MAX_FILE_BYTES = 16 * 2**20
_TYPES_BY_KEY: frozendict[str, tuple[tuple[type, ...], str]] = frozendict(
    arms=((dict, list), "a table of arms or a list of names"),
    policy=((str,), "a string"),
    policy_options=((dict,), "a table"),
    sampler=((str,), "a string"),
    direction=((str,), "a string"),
    budget=((int,), "an integer"),
    target=((int, float), "a number"),
    max_seconds=((int, float), "a number of seconds"),
    max_cost=((int, float), "a number"),
    max_trials_without_improvement=((int,), "an integer"),
    prior=((list, str), "a list of study names"),
    seed=((int,), "an integer"),
)


def read_study_file(path: Path) -> dict[str, Any]:
    """Return keyword arguments for `create_study`. `arms`, if present, is a dict.

    The file is JSON if its extension is `.json`, and otherwise TOML.

    Raises:
        InvalidArgument: The file is unreadable or invalid. The message starts with `path`.
    """
    with prefix_errors_with_path(path):
        document = _parse_document(path)
        validate_type("the top level", document, (dict,), "an object")
        _reject_unknown_keys(document, _TYPES_BY_KEY, "a study")
        settings = {key: value for key, value in document.items() if value is not None}
        for key, value in settings.items():
            if key != "arms":
                _reject_dates(key, value)
            types, description = _TYPES_BY_KEY[key]
            if types == (int,):
                settings[key] = value = convert_whole_float(value)
            validate_type(key, value, types, description)
        if isinstance(settings.get("prior"), str):
            settings["prior"] = [settings["prior"]]
        for name in settings.get("prior", ()):
            validate_type("prior", name, (str,), "a list of study names")
        if "arms" in settings:
            settings["arms"] = _parse_arms(settings["arms"])
        return settings


def _parse_document(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidArgument(f"the file exceeds the limit of {_MAX_FILE_BYTES // 2**20} MiB")
    is_json = path.suffix.lower() == ".json"
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
        return json.loads(text, object_pairs_hook=_build_object) if is_json else tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise InvalidArgument(
            f"byte {error.object[error.start]:#04x} is not valid UTF-8; save the file as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        message = f"not valid {'JSON' if is_json else 'TOML'}: {error}"
        if isinstance(error, json.JSONDecodeError | tomllib.TOMLDecodeError):
            # The escaped line shows invisible characters, such as a no-break space.
            line = error.doc.split("\n")[error.lineno - 1]
            message += f"; the line has {line[max(0, error.colno - 60) :]!r:.120}"
        raise InvalidArgument(message) from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject repeated keys, as TOML does. `json` would silently keep the last value."""
    json_object = {}
    for key, value in pairs:
        if key in json_object:
            raise ValueError(f"the key {key!r:.80} is repeated")
        json_object[key] = value
    return json_object


def _parse_arms(arms: list[Any] | dict[str, Any]) -> dict[str, Any]:
    params_by_arm: dict[str, Any] = {}
    for name in arms:
        validate_type("arms", name, (str,), "tables such as [arms.NAME], or a list of names")
        limits.validate_name("arms", name.encode(errors="backslashreplace").decode())
        if name in params_by_arm:
            raise InvalidArgument(f"arms: {name!r:.80} is repeated")
        try:
            params_by_arm[name] = _parse_arm(arms[name]) if isinstance(arms, dict) else None
        except InvalidArgument as error:
            raise InvalidArgument(f"arm {name!r:.80}, {error}") from None
    return params_by_arm


def _parse_arm(table: Any) -> Any:
    """Return the arm's constants and its search space, combined as `create_study` takes them."""
    if table is None:
        return None
    validate_type("definition", table, (dict,), "a table with params or space")
    _reject_unknown_keys(table, ("params", "space"), "an arm")
    for key, value in table.items():
        _reject_dates(key, value)
    constants = table.get("params")
    for key, value in _iterate_nested_values("params", constants):
        if is_parameter_table(value):
            raise InvalidArgument(
                f"{key:.200} = {value!r:.80} would be a constant; move it to space to sample it"
            )
    if table.get("space") in (None, {}):
        return constants
    validate_type("space", table["space"], (dict,), "a table of parameters")
    constants = {} if constants is None else constants
    validate_type("params", constants, (dict,), "a table if the arm has a space")
    for name, value in constants.items():
        if name in table["space"]:
            raise InvalidArgument(
                f"params.{name:.80} = {value!r:.80} is also in space; remove one of the two"
            )
    space = parse_space(table["space"])
    # `update --file` sends one request per space, so all must be valid before the first is sent.
    build_search_space(space)
    return constants | space


def _reject_unknown_keys(table: dict[str, Any], known_keys: Collection[str], owner: str) -> None:
    for key, value in table.items():
        if key not in known_keys:
            hint = ". In TOML, it must precede the first table" if key in _TYPES_BY_KEY else ""
            raise InvalidArgument(
                f"key {key!r:.80} = {value!r:.80} is unknown; "
                f"{owner} takes {', '.join(known_keys)}{hint}"
            )


def _reject_dates(root_key: str, root_value: Any) -> None:
    for key, value in _iterate_nested_values(root_key, root_value):
        if isinstance(value, datetime.date | datetime.time):
            raise InvalidArgument(
                f"{key:.200} = {value.isoformat()} is a date or a time, which JSON does not have; "
                "quote it"
            )


def _iterate_nested_values(key: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield `value` and each value in it, with its dotted key. List items have the list's key."""
    limits.validate_at_most(f"{key:.80}", depth, limits.MAX_JSON_DEPTH, "levels of nesting")
    yield key, value
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _iterate_nested_values(f"{key}.{name:.80}", item, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_nested_values(key, item, depth + 1)
