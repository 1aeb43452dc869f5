"""Check a command's placeholders against the study's arms, before the first trial."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import qomax
from qomax_server.errors import InvalidArgument
from qomax_server.runner.placeholders import (
    FLAG_OPERATOR,
    NAME_REGEX,
    SPREAD_OPERATOR,
    VARIABLE_BY_PLACEHOLDER,
    Placeholder,
    find_placeholders,
    is_value_set,
)

_BRACED_NAME_PATTERN = re.compile(r"(?<![${])\{([\w.]+?)(?:\.\.\.|:[-+][^{}]*)?\}")


def check_placeholders(
    command: Sequence[str], arm_by_name: Mapping[str, qomax.ArmStatus], subset: Collection[str] = ()
) -> list[str]:
    """Return warnings about probable typos, empty expansions and flags that are always set.

    The command runs only for the arms in `subset`, or for all if that is empty.

    Raises:
        InvalidArgument: No arm has the parameter of a placeholder, or a placeholder for several
            arguments is part of one argument.
    """
    arms = [arm for name, arm in arm_by_name.items() if not subset or name in subset]
    known_names = {
        f"params.{name}"
        for arm in arm_by_name.values()
        for name in (*_get_constants(arm), *arm.space)
    }
    warnings = list(_find_typos(command, known_names))
    for argument in command:
        for placeholder in find_placeholders(argument):
            if not (placeholder.is_param or placeholder.operator):
                continue
            if placeholder.name not in known_names:
                similar_name = _find_similar_param(placeholder.name, known_names)
                hint = f". Did you mean {{{similar_name}}}?" if similar_name else ""
                raise InvalidArgument(
                    f"{placeholder.source}: the study has no such parameter{hint}"
                )
            warnings += _check_param_usage(placeholder, arms)
    return list(dict.fromkeys(warnings))


def _check_param_usage(
    placeholder: Placeholder, arms: Collection[qomax.ArmStatus]
) -> Iterator[str]:
    if placeholder.operator == SPREAD_OPERATOR and not placeholder.is_whole_argument:
        raise InvalidArgument(
            f"{placeholder.source} expands to several arguments, so it must be a whole argument; "
            'put it after a shell script, which gets them as "$@"'
        )
    name = placeholder.name.removeprefix("params.")
    is_always_present = all(
        name in _get_constants(arm) or (name in arm.space and not arm.space[name].when)
        for arm in arms
    )
    if not (is_always_present or placeholder.operator or placeholder.is_option_value):
        yield (
            f"{placeholder.source} is empty in trials without that parameter. Write "
            f"--option={placeholder.source} to omit the argument, or "
            f"{{{placeholder.name}:-DEFAULT}}."
        )
    is_flag = placeholder.operator == FLAG_OPERATOR
    if is_flag and is_always_present and arms and not any(_can_be_unset(arm, name) for arm in arms):
        yield f"{placeholder.source} is never omitted, because the parameter is never false."


def _get_constants(arm: qomax.ArmStatus) -> dict[str, object]:
    return arm.params if isinstance(arm.params, dict) else {}


def _can_be_unset(arm: qomax.ArmStatus, name: str) -> bool:
    if (parameter := arm.space.get(name)) is None:
        return not is_value_set(arm.params[name])
    return isinstance(parameter, qomax.Categorical) and not all(
        map(is_value_set, parameter.choices)
    )


def _find_typos(command: Sequence[str], param_placeholders: Collection[str]) -> Iterator[str]:
    for match in _BRACED_NAME_PATTERN.finditer(" ".join(command)):
        source, name = match.group(0, 1)
        if re.fullmatch(NAME_REGEX, source[1:-1]):
            continue
        param_placeholder = f"params.{name.removeprefix('param.')}"
        if param_placeholder in param_placeholders:
            matches = [source[1:-1].replace(name, param_placeholder, 1)]
        elif name.lower() == "worker":
            matches = ["worker_index"]
        else:
            matches = difflib.get_close_matches(name.lower(), VARIABLE_BY_PLACEHOLDER, cutoff=0.7)
        if matches:
            yield f"{source} is not substituted. Did you mean {{{matches[0]}}}?"


def _find_similar_param(placeholder_name: str, param_placeholders: Collection[str]) -> str | None:
    placeholder_by_key = {text.removeprefix("params.").lower(): text for text in param_placeholders}
    key = placeholder_name.removeprefix("params.").lower()
    matches = difflib.get_close_matches(key, placeholder_by_key)
    return placeholder_by_key[matches[0]] if matches else None
