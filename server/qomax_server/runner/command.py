"""Build the command's arguments and environment from a trial's placeholder values."""

import json
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import qomax
from qomax_server.errors import InvalidArgument
from qomax_server.runner.credentials import remove_credentials
from qomax_server.runner.placeholders import (
    FLAG_OPERATOR,
    PLACEHOLDER_PATTERN,
    SPREAD_OPERATOR,
    Placeholder,
    find_placeholders,
    get_variable_name,
    is_value_set,
)

_SHELL_NAMES = frozenset({"sh", "bash", "dash", "ash", "ksh", "zsh", "csh", "tcsh", "fish"})

type PlaceholderValues = Mapping[str, Any]
"""JSON values by placeholder name."""


def build_placeholder_values(
    study_name: str, trial: qomax.Trial, trial_directory: Path | None, worker_index: int
) -> PlaceholderValues:
    params = trial.params if isinstance(trial.params, dict) else {}
    return {
        "arm": trial.arm,
        "seed": trial.seed,
        "trial": trial.id,
        "study": study_name,
        "params": json.dumps(trial.params),
        "worker_index": worker_index,
        **({"dir": str(trial_directory)} if trial_directory else {}),
        **{f"params.{name}": value for name, value in params.items()},
    }


def build_environment(
    values: PlaceholderValues, passed_variables: Collection[str]
) -> dict[str, str]:
    """Return this process's environment, plus one variable for each of `values`.

    Credential variables are removed, except for `passed_variables`. So are inherited parameter
    variables, which would make an absent parameter appear to have a value.
    """
    environment = {
        name: value
        for name, value in remove_credentials(os.environ, passed_variables).items()
        if not name.startswith("QOMAX_PARAM_")
    }
    return environment | {
        get_variable_name(name): _format_value(value) for name, value in values.items()
    }


def build_arguments(command: Sequence[str], values: PlaceholderValues) -> list[str]:
    """Return `command` with its placeholders expanded.

    Raises:
        InvalidArgument: `{dir}` has no value, a value would put shell syntax in a `-c` script or
            cannot be split, or no argument remains.
    """
    arguments: list[str] = []
    for argument in command:
        arguments += _expand_argument(argument, values, preceding_arguments=arguments)
    if not arguments:
        raise InvalidArgument(f"the command {shlex.join(command)!r:.200} expands to no arguments")
    return arguments


def _expand_argument(
    argument: str, values: PlaceholderValues, preceding_arguments: Sequence[str]
) -> list[str]:
    for placeholder in find_placeholders(argument):
        value = values.get(placeholder.name)
        if placeholder.is_whole_argument and placeholder.operator == SPREAD_OPERATOR:
            arguments = _split_value(placeholder, value)
            if arguments and _expects_shell_script(preceding_arguments):
                for text in arguments:
                    _reject_shell_syntax(placeholder, text)
            return arguments
        if placeholder.is_whole_argument and placeholder.operator == FLAG_OPERATOR:
            return [placeholder.operand] if is_value_set(value) else []
        if placeholder.is_option_value and placeholder.is_param and placeholder.name not in values:
            return []
    is_script = _expects_shell_script(preceding_arguments)
    return [_substitute_placeholders(argument, values, is_script=is_script)]


def _split_value(placeholder: Placeholder, value: Any) -> list[str]:
    """Return the items of a list, or the words of a string. Quotes group words; nothing expands."""
    if not isinstance(value, str):
        items = value if isinstance(value, list) else [] if value is None else [value]
        return [_format_value(item) for item in items]
    try:
        return shlex.split(value)
    except ValueError as error:
        raise InvalidArgument(
            f"{placeholder.source}: cannot split {value!r:.80} into arguments ({error}); "
            "make the value a list of strings"
        ) from None


def _substitute_placeholders(argument: str, values: PlaceholderValues, *, is_script: bool) -> str:
    def get_replacement(match: re.Match[str]) -> str:
        if match["name"] is None:
            return match["escaped"]
        placeholder = Placeholder.from_match(match)
        if placeholder.operator == FLAG_OPERATOR:
            return placeholder.operand if is_value_set(values.get(placeholder.name)) else ""
        if placeholder.name == "dir" and "dir" not in values:
            raise InvalidArgument("{dir} requires --output-dir")
        if placeholder.name not in values:
            return placeholder.operand
        text = _format_value(values[placeholder.name])
        if is_script:
            _reject_shell_syntax(placeholder, text)
        return text

    return PLACEHOLDER_PATTERN.sub(get_replacement, argument)


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _reject_shell_syntax(placeholder: Placeholder, text: str) -> None:
    if shlex.quote(text) != text:
        raise InvalidArgument(
            f"{placeholder.source} is {text!r:.80}, which the shell would interpret as code; "
            f'use "${get_variable_name(placeholder.name)}" in the script instead'
        )


def _expects_shell_script(arguments: Sequence[str]) -> bool:
    """Return whether the argument after `arguments` is a shell script, as after `env bash -ec`."""
    has_shell = any(PurePath(argument).name in _SHELL_NAMES for argument in arguments)
    return has_shell and bool(re.search(r"\0-[a-z]*c[a-z]*(\0-[^\0]*)*\Z", "\0".join(arguments)))
