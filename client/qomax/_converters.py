"""Conversion of Python values to protobuf. Each error message starts with the argument's name."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from google.protobuf.message import Message

from qomax.errors import InvalidArgument
from qomax.space import Categorical, Float, Int
from qomax.v1 import qomax_pb2 as pb

type Metadata = Mapping[str, Any]

_MAX_METADATA_BYTES = 256 * 2**10
_MAX_METADATA_DEPTH = 100
_MAX_REASON_LENGTH = 4096
_MAX_COST = 1e100
_NON_BRACKET_TEXT = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^"\[\]{}]+')


def build_message[M: Message](message_type: type[M], **fields: Any) -> M:
    """Construct a message. Raise `InvalidArgument` with the name of the first invalid field."""
    try:
        return message_type(**fields)
    except TypeError, ValueError:
        # Protobuf's error does not always name the field, so test each field separately.
        for field_name, value in fields.items():
            try:
                message_type(**{field_name: value})
            except (TypeError, ValueError) as error:
                raise InvalidArgument(f"{field_name}: cannot be {value!r:.80} ({error})") from None
        raise


def encode_json(field_name: str, value: object) -> str:
    try:
        try:
            text = _JSON_ENCODER.encode(value)
        except TypeError:  # The encoder does not pass keys to its `default` function.
            text = _JSON_ENCODER.encode(_convert_keys(value))
        return _escape_surrogates(text)
    except Exception as error:  # A value's `tolist` or `__float__` can raise any type.
        raise InvalidArgument(f"{field_name}: {error}") from None


def convert_strings(field_name: str, values: Iterable[str]) -> list[str]:
    """Return `values` as a list. Reject a bare string, which would iterate as characters."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InvalidArgument(f"{field_name}: must be a list of strings, not {values!r:.80}")
    strings = list(values)
    for value in strings:
        if not isinstance(value, str):
            raise InvalidArgument(f"{field_name}: {value!r:.80} is not a string")
    return strings


def convert_number(field_name: str, value: Any) -> float:
    if type(value) is float:
        return value
    try:
        if hasattr(value, "__float__") and not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InvalidArgument(
            f"{field_name}: cannot convert this {type(value).__name__} to a single float ({error})"
        ) from None
    raise InvalidArgument(f"{field_name}: must be a number, not {value!r:.80}")


def convert_cost(value: Any) -> float | None:
    if value is None:
        return None
    if not 0 <= (cost := convert_number("cost", value)) <= _MAX_COST:
        raise InvalidArgument(f"cost: must be from 0 to {_MAX_COST}, not {cost}")
    return cost


def convert_subset(arms: Iterable[str] | None) -> pb.ArmSubset | None:
    return None if arms is None else pb.ArmSubset(names=convert_strings("arms", arms))


def encode_metadata(metadata: Metadata | None) -> str:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise InvalidArgument(f"metadata: must be a dict, not {metadata!r:.80}")
    metadata_json = encode_json("metadata", metadata) if metadata else ""
    if (byte_count := len(metadata_json.encode())) > _MAX_METADATA_BYTES:
        raise InvalidArgument(
            f"metadata: {byte_count:,} bytes is over the limit of {_MAX_METADATA_BYTES:,}"
        )
    if metadata_json.count("[") + metadata_json.count("{") > _MAX_METADATA_DEPTH:
        depth = _measure_depth(metadata_json)
        if depth > _MAX_METADATA_DEPTH:
            raise InvalidArgument(
                f"metadata: {depth:,} levels of nesting is over the limit of {_MAX_METADATA_DEPTH}"
            )
    return metadata_json


def encode_valid_entries(metadata: object, error: InvalidArgument) -> str:
    """Encode `error`, and the entries of the rejected `metadata` that are valid and fit."""
    error_entry = {"metadata_error": str(error)}
    remaining_bytes = _MAX_METADATA_BYTES - len(encode_metadata(error_entry).encode())
    copied_entries: dict[str, Any] = {}
    # Another thread may still modify `metadata`, so this works on copies.
    for key, value in dict(metadata).items() if isinstance(metadata, Mapping) else ():
        with suppress(InvalidArgument):
            text = encode_metadata({key: value})
            if (byte_count := len(text.encode())) <= remaining_bytes:
                remaining_bytes -= byte_count
                copied_entries |= json.loads(text)
    return encode_metadata(copied_entries | error_entry)


def _measure_depth(json_text: str) -> int:
    brackets = _NON_BRACKET_TEXT.sub("", json_text)
    return max(itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets))


def format_reason(reason: object) -> str:
    """Return a failure reason as truncated text. An exception is prefixed with its type."""
    is_exception = isinstance(reason, BaseException)
    text = f"{type(reason).__name__}: {reason}" if is_exception else str(reason)
    return _escape_surrogates(text[:_MAX_REASON_LENGTH])


def _convert_keys(value: Any) -> Any:
    """Replace the NumPy scalars among the keys of nested mappings."""
    if isinstance(value, Mapping):
        return {
            key.tolist() if hasattr(key, "tolist") else key: _convert_keys(member)
            for key, member in value.items()
        }
    return list(map(_convert_keys, value)) if isinstance(value, list | tuple) else value


def _convert_to_builtin(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy, PyTorch and pandas. Unlike `float`, it keeps integers.
        converted = value.tolist()
        if type(converted) is not type(value):
            return converted
    if hasattr(value, "__float__"):
        return float(value)
    if isinstance(value, Float | Int | Categorical):
        raise TypeError(f"{value!r:.80} must be directly in an arm's dict, under a parameter name")
    raise TypeError(
        f"{type(value).__name__} is not JSON serializable; convert it to strings or numbers"
    )


_JSON_ENCODER = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=_convert_to_builtin
)


def _escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which occur in file names and which protobuf rejects."""
    return text.encode(errors="backslashreplace").decode()
