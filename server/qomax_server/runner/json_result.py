"""Read the reward, the cost and the metadata from a last line that is a JSON object."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import qomax
from qomax._converters import convert_cost, encode_metadata
from qomax_server.runner.credentials import Redactor
from qomax_server.runner.number_formats import RewardParseError, parse_number

logger = logging.getLogger("qomax")


def parse_json_object(line: str) -> dict[str, Any]:
    """Parse `line`, which starts with a brace, or raise `RewardParseError`."""
    try:
        fields: dict[str, Any] = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise RewardParseError(f"the last line, {line!r:.80}, is not valid JSON: {error}") from None
    return fields


def parse_reward_field(fields: Mapping[str, Any], reward_key: str) -> float:
    """Return the reward in `fields`, or raise `RewardParseError`."""
    if reward_key not in fields:
        raise RewardParseError(
            f"the JSON on the last line has no key {reward_key!r}; "
            f"pass one of {list(fields)!r:.200} as --reward-key"
        )
    return _parse_number_field(fields[reward_key], source=f"the JSON value of {reward_key!r}")


def attach_json_fields(
    trial: qomax.Trial, fields: Mapping[str, Any], reward_key: str, redactor: Redactor
) -> None:
    """Set the cost of `trial`, and add the other `fields` to its metadata, except for the reward.

    An invalid cost or metadata is logged and replaced by its error, so that the reward is stored.
    """

    def record_error(key: str, error: Exception) -> None:
        logger.warning("Trial %s has %s: %s", trial.id, key, error)
        trial.metadata[key] = str(error)

    metadata = {key: value for key, value in fields.items() if key != reward_key}
    if (cost := metadata.pop("cost", None)) is not None:
        try:
            cost = json.loads(redactor.redact_json(json.dumps(cost)))  # An error quotes it.
            trial.cost = convert_cost(_parse_number_field(cost, source="the cost"))
        except (RewardParseError, qomax.InvalidArgument) as error:
            record_error("cost_error", error)
    if isinstance(metadata.get("metadata"), dict):
        nested_metadata = metadata.pop("metadata")
        metadata |= nested_metadata
    metadata = {
        f"command_{key}" if key in trial.metadata else key: value for key, value in metadata.items()
    }
    try:
        metadata = json.loads(redactor.redact_json(encode_metadata(metadata) or "{}"))
        encode_metadata(metadata | trial.metadata)  # Checks the size limit of the merged metadata.
        trial.metadata = metadata | trial.metadata
    except qomax.InvalidArgument as error:
        record_error("metadata_error", error)


def _parse_number_field(value: Any, *, source: str) -> float:
    """Parse a JSON number, or a string with one number, as shell scripts often print it."""
    return parse_number(value if isinstance(value, str) else json.dumps(value), source=source)
