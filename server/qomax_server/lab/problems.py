"""Simulation problems, and the parser of their TOML files."""

import math
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
from msgspec import Struct

from qomax_server.errors import InvalidArgument
from qomax_server.files.io import prefix_errors_with_path, read_lines
from qomax_server.lab.distributions import Constant, Distribution, Mixture
from qomax_server.lab.experiment import MAX_ARM_COUNT, CostUnit, validate_range
from qomax_server.lab.tails import MIN_TAIL_PROBABILITY
from qomax_server.policies import FAILED_SCORE

MAX_FILE_CHARACTERS = 2**20

# SciPy computes their extreme quantiles by summation, which can exhaust memory.
_UNSUPPORTED_DISTRIBUTIONS = {"zipf", "betanbinom"}


class Problem(Struct, frozen=True):
    """A named set of arms with known reward distributions.

    Args:
        name: The label of the problem in results.
        arms: The distribution by arm name: a frozen `scipy.stats` distribution, a `Constant` or
            a `Mixture`.
        seconds: The duration of one pull by arm name. If given, a horizon is a total duration
            in seconds instead of a pull count.
        costs: The reported cost of one pull by arm name. If given, a horizon is a total cost.

    Raises:
        ValueError: Both `seconds` and `costs` are given, one of them does not have exactly the
            keys of `arms`, or one of their values is not positive and finite.
    """

    name: str
    arms: Mapping[str, Distribution]
    seconds: Mapping[str, float] = frozendict()
    costs: Mapping[str, float] = frozendict()

    def __post_init__(self) -> None:
        if self.seconds and self.costs:
            raise InvalidArgument(f"{self.name}: give the arms seconds or cost, but not both")
        key = "cost" if self.costs else "seconds"
        value_by_arm = self.costs or self.seconds
        if value_by_arm and (mismatched_arms := value_by_arm.keys() ^ self.arms.keys()):
            raise InvalidArgument(
                f"{self.name}: give {key} for every arm or for none; "
                f"check arm {min(mismatched_arms)!r}"
            )
        for arm, value in value_by_arm.items():
            if not 0 < value < math.inf:
                raise InvalidArgument(
                    f"{self.name}: give arm {arm!r} {key} above 0 and finite, not {value}"
                )

    @property
    def cost_unit(self) -> CostUnit:
        """What a horizon of this problem measures."""
        return "reported" if self.costs else "time" if self.seconds else "pulls"


def read_problem(path: str | Path) -> Problem:
    """Read a problem from a TOML file.

    Args:
        path: A UTF-8 file of at most 1 MiB, with one `[arms.NAME]` table per arm.

    Returns:
        The problem, whose name is the file name without its extension.

    Raises:
        ValueError: The file is unreadable, or does not describe a valid problem.
    """
    path = Path(path)
    with prefix_errors_with_path(path):
        try:
            document = tomllib.loads("".join(read_lines(path, max_characters=MAX_FILE_CHARACTERS)))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InvalidArgument(str(error)) from None
    match document:
        case {"arms": dict(arms), **unknown_items} if arms:
            _reject_unknown_keys(unknown_items, str(path))
            validate_range(f"{path}: arms", len(arms), minimum=1, maximum=MAX_ARM_COUNT)
            seconds, costs = (
                {
                    name: _parse_number(arm.pop(key), f"{path}: arms.{name}.{key}")
                    for name, arm in arms.items()
                    if isinstance(arm, dict) and key in arm
                }
                for key in ("seconds", "cost")
            )
            distributions = {
                name: _parse_distribution(arm, f"{path}: arms.{name}") for name, arm in arms.items()
            }
            return Problem(name=path.stem, arms=distributions, seconds=seconds, costs=costs)
    raise InvalidArgument(f"{path}: give each arm a table named [arms.NAME]")


def _parse_distribution(table: object, location: str) -> Distribution:
    match table:
        case {"distribution": str(name), **parameters}:
            return _parse_scipy_distribution(name, parameters, location)
        case {"reward": reward, **unknown_items}:
            _reject_unknown_keys(unknown_items, location)
            return Constant(
                FAILED_SCORE if reward == "failed" else _parse_number(reward, f"{location}.reward")
            )
        case {"mixture": list(parts), **unknown_items}:
            _reject_unknown_keys(unknown_items, location)
            return _parse_mixture(parts, f"{location}.mixture")
    raise InvalidArgument(
        f'{location}: give distribution = "NAME", reward = NUMBER or mixture = [PARTS]'
    )


def _parse_scipy_distribution(
    name: str, parameters: Mapping[Any, object], location: str
) -> Distribution:
    family = getattr(scipy.stats, name, None)
    if not isinstance(family, scipy.stats.rv_continuous | scipy.stats.rv_discrete):
        raise InvalidArgument(
            f"{location}: scipy.stats has no distribution {name!r}; "
            "valid names include norm, lognorm, expon and pareto"
        )
    if name in _UNSUPPORTED_DISTRIBUTIONS:
        raise InvalidArgument(
            f"{location}: SciPy cannot compute the extreme quantiles of {name}; try pareto"
        )
    shapes = family.shapes.split(", ") if family.shapes else []
    optional_names = ["loc", "scale"] if isinstance(family, scipy.stats.rv_continuous) else ["loc"]
    if not set(shapes) <= set(parameters) <= {*shapes, *optional_names}:
        signature = ", ".join([*shapes, f"optionally {' and '.join(optional_names)}"])
        raise InvalidArgument(
            f"{location}: {name} takes {signature}; got {', '.join(parameters) or 'none'}"
        )
    arguments = {
        key: _parse_number(value, f"{location}.{key}") for key, value in parameters.items()
    }
    if math.isnan(family.support(**arguments)[0]):
        raise InvalidArgument(f"{location}: {arguments} is outside the range of scipy.stats.{name}")
    with np.errstate(all="ignore"):
        if not np.isfinite(family.isf([MIN_TAIL_PROBABILITY, 1 - 1e-3], **arguments)).all():
            raise InvalidArgument(
                f"{location}: the rewards of {name} with {arguments} overflow; use a lighter tail"
            )
    distribution: Distribution = family(**arguments)
    return distribution


def _parse_mixture(tables: list[object], location: str) -> Mixture:
    parts = []
    for part_number, table in enumerate(tables, start=1):
        part_location = f"{location}, part {part_number}"
        match table:
            case {"weight": weight, **part_table} if (
                _parse_number(weight, f"{part_location}, weight") > 0
            ):
                parts.append((weight, _parse_distribution(part_table, part_location)))
            case _:
                raise InvalidArgument(
                    f"{part_location}: give it a weight above 0, in {table!r:.80}"
                )
    total_weight = sum(weight for weight, _ in parts)
    if not math.isclose(total_weight, 1):
        raise InvalidArgument(
            f"{location}: the weights sum to {total_weight:.10g}, but must sum to 1"
        )
    return Mixture(parts)


def _parse_number(value: object, location: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e308:
        raise InvalidArgument(
            f"{location}: give a finite number, without quotes, instead of {value!r}"
        )
    # SciPy requires integer counts, and supports only 64-bit integers.
    return int(value) if value.is_integer() and abs(value) < 2**63 else float(value)


def _reject_unknown_keys(unknown_items: Mapping[Any, object], location: str) -> None:
    if unknown_items:
        raise InvalidArgument(f"{location}: remove the unknown key {next(iter(unknown_items))!r}")
