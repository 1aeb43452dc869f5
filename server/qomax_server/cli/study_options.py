"""The options for a study's limits and prior, which `create`, `update` and `run` share."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import click


class _Limit(NamedTuple):
    value_type: type[int | float]
    metavar: str
    help_text: str


_LIMITS = frozendict(
    budget=_Limit(int, "N", "Finish the study after this many results in total."),
    target=_Limit(float, "REWARD", "Finish the study when a reward reaches this value."),
    max_seconds=_Limit(float, "SECONDS", "Start no trial this long after the study's first one."),
    max_cost=_Limit(float, "COST", "Finish the study when its reported costs reach this total."),
    max_trials_without_improvement=_Limit(
        int, "N", "Finish the study after this many results without a new best."
    ),
)
LIMIT_NAMES = tuple(_LIMITS)

arm_subset_option = click.option(
    "--arm",
    "arm_names",
    multiple=True,
    metavar="NAME",
    help="An arm that this worker can run. Repeatable.  [default: all]",
)


def format_option_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_creation_options[F: Callable[..., None]](command: F) -> F:
    """Add the limits and `--prior`, which `pop_settings` collects."""
    command = click.option(
        "--prior",
        multiple=True,
        metavar="STUDY",
        help="Start from the arms and parameters that did well in this study. Repeatable.",
    )(command)
    return _add_limit_options(command, is_removable=False)


def add_update_options[F: Callable[..., None]](command: F) -> F:
    """Add the limits, each of which also accepts `none`. `pop_settings` collects them."""
    return _add_limit_options(command, is_removable=True)


def pop_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the limits and the prior from `options`, and return those that were given."""
    values = {name: options.pop(name, None) for name in (*LIMIT_NAMES, "prior")}
    return {
        name: None if value == "none" else value
        for name, value in values.items()
        if value not in (None, ())
    }


def _add_limit_options[F: Callable[..., None]](command: F, *, is_removable: bool) -> F:
    for name, (value_type, metavar, help_text) in reversed(_LIMITS.items()):
        command = click.option(
            format_option_name(name),
            type=_create_removable_parser(value_type) if is_removable else value_type,
            metavar=f"{metavar}|none" if is_removable else metavar,
            help=help_text,
        )(command)
    return command


def _create_removable_parser(
    value_type: type[int | float],
) -> Callable[[str], float | Literal["none"]]:
    def parse_limit(text: str) -> float | Literal["none"]:
        try:
            return "none" if text.lower() == "none" else value_type(text)
        except ValueError:
            description = "an integer" if value_type is int else "a number"
            raise ValueError(f"{text!r} is neither {description} nor 'none'") from None

    return parse_limit
