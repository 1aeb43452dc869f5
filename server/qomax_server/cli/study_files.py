"""Create and update studies from a study file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from qomax_server.cli.study_options import LIMIT_NAMES, format_option_name
from qomax_server.errors import InvalidArgument
lazy import qomax
lazy from qomax_server.files.study_file import read_study_file


def create_file_option[F: Callable[..., None]](help_text: str) -> Callable[[F], F]:
    """Return a decorator that adds `--file`."""
    path_type = click.Path(dir_okay=False, path_type=Path)
    return click.option("--file", "study_file", type=path_type, help=help_text)


def create_study_from_file(
    client: qomax.Client, study_name: str, path: Path, overrides: Mapping[str, Any] = frozendict()
) -> qomax.Study:
    """Create or join a study. `overrides` replace the file's settings, except for its arms."""
    settings = read_study_file(path)
    if "arms" in settings and "arms" in overrides:
        raise click.UsageError(f"{path} defines the arms, so omit ARM and --params")
    try:
        return client.create_study(study_name, **{"arms": (), **settings, **overrides})
    except (qomax.InvalidArgument, qomax.NotFound) as error:
        field = str(error).partition(":")[0]
        if field == "study" or field in overrides:
            raise
        raise InvalidArgument(f"{path}: {error}") from None


def update_study_from_file(study: qomax.Study, path: Path, changes: Mapping[str, Any]) -> None:
    """Apply the file's new arms, search spaces and limits, and `changes` for `Study.update`."""
    settings = read_study_file(path)
    arms = settings.pop("arms", {})
    file_changes = {name: settings.pop(name, ...) for name in LIMIT_NAMES}
    status = study.status()
    _validate_fixed_settings(path, settings, status)
    space_by_arm = {
        name: params
        for name, params in arms.items()
        if name in status.arms and _has_search_space(params)
    }
    for name in space_by_arm:
        if not isinstance(constants := status.arms[name].params, dict):
            raise InvalidArgument(
                f"{path}: arm {name!r} cannot have a space, because its params in the study are "
                f"{constants!r:.80} instead of a table"
            )
    # The server ignores an added arm that it has, and rejects one whose definition differs.
    file_changes["add_arms"] = {name: arms[name] for name in arms if name not in space_by_arm}
    study.update(**{**file_changes, **changes})
    for name, params in space_by_arm.items():
        study.update_search_space(name, params)

    for name in LIMIT_NAMES:
        if file_changes[name] is ... and name not in changes and vars(status)[name] is not None:
            option = format_option_name(name)
            click.echo(f"{path} omits {name}, which stays; {option} none removes it", err=True)
    for name, arm in status.arms.items():
        if arms and name not in arms:
            click.echo(f"{path} omits the arm {name!r}, which stays; --pause stops it", err=True)
        elif name in space_by_arm:
            for constant in sorted(arm.params.keys() - space_by_arm[name].keys()):
                message = f"{path} omits the constant {constant!r} of {name!r}, which stays"
                click.echo(message, err=True)


def _validate_fixed_settings(path: Path, settings: dict[str, Any], status: qomax.Status) -> None:
    stored_settings = vars(status) | {"prior": sorted(set(status.prior))}
    if "prior" in settings:
        settings = settings | {"prior": sorted(set(settings["prior"]))}
    if "policy_options" in settings:  # The stored options include the defaults.
        settings = settings | {"policy_options": status.policy_options | settings["policy_options"]}
    for key, value in settings.items():
        if value != stored_settings[key]:
            raise InvalidArgument(
                f"{path}: {key}: cannot change from {stored_settings[key]!r} to {value!r}; "
                "create another study, and import this study's export"
            )


def _has_search_space(params: object) -> bool:
    return isinstance(params, dict) and any(
        isinstance(value, qomax.Float | qomax.Int | qomax.Categorical) for value in params.values()
    )
