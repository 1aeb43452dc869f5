"""Format study statuses, trials and events for the terminal."""

import json
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from rich.console import Console
from rich.table import Column, Table

import qomax
from qomax_server import formatting
from qomax_server.cli.common import format_local_time
from qomax_server.runner.limit_progress import format_limits

_MAX_VALUE_CHARACTERS = 500
_MAX_ARM_ROW_COUNT = 1000
_MAX_PARAM_COUNT = 300
_MAX_METADATA_FIELD_COUNT = 20
_PIPE_WIDTH = 10_000
"""The console width without a terminal. It prevents line wrapping, for tools such as grep."""


def format_summary(status: qomax.Status) -> str:
    """Format a study's settings and progress as one line."""
    target = "" if status.target is None else f" to {formatting.format_number(status.target)}"
    states = [_format_finish(status.finish_reason)] if status.finished else []
    if status.open or not status.finished:
        states.append(f"{status.open:,} open")
    counts = f"{status.failed:,} failed"
    if voided_count := sum(arm.voided for arm in status.arms.values()):
        counts += f", {voided_count:,} voided"
    results = f"{_format_progress(status)} results ({counts})"
    settings = f"{status.name}: {status.policy}, {status.direction}{target}"
    return ", ".join([settings, results, *format_limits(status), *states])


def format_event(event: qomax.Event) -> str:
    """Format an event as one line, with its timestamp in local time."""
    scope = formatting.format_outage_scope(event.arm, event.host)
    description = {
        "best": f"best {event.reward} by {event.arm} (trial {event.trial_id})",
        "leader": f"{event.arm} leads",
        "outage": f"outage of {scope}: {_format_reason(event.reason)}",
        "recovery": f"outage of {scope} ended",
        "finished": _format_finish(event.reason),
    }[event.kind]
    timestamp = format_local_time(event.time)
    trial_count = formatting.format_count(event.trials, "trial")
    return f"{event.sequence:>4}  {timestamp}  after {trial_count}: {description}"


def print_status(status: qomax.Status) -> None:
    """Print a study's summary, outages, best result, leader and arm table."""
    console = _create_console()
    console.print(format_summary(status), style="bold", soft_wrap=True)
    if status.prior:
        console.print(f"Prior: {', '.join(status.prior)}", soft_wrap=True)
    for outage in status.outages:
        console.print(
            f"Outage of {formatting.format_outage_scope(outage.arm, outage.host)} since "
            f"{format_local_time(outage.started)}, "
            f"{formatting.format_count(outage.failures, 'failure')}: "
            f"{_format_reason(outage.reason)}",
            style="red",
            soft_wrap=True,
        )
    if best := status.best:
        console.print(f"Best: {_format_record(best)}", soft_wrap=True)
        params, metadata = _get_displayed_fields(best)
        for line in chain(_format_params(params), _format_metadata(metadata)):
            console.print(f"      {line}", soft_wrap=True)
    if status.leader:
        rounds = f"round {status.rounds:,}, " if status.rounds else ""
        changes = formatting.format_count(status.leader_changes, "change")
        console.print(f"Leader: {status.leader} ({rounds}{changes} of leader)", soft_wrap=True)
    if explanation := status.leader_explanation:
        console.print(f"{'      ' if status.leader else ''}{explanation}", soft_wrap=True)
    console.print()
    console.print(_build_arm_table(status))
    if (omitted_count := len(status.arms) - _MAX_ARM_ROW_COUNT) > 0:
        console.print(f"… {formatting.format_count(omitted_count, 'more arm')}; --json prints all")


def print_best_trials(records: Sequence[qomax.Record]) -> None:
    """Print each record with its rank, then its parameters and its metadata on a line each."""
    console = _create_console()
    if not records:
        console.print("No trial has a reward yet.")
    for rank, record in enumerate(records, start=1):
        console.print(f"{rank:>3}. {_format_record(record)}", style="bold", soft_wrap=True)
        params, metadata = _get_displayed_fields(record)
        params_line = ", ".join(_format_params(params, significant_digits=6))
        for line in filter(None, [params_line, *_format_metadata(metadata)]):
            console.print(f"     {line}", soft_wrap=True)


def print_studies(statuses: Sequence[qomax.Status]) -> None:
    """Print a table with one row per study."""
    if not statuses:
        _create_console().print("No studies yet. Create one with `qomax create`.")
        return
    rows = [
        {
            "study": status.name,
            "policy": status.policy,
            "state": _format_state(status),
            "leader": status.leader or "-",
            "results": _format_progress(status),
            "open": f"{status.open:,}",
            "best": formatting.format_number(status.best.reward if status.best else None),
            "limits": ", ".join(format_limits(status)),
            "prior": _format_prior(status.prior),
        }
        for status in statuses
    ]
    console = _create_console()
    console.width = _PIPE_WIDTH  # Folding this many columns would make the names unreadable.
    console.print(_build_table(rows, numeric_headers={"results", "open", "best"}))


