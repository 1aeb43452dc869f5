"""Load recorded rewards and costs from a result file."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec import Struct

from qomax_server.errors import InvalidArgument
from qomax_server.files.io import prefix_errors_with_path
from qomax_server.files.options import ResultFileOptions
from qomax_server.files.reader import ResultReader, normalize_name, parse_direction
from qomax_server.lab.experiment import CostUnit

MAX_FILE_CHARACTERS = 2**28


class Recording(Struct, frozen=True):
    """Recorded results. Each mapping is by task and then by arm.

    Args:
        rewards: The rewards, with NaN for a failed trial.
        seconds: The durations of the trials that have one.
        costs: The reported costs of the trials that have one.
        direction: `maximize` or `minimize`, if the file states it.
    """

    rewards: Mapping[str, Mapping[str, Sequence[float]]]
    seconds: Mapping[str, Mapping[str, Sequence[float]]] = frozendict()
    costs: Mapping[str, Mapping[str, Sequence[float]]] = frozendict()
    direction: str | None = None

    def compute_mean_costs(self, task: str, cost: CostUnit) -> dict[str, float]:
        """Return the mean cost of a pull by arm. Raise `InvalidArgument` if it is unknown."""
        if cost == "pulls":
            return dict.fromkeys(self.rewards[task], 1.0)
        name = "seconds" if cost == "time" else "cost"
        values_by_arm = (self.seconds if cost == "time" else self.costs).get(task, {})
        location = f" of the task {task!r}" if task else ""
        for arm in self.rewards[task]:
            if not values_by_arm.get(arm):
                raise InvalidArgument(
                    f"cost: {cost!r} requires a column {name!r}, but the arm {arm!r}{location} has "
                    f"no value in it; if it has another name, give --{name}-column"
                )
        mean_by_arm = {arm: fmean(values_by_arm[arm]) for arm in self.rewards[task]}
        if not any(mean_by_arm.values()):
            raise InvalidArgument(f"cost: every value{location} in the column {name!r} is 0")
        return mean_by_arm


def read_recording(path: str | Path, **options: Any) -> Recording:
    """Read the results in any file that `qomax import` reads.

    Args:
        path: A regular file with up to 256 MiB of text, optionally compressed with gzip.
        **options: `arm_column`, `reward_column`, `task_column`, `state_column`, `seconds_column`,
            `cost_column`, `wide_columns`, `sheet`, `decimal` and `encoding`.

    Returns:
        The recording. A file without a task column has one task, named "".

    Raises:
        ValueError: The file is unreadable, malformed or ambiguous, or has no results.
    """
    path = Path(path)
    rewards: dict[str, dict[str, list[float]]] = {}
    seconds: dict[str, dict[str, list[float]]] = {}
    costs: dict[str, dict[str, list[float]]] = {}
    task_names: dict[str, str] = {}
    arm_names: dict[str, str] = {}
    directions = set()
    with prefix_errors_with_path(path):
        file_options = ResultFileOptions(**options)
        reader = ResultReader(path, file_options, max_characters=MAX_FILE_CHARACTERS)
        for row in reader:
            if row.state not in ("completed", "failed"):
                continue
            location = reader.format_location(row.number)
            task = _register_name(task_names, row.task, location)
            arm = _register_name(arm_names, row.arm, location)
            for values, value in (
                (rewards, row.value if row.state == "completed" else math.nan),
                (seconds, reader.parse_seconds(row)),
                (costs, reader.parse_cost(row)),
            ):
                if value is not None:
                    values.setdefault(task, {}).setdefault(arm, []).append(value)
            if direction := parse_direction(row):
                directions.add(direction)
            if len(directions) > 1:
                raise InvalidArgument(
                    f"{location}: the file has both directions, maximize and minimize; "
                    "replay each separately"
                )
        if not rewards:
            raise InvalidArgument("the file has no results")
    return Recording(rewards, seconds, costs, direction=min(directions, default=None))


def read_rewards(path: str | Path, **options: Any) -> Mapping[str, Mapping[str, Sequence[float]]]:
    """Return the `rewards` of `read_recording(path, **options)`."""
    return read_recording(path, **options).rewards


def _register_name(name_by_key: dict[str, str], raw_name: str, location: str) -> str:
    """Return the normalized name. Reject it if an earlier name differs only in letter case."""
    name = normalize_name(raw_name)
    if (earlier_name := name_by_key.setdefault(name.casefold(), name)) != name:
        raise InvalidArgument(
            f"{location}: {name!r} and {earlier_name!r} differ only in letter case; "
            "use one spelling, or rename one of them"
        )
    return name
