"""Commands that enqueue, request, report and void trials, for shell scripts and operators."""

import json
import sys
import threading
from contextlib import suppress
from datetime import datetime
from typing import Any

import click

from qomax_server.cli.common import (
    JSONObject,
    format_local_time,
    json_option,
    print_json,
    study_argument,
    with_client,
)
from qomax_server.cli.study_options import arm_subset_option
lazy import qomax
lazy from qomax.records import State
lazy from qomax_server.files.param_columns import parse_value
lazy from qomax_server.formatting import format_count
lazy from qomax_server.study.outages import parse_host

_STUDY_FINISHED_EXIT_CODE = 3
_WAIT_MESSAGE_DELAY_SECONDS = 1


@click.command("enqueue")
@study_argument
@click.argument("arm_name", metavar="ARM")
@click.argument("assignments", metavar="[NAME=VALUE]...", nargs=-1)
@click.option("--params", type=JSONObject(), help="The values as a JSON object.")
@with_client
def enqueue_trial(
    client: qomax.Client,
    study_name: str,
    arm_name: str,
    assignments: tuple[str, ...],
    params: dict[str, Any] | None,
) -> None:
    """Add a trial that runs next. Parameters without a value are sampled.

    Enqueuing the same arm and values again adds nothing.
    """
    study = client.study(study_name)
    if (arm := study.status().arms.get(arm_name)) is None:
        raise click.ClickException(f"arm: the study has no arm {arm_name!r:.80}")
    constants = arm.params if isinstance(arm.params, dict) else {}
    params = params or {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not separator or name in params:
            raise click.UsageError(f"{assignment!r:.80}: give each parameter once, as NAME=VALUE")
        parameter = arm.space.get(name) or qomax.Categorical([constants.get(name)])
        params[name] = parse_value(text, parameter)
    study.enqueue_trial(arm_name, params)
    click.echo(f"Enqueued a trial of {arm_name}, unless it was enqueued before")


@click.command("next")
@study_argument
@click.option(
    "--lease",
    "lease_seconds",
    type=float,
    metavar="SECONDS",
    default=24 * 3600,
    help="The time until the trial expires.  [default: 24 hours]",
)
@arm_subset_option
@click.option("--key", help="The same key returns the same trial, until that has a result.")
@click.option("--timeout", type=float, metavar="SECONDS", help="The maximum wait for a trial.")
@json_option
@with_client
def request_trial(
    client: qomax.Client,
    study_name: str,
    lease_seconds: float,
    arm_names: tuple[str, ...],
    key: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Open a trial, and print its id, arm and seed, separated by tabs.

    For an arm with a search space, a fourth field has the trial's parameters as JSON.

    Blocks during an outage, while its arms are paused or suspended, and while open trials reserve
    the remaining budget or cost, and prints the cause to standard error. Exits with 3 if the study
    is finished.
    """
    study = client.study(study_name)
    timer = threading.Timer(_WAIT_MESSAGE_DELAY_SECONDS, _print_wait_cause, args=[study, arm_names])
    timer.daemon = True
    timer.start()
    try:
        trial = study.next_arm(
            arms=arm_names or None, lease_seconds=lease_seconds, key=key, timeout=timeout
        )
    finally:
        timer.cancel()
    if trial is None:
        click.echo(f"{study_name} is finished", err=True)
        sys.exit(_STUDY_FINISHED_EXIT_CODE)
    if as_json:
        print_json({"id": trial.id, "arm": trial.arm, "seed": trial.seed, "params": trial.params})
        return
    fields = [trial.id, trial.arm, str(trial.seed)]
    # Other arms have three fields, because `read id arm seed` would append a fourth to the seed.
    if trial.params and study.status().arms[trial.arm].space:
        fields.append(json.dumps(trial.params))
    click.echo("\t".join(fields))


def _print_wait_cause(study: qomax.Study, arm_names: tuple[str, ...]) -> None:
    """Print why `study` assigns no trial, unless the cause is an outage, which the SDK logs."""
    with suppress(qomax.Error):  # `next_arm` gets the same error, and raises it.
        status = study.status()
        arms = [arm for name, arm in status.arms.items() if not arm_names or name in arm_names]
        open_trials = format_count(status.open, "open trial")
        if all(arm.paused for arm in arms):
            cause = "all requested arms are paused" if arm_names else "all arms are paused"
        elif all(arm.paused or arm.suspended_until for arm in arms):
            end_time = min(filter(None, [arm.suspended_until for arm in arms if not arm.paused]))
            cause = f"the arms are suspended until {format_local_time(end_time)}"
        elif status.open and status.budget and status.spent + status.open >= status.budget:
            cause = f"the remaining budget is reserved by {open_trials}"
        elif status.open and status.max_cost and not status.outages:
            cause = f"the remaining cost is reserved by {open_trials}"
        else:
            return
        click.echo(f"Waiting: {cause}", err=True)


# Without `ignore_unknown_options`, a negative reward would be parsed as an option.
@click.command("report", context_settings={"ignore_unknown_options": True})
@study_argument
@click.argument("trial_id", metavar="TRIAL")
@click.argument("reward", type=float, required=False)
@click.option(
    "--fail",
    "failure_reason",
    is_flag=False,
    flag_value="",
    metavar="[REASON]",
    help="Report that the trial failed.",
)
@click.option("--expected", is_flag=True, help="The failure is a normal outcome, not an outage.")
@click.option("--release", is_flag=True, help="Release the trial without a result.")
@click.option(
    "--retry-after",
    "retry_after_seconds",
    type=float,
    metavar="SECONDS",
    help="With --release, also suspend the arm for this long, as after a rate limit.",
)
@click.option("--cost", type=float, help="The cost of the trial, in the unit of --max-cost.")
@click.option("--metadata", type=JSONObject(), help="A JSON object to store with the result.")
@with_client
def report_result(
    client: qomax.Client,
    study_name: str,
    trial_id: str,
    reward: float | None,
    failure_reason: str | None,
    expected: bool,
    release: bool,
    retry_after_seconds: float | None,
    cost: float | None,
    metadata: dict[str, Any] | None,
) -> None:
    """Report the result of a trial. This command is idempotent."""
    if (reward is not None) + (failure_reason is not None) + release != 1:
        raise click.UsageError("give exactly one of REWARD, --fail and --release")
    if retry_after_seconds is not None and not release:
        raise click.UsageError("--retry-after requires --release")
    if cost is not None and release:
        raise click.UsageError("a released trial has no cost; use --fail to record --cost")
    study = client.study(study_name)
    if reward is not None:
        study.report(trial_id, reward, metadata, cost=cost)
    elif failure_reason is not None:
        study.fail(trial_id, failure_reason, metadata, expected=expected, cost=cost)
    else:
        study.release(trial_id, retry_after_seconds)


def _parse_timestamp(text: str) -> datetime:
    timestamp = datetime.fromisoformat(text)
    return timestamp if timestamp.tzinfo else timestamp.astimezone()


@click.command("void")
@study_argument
@click.argument("trial_ids", metavar="[TRIAL]...", nargs=-1)
@click.option("--failed", is_flag=True, help="Select every failed trial.")
@click.option("--expired", is_flag=True, help="Select every expired trial.")
@click.option(
    "--worker",
    metavar="NAME|HOST",
    help="Select every result of this worker or host, or restrict --failed and --expired to it.",
)
@click.option("--arm", help="Restrict the selection to this arm.")
@click.option(
    "--since",
    type=_parse_timestamp,
    metavar="TIME",
    help="Restrict it to trials that ended at or after TIME.",
)
@click.option(
    "--until",
    type=_parse_timestamp,
    metavar="TIME",
    help="Restrict it to trials that ended before TIME.",
)
@json_option
@with_client
def void_trials(
    client: qomax.Client,
    study_name: str,
    trial_ids: tuple[str, ...],
    failed: bool,
    expired: bool,
    worker: str | None,
    arm: str | None,
    since: datetime | None,
    until: datetime | None,
    as_json: bool,
) -> None:
    """Void invalid results: restore their budget, and remove them from the policy's state.

    The server voids the failures of an outage automatically.

    TIME is ISO 8601, such as 2027-01-05T14:30, and is local unless it has an offset.
    """
    if worker == "":
        raise click.BadParameter("must be a worker name or a host, not ''", param_hint="--worker")
    states: list[State] = []
    if failed:
        states.append("failed")
    if expired:
        states.append("expired")
    if worker and not states:
        states = ["completed", "failed"]
    if bool(trial_ids) == bool(states) or (trial_ids and (arm or since or until)):
        raise click.UsageError(
            "give either trial ids, or --failed, --expired or --worker with any filters"
        )
    study = client.study(study_name)
    if arm is not None and arm not in study.status().arms:
        raise click.BadParameter(f"the study has no arm {arm!r}", param_hint="--arm")
    selected_ids = set(trial_ids) | {
        record.id
        for state in states
        for record in study.history(state=state)
        if arm in (None, record.arm)
        and worker in (None, record.worker, parse_host(record.worker))
        and (end_time := record.finished)
        and (since is None or end_time >= since)
        and (until is None or end_time < until)
    }
    study.void(selected_ids)
    if as_json:
        print_json({"voided": len(selected_ids)})
    else:
        click.echo(f"Voided {len(selected_ids):,} of {study_name}'s trials")