def _get_displayed_fields(record: qomax.Record) -> tuple[Any, dict[str, Any]]:
    """Return the parameters and the metadata."""
    optuna_params, metadata = formatting.split_optuna_metadata(record.metadata)
    if optuna_params and isinstance(record.params, dict):
        return record.params | optuna_params, metadata
    return record.params, metadata


def _format_finish(reason: str | None) -> str:
    return f"finished ({reason})" if reason else "finished"


def _format_prior(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if names[2:] else ", ".join(names)


def _format_record(record: qomax.Record) -> str:
    details = [f"trial {record.id}"]
    if record.seed is not None:
        details.append(f"seed {record.seed}")
    if record.seconds:
        details.append(formatting.format_duration(record.seconds))
    if record.cost is not None:
        details.append(f"cost {formatting.format_number(record.cost)}")
    return f"{record.reward} by {record.arm} ({', '.join(details)})"


def _format_state(status: qomax.Status) -> str:
    if status.finished:
        return _format_finish(status.finish_reason)
    scopes = [formatting.format_outage_scope(outage.arm, outage.host) for outage in status.outages]
    return f"outage of {formatting.format_outage_scopes(scopes)}" if scopes else "running"


def _format_reason(reason: str | None) -> str:
    return formatting.escape_and_truncate(reason or "no reason given", _MAX_VALUE_CHARACTERS)


def _format_params(params: Any, significant_digits: int = 17) -> Iterator[str]:
    """Yield `name = value` for each parameter. The default precision is exact."""
    value_by_name = params if isinstance(params, dict) else {"params": params}
    for name, value in islice(value_by_name.items(), _MAX_PARAM_COUNT):
        rounded = float(f"{value:.{significant_digits}g}") if isinstance(value, float) else value
        yield f"{formatting.escape_and_truncate(name, 80)} = {_format_json(rounded)}"
    if (omitted_count := len(value_by_name) - _MAX_PARAM_COUNT) > 0:
        yield f"… {formatting.format_count(omitted_count, 'more parameter')}; --json prints all"


def _format_metadata(metadata: Mapping[str, Any]) -> Iterator[str]:
    """Yield one line, unless `metadata` is empty. A long value does not hide the later ones."""
    if metadata:
        fields = [
            f"{formatting.escape_and_truncate(key, 80)} = {_format_json(value)}"
            for key, value in islice(metadata.items(), _MAX_METADATA_FIELD_COUNT)
        ]
        yield f"metadata: {', '.join(fields)}{', …' * (len(metadata) > len(fields))}"


def _format_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return formatting.escape_and_truncate(text, _MAX_VALUE_CHARACTERS)


def _build_arm_table(status: qomax.Status) -> Table:
    arms = sorted(status.arms.values(), key=lambda arm: -arm.completed - arm.failed)
    del arms[_MAX_ARM_ROW_COUNT:]
    has_costs = any(arm.cost for arm in arms)
    has_qomax = any(arm.qomax is not None for arm in arms)
    has_duels = any(any(vars(arm.duels).values()) for arm in arms)
    precision = formatting.choose_precision(arm.best_reward for arm in arms)
    outage_arms = {outage.arm for outage in status.outages}
    rows = [
        {
            "": "*" if arm.name == status.leader else " ",
            "arm": _format_arm_name(arm, has_outage=arm.name in outage_arms),
            "trials": f"{arm.completed + arm.failed:,}",
            "failed": f"{arm.failed:,}",
            "open": f"{arm.open:,}",
            "time": formatting.format_duration(arm.seconds),
            "cost": formatting.format_number(arm.cost) * has_costs,
            "best": formatting.format_number(arm.best_reward, precision),
            "QoMax": formatting.format_number(arm.qomax, precision) * has_qomax,
            "won/tied/lost": f"{arm.duels.won}/{arm.duels.tied}/{arm.duels.lost}" * has_duels,
        }
        for arm in arms
    ]
    table = _build_table(rows, numeric_headers=rows[0].keys() - {"", "arm"})
    for arm, row in zip(arms, table.rows, strict=True):
        row.style = "bold" if arm.name == status.leader else None
    return table


def _format_arm_name(arm: qomax.ArmStatus, *, has_outage: bool) -> str:
    text = arm.name + " (paused)" * arm.paused + " (outage)" * has_outage
    if end_time := arm.suspended_until:
        text += f" (suspended until {format_local_time(end_time)})"
    return text


def _format_progress(status: qomax.Status) -> str:
    return formatting.format_progress(status.spent, status.budget, status.completed + status.failed)


def _build_table(rows: Sequence[Mapping[str, str]], *, numeric_headers: Container[str]) -> Table:
    """Build a table from rows of cells by header. A column with only empty cells is omitted."""
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    columns = [
        Column(header, justify="right", no_wrap=True)
        if header in numeric_headers
        else Column(header, overflow="fold")
        for header in headers
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(row[header] for header in headers))
    return table


def _create_console() -> Console:
    # Markup is disabled, because study and arm names are user input.
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)
