"""The limits that finish a study."""

import math
from collections.abc import Mapping
from typing import Literal

from qomax_server.errors import InvalidArgument
from qomax_server.study.limits import MAX_TRIALS_PER_STUDY

type FinishReason = Literal[
    "budget", "target", "max_seconds", "max_cost", "max_trials_without_improvement"
]
"""The name of a limit, which is also its field in the settings."""

type LimitValues = Mapping[str, float | None]
"""Limits by name. None means no limit."""

OPTIONAL_LIMITS = ("target", "max_seconds", "max_cost", "max_trials_without_improvement")
"""All limits but the budget, which some policies require."""


def validate_limits(values: LimitValues) -> None:
    for name, value in values.items():
        if value is None:
            continue
        if name == "target":
            if not math.isfinite(value):
                raise InvalidArgument(f"target: must be finite, not {value}")
        elif name in ("max_seconds", "max_cost"):
            if not 0 < value < math.inf:
                raise InvalidArgument(f"{name}: must be finite and above 0, not {value}")
        elif not 1 <= value <= MAX_TRIALS_PER_STUDY:
            raise InvalidArgument(
                f"{name}: must be from 1 to {MAX_TRIALS_PER_STUDY:,}, not {value}"
            )
