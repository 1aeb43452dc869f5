"""Parse the values that tools write into cells: JSON, Python literals, times and durations."""

import ast
import json
import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from qomax_server.files.number_parsing import parse_number

MAX_DURATION_SECONDS = 366 * 24 * 3600

_MAX_LITERAL_LENGTH = 2**18
_VALUE_BY_KEYWORD = frozendict(true=True, false=False, none=None, null=None)
_MIN_EPOCH_MILLISECONDS = 1e11
_PLAIN_NUMBER_PATTERN = re.compile(r"[-+]?\d{1,300}(\.\d+)?")
_SECONDS_BY_UNIT = frozendict(ms=1e-3, s=1, sec=1, m=60, min=60, h=3600, d=86_400)
_DURATION_PART_PATTERN = re.compile(r"(\d+(?:[.,]\d+)?) ?(ms|sec|s|min|m|h|d) ?")
_CLOCK_DURATION_PATTERN = re.compile(r"(?:(\d+) days?,? )?(\d+):(\d\d):(\d\d(?:\.\d+)?)")

_decode_json = msgspec.json.Decoder().decode


def parse_json(text: str) -> Any:
    """Return what `json.loads` returns, faster."""
    try:
        return _decode_json(text)
    except ValueError:
        return json.loads(text)  # It also accepts NaN and unpaired surrogates.


def is_empty_cell(cell: Any) -> bool:
    """Return whether `cell` has no value. pandas represents that as NaN."""
    return cell in ("", None) or (type(cell) is float and math.isnan(cell))


def infer_value(text: str, decimal_separator: str = ".") -> Any:
    """Return the number or the literal in `text`, or else `text`."""
    number = parse_exact_number(text.strip(), decimal_separator)
    return parse_literal(text) if number is None else number


def parse_exact_number(text: str, decimal_separator: str) -> float | None:
    """Return the finite integer or float in `text`, or None."""
    if match := _PLAIN_NUMBER_PATTERN.fullmatch(text):
        if not match[1]:
            return int(text)  # A float would round integers above 2**53.
        if decimal_separator == ".":
            return float(text)
    if decimal_separator == "," and text.count(".") == 1 and "," not in text:
        # The separator was detected from the rewards only, so 1.234 is ambiguous, unlike 0.25.
        if not math.isnan(parse_number(text, ",")):
            return None
        decimal_separator = "."
    return None if math.isnan(number := parse_number(text, decimal_separator)) else number


def parse_literal(text: str) -> Any:
    """Parse a keyword such as `True`, or a JSON or Python container. Return other text as is."""
    if (keyword := text.strip().lower()) in _VALUE_BY_KEYWORD:
        return _VALUE_BY_KEYWORD[keyword]
    if keyword.startswith(("(", "[", "{")):
        with suppress(ValueError, RecursionError):
            return parse_json(text)
        if len(text) <= _MAX_LITERAL_LENGTH:
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                return _convert_expression(ast.parse(text.strip(), mode="eval").body)
    return text


def _convert_expression(node: ast.expr) -> Any:
    """Convert a `repr` to JSON without evaluating it. An object such as `SVC()` stays text."""
    match node:
        case ast.Constant(value=None | str() | int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return list(map(_convert_expression, items))
        case ast.Dict(keys, values):
            return {
                str(key and _convert_expression(key)): _convert_expression(item)
                for key, item in zip(keys, values, strict=True)
            }
        case ast.Call(ast.Attribute(ast.Name("np")), [argument]):
            return _convert_expression(argument)
        case ast.Attribute(ast.Name("np"), "True_" | "False_" as name):
            return name == "True_"
    return ast.unparse(node)


def parse_timestamp(cell: Any) -> datetime | None:
    """Parse ISO 8601, or seconds or milliseconds since 1970. The result may have no time zone."""
    try:
        timestamp = datetime.fromisoformat(cell)
    except ValueError, TypeError:
        try:
            number = float(cell)
            seconds = number / 1000 if number > _MIN_EPOCH_MILLISECONDS else number
            timestamp = datetime.fromtimestamp(seconds, UTC)
        except ValueError, TypeError, OverflowError, OSError:
            return None
    return timestamp if 1971 < timestamp.year < 9000 else None


def parse_duration(cell: Any, decimal_separator: str) -> float | None:
    """Parse seconds, or a duration such as `0 days 00:02:00`, `1.5min` or `2m 5s`."""
    if type(cell) is not str:
        seconds = cell if type(cell) in (int, float) else None
    elif (seconds := parse_exact_number(text := cell.strip(), decimal_separator)) is None:
        if match := _CLOCK_DURATION_PATTERN.fullmatch(text):
            days, hours, minutes, seconds = map(float, match.groups("0"))
            seconds += 60 * (minutes + 60 * (hours + 24 * days))
        elif 0 < len(text) < 100 and not _DURATION_PART_PATTERN.sub("", text):
            seconds = sum(
                float(number.replace(",", ".")) * _SECONDS_BY_UNIT[unit]
                for number, unit in _DURATION_PART_PATTERN.findall(text)
            )
        else:
            seconds = parse_number(text, decimal_separator)  # Such as 1.200 with decimal commas.
    return seconds if seconds is not None and 0 <= seconds <= MAX_DURATION_SECONDS else None
