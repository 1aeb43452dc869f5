"""Format numbers, durations and user-supplied text for display."""

from collections.abc import Iterable, Sequence
from typing import Any

_MIN_PRECISION = 6
_MAX_PRECISION = 15
"""Values that differ only in later digits differ by rounding error."""


def format_number(value: float | None, precision: int = _MIN_PRECISION) -> str:
    """Format `value` with `precision` significant digits, or with all of its integer part."""
    if value is None:
        return "-"
    is_integral = 10 ** (precision - 1) <= abs(value) < 1e15
    return f"{value:,.0f}" if is_integral else f"{value:,.{precision}g}"


def choose_precision(values: Iterable[float | None]) -> int:
    """Return the lowest precision at which `format_number` tells different `values` apart."""
    distinct_values = set(values)

    def count_texts(precision: int) -> int:
        return len({format_number(value, precision) for value in distinct_values})

    max_count = count_texts(_MAX_PRECISION)
    precisions = range(_MIN_PRECISION, _MAX_PRECISION + 1)
    return next(precision for precision in precisions if count_texts(precision) >= max_count)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.1f} s"


def escape_and_truncate(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length` characters, and escape terminal control characters."""
    if len(text) <= max_length and text.isprintable():
        return text
    characters = (char if char.isprintable() else ascii(char)[1:-1] for char in text[:max_length])
    return "".join(characters) + "…" * (len(text) > max_length)


def shorten_name(name: str, max_length: int = 120) -> str:
    """Remove the middle of a long name, because related names often differ only at the end."""
    half_length = max_length // 2
    return name if len(name) <= max_length else f"{name[:half_length]}…{name[-half_length:]}"


def format_progress(budget_used: int, budget: int | None, result_count: int) -> str:
    """Format the budget usage. Imported results use no budget, and are counted separately."""
    usage = f"{budget_used:,}" if budget is None else f"{budget_used:,} of {budget:,}"
    imported_count = result_count - budget_used
    return f"{imported_count:,} imported + {usage}" if imported_count else usage


def format_outage_scope(arm_name: str | None, host: str | None) -> str:
    """Format what an outage affects, as the object of "outage of"."""
    if arm_name is not None:
        return f"arm {escape_and_truncate(arm_name, 80)}"
    if host is not None:
        return f"host {escape_and_truncate(host, 80)}" if host else "unnamed workers"
    return "the study"


def format_outage_scopes(scopes: Sequence[str]) -> str:
    """Format the first scope of a non-empty list, and the number of the others."""
    return scopes[0] + (f" and {len(scopes) - 1:,} more" if scopes[1:] else "")


def split_optuna_metadata(metadata: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parameters that `qomax.optuna` stored, and the rest without its sampler state."""
    if not all(isinstance(metadata.get(key), dict) for key in ("params", "user_attrs", "optuna")):
        return {}, metadata
    hidden_keys = "optuna", "params"
    other_entries = {k: v for k, v in metadata.items() if k not in hidden_keys and v != {}}
    return metadata["params"], other_entries
