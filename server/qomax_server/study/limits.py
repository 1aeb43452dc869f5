"""Size limits on requests, and the validators that enforce them."""

import json
import re
from typing import Any

from qomax_server.errors import InvalidArgument

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_NAME_BYTES = 1024
MAX_ARM_COUNT = 10_000
MAX_ARMS_BYTES = 8 * 2**20
MAX_TRIALS_PER_CALL = 10_000
MAX_OPEN_TRIALS = 100_000
MAX_TRIALS_PER_STUDY = 2**31
MAX_IMPORT_COUNT = 10_000
MAX_METADATA_BYTES = 256 * 2**10
MAX_TRIAL_PARAMS_BYTES = 256 * 2**10
MAX_PARAMS_BYTES_PER_CALL = 2**19
MAX_ENQUEUED_TRIALS = 10_000
MAX_PRIOR_STUDY_COUNT = 100
MAX_COST = 1e100
MAX_JSON_DEPTH = 100
MAX_REASON_LENGTH = 4096
MAX_LEASE_SECONDS = 366 * 24 * 3600
DEFAULT_LEASE_SECONDS = 24 * 3600.0

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def quote(text: str) -> str:
    """Quote and truncate `text` for an error message, which must fit in a gRPC trailer."""
    return repr(text if len(text) <= 80 else text[:80] + "…")


def validate_at_most(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidArgument(f"{field}: {count:,} {unit} is over the limit of {limit:,}")


def validate_text(field: str, text: str) -> None:
    validate_at_most(field, len(text.encode()), MAX_NAME_BYTES, "bytes")
    if _CONTROL_CHARACTER.search(text):
        raise InvalidArgument(f"{field}: {quote(text)} has a control character; remove it")


def validate_name(field: str, name: str) -> None:
    if not name.strip():
        raise InvalidArgument(f"{field}: a name is required")
    validate_text(field, name)


def validate_lease(lease_seconds: float) -> None:
    if not 0 < lease_seconds <= MAX_LEASE_SECONDS:
        raise InvalidArgument(
            f"lease_seconds: must be above 0 and at most {MAX_LEASE_SECONDS:,}, not {lease_seconds}"
        )


def validate_range(field: str, value: float, limit: float) -> float:
    """Return `value` if it is from 0 to `limit`, and otherwise raise `InvalidArgument`."""
    if not 0 <= value <= limit:
        raise InvalidArgument(f"{field}: must be from 0 to {limit:,}, not {value}")
    return value


def parse_json(field: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{field}: not JSON: {error}") from None
    # The depth limit keeps stored values readable by clients with a small stack.
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        validate_at_most(field, _measure_depth(value), MAX_JSON_DEPTH, "levels of nesting")
    return value


def parse_json_object(field: str, text: str) -> dict[str, Any]:
    validate_at_most(field, len(text.encode()), MAX_METADATA_BYTES, "bytes")
    value = parse_json(field, text or "{}")
    if not isinstance(value, dict):
        raise InvalidArgument(f"{field}: must be a JSON object, not {quote(text)}")
    return value


def _measure_depth(value: Any) -> int:
    depth = 0
    level = [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [
            child for item in level for child in (item.values() if type(item) is dict else item)
        ]
    return depth
