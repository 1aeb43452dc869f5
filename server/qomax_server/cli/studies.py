"""Commands that create, inspect, update and delete studies."""

import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
lazy import msgspec

from qomax_server.cli.common import (
    JSONObject,
    convert_status_to_dict,
    json_option,
    print_json,
    study_argument,
    with_client,
    with_creating_client,
)
from qomax_server.cli.study_files import (
    create_file_option,
    create_study_from_file,
    update_study_from_file,
)
from qomax_server.cli.study_options import add_creation_options, add_update_options, pop_settings
lazy import qomax
lazy from qomax_server.cli import tables
lazy from qomax_server.policies import parse_policy_spec

_params_option = click.option(
    "--params",
    "params_by_arm",
    type=JSONObject(),
    help='Parameters by arm, such as \'{"svm": {"kernel": "rbf"}}\'.',
)


@click.command("create")
@study_argument
@click.argument("arm_names", metavar="[ARM]...", nargs=-1)
@create_file_option("A TOML or JSON study file. The other options override its settings.")
@click.option(
    "--policy",
    "policy_spec",
    metavar="NAME[:OPTION=VALUE,...]",
    help="The policy and its options, such as qomax-sda:q=0.9.",
)
@click.option(
    "--sampler",
    metavar="NAME",
    help="The sampler of search spaces: gaussian-process or random.  [default: gaussian-process]",
)
@click.option(
    "--direction",
    type=click.Choice(["maximize", "minimize"]),
    help="[default: maximize]",
)
@add_creation_options
@click.option("--seed", type=int, help="Make arms, parameters and trial seeds reproducible.")
@_params_option
@json_option
@with_creating_client
def create_study(
    client: qomax.Client,
    /,
    study_name: str,
    arm_names: tuple[str, ...],
    study_file: Path | None,
    policy_spec: str | None,
    params_by_arm: dict[str, Any] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Create a study, or join one with the same settings."""
    settings = pop_settings(options)
    settings |= {name: value for name, value in options.items() if value is not None}
    if policy_spec:
        settings["policy"], settings["policy_options"] = parse_policy_spec(policy_spec)
    if (arms := _build_arms(arm_names, params_by_arm)) or not study_file:
        settings["arms"] = arms
    if study_file:
        study = create_study_from_file(client, study_name, study_file, overrides=settings)
    else:
        study = client.create_study(study_name, **settings)
    _print_summary(study.status(), as_json=as_json)


@click.command("list")
@json_option
@with_client
def list_studies(client: qomax.Client, as_json: bool) -> None:
    """List the studies."""
    statuses = client.list_statuses()
    if as_json:
        print_json([convert_status_to_dict(status) for status in statuses])
    else:
        tables.print_studies(statuses)


@click.command("status")
@study_argument
@json_option
@with_client
def show_status(client: qomax.Client, study_name: str, as_json: bool) -> None:
    """Show a study's limits, its outages, its best result, its leader and its arms."""
    status = client.study(study_name).status()
    if as_json:
        print_json(convert_status_to_dict(status))
    else:
        tables.print_status(status)


@click.command("best")
@study_argument
@click.option(
    "-n",
    "--count",
    type=int,
    default=10,
    show_default=True,
    help="The number of trials, up to 100.",
)
@click.option("--arm", metavar="NAME", help="List only the trials of this arm.")
@json_option
@with_client
def show_best_trials(
    client: qomax.Client, study_name: str, count: int, arm: str | None, as_json: bool
) -> None:
    """List a study's best trials, with their parameters and metadata."""
    records = client.study(study_name).list_best_trials(count, arm=arm)
    if as_json:
        print_json([record._asdict() for record in records])
    else:
        tables.print_best_trials(records)


@click.command("watch")
@study_argument
@click.option("--after", default=0, metavar="N", help="Skip the events up to sequence number N.")
@json_option
@with_client
def watch_events(client: qomax.Client, study_name: str, after: int, as_json: bool) -> None:
    """Stream a study's best results, leader changes and outages, until it finishes."""
    for event in client.study(study_name).watch(after=after):
        click.echo(msgspec.json.encode(event) if as_json else tables.format_event(event))


@click.command("update")
@study_argument
@create_file_option("Apply the search spaces, the new arms and the limits of this study file.")
@click.option("--add", "--add-arm", "added_arms", multiple=True, metavar="ARM", help="Add an arm.")
@_params_option
@click.option(
    "--pause", "paused_arms", multiple=True, metavar="ARM", help="Stop assigning trials to an arm."
)
@click.option("--resume", "resumed_arms", multiple=True, metavar="ARM", help="Resume a paused arm.")
@add_update_options
@json_option
@with_client
def update_study(
    client: qomax.Client,
    /,
    study_name: str,
    study_file: Path | None,
    added_arms: tuple[str, ...],
    params_by_arm: dict[str, Any] | None,
    paused_arms: tuple[str, ...],
    resumed_arms: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Update a running study. --add, --pause and --resume are repeatable.

    Each limit includes the part that is already used, and `none` removes it. A finished study
    continues if it is below all of its limits.
    """
    changes = pop_settings(options)
    arms = _build_arms(added_arms, params_by_arm)
    if not (study_file or arms or paused_arms or resumed_arms or changes):
        raise click.UsageError("give --file, --add, --pause, --resume or a limit such as --budget")
    if study_file and arms:
        raise click.UsageError(f"{study_file} defines the arms, so omit --add and --params")
    changes |= {"pause_arms": paused_arms, "resume_arms": resumed_arms}
    study = client.study(study_name)
    if study_file:
        update_study_from_file(study, study_file, changes)
    else:
        study.update(add_arms=arms, **changes)
    status = study.status()
    _print_summary(status, as_json=as_json)
    if status.finish_reason == "max_seconds" and status.started:
        elapsed_seconds = (datetime.now(UTC) - status.started).total_seconds()
        message = f"The first trial started {elapsed_seconds:.0f} s ago"
        click.echo(f"{message}, so only a larger --max-seconds continues the study", err=True)


@click.command("delete")
@study_argument
@click.option(
    "--yes",
    "-y",
    "is_confirmed",
    is_flag=True,
    help="Skip the confirmation prompt, which appears only in a terminal.",
)
@with_client
def delete_study(client: qomax.Client, study_name: str, is_confirmed: bool) -> None:
    """Delete a study and all of its trials."""
    if not is_confirmed and sys.stdin.isatty():
        try:
            status = client.study(study_name).status()
            prompt = f"Delete {study_name} and its {status.completed + status.failed:,} results?"
        except qomax.DataLoss:
            prompt = f"Delete the corrupt study {study_name}?"
        click.confirm(prompt, abort=True)
    client.delete_study(study_name)
    click.echo(f"Deleted {study_name}")


def _build_arms(arm_names: tuple[str, ...], params_by_arm: dict[str, Any] | None) -> Any:
    """Combine arm names and `--params` into the SDK's `arms` argument."""
    if not (arm_names and params_by_arm):
        return arm_names or params_by_arm or ()
    if unknown_arms := params_by_arm.keys() - set(arm_names):
        raise click.BadParameter(
            f"{min(unknown_arms)!r} is not one of the arms", param_hint="--params"
        )
    if len(set(arm_names)) < len(arm_names):
        return arm_names  # A dict would hide the duplicates, which the server must reject.
    return {name: params_by_arm.get(name) for name in arm_names}


def _print_summary(status: qomax.Status, *, as_json: bool) -> None:
    if as_json:
        print_json(convert_status_to_dict(status))
    else:
        click.echo(tables.format_summary(status))
