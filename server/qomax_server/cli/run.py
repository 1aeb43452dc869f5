"""The `qomax run` command."""

import re
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from qomax_server.cli.common import (
    convert_status_to_dict,
    json_option,
    print_json,
    with_creating_client,
)
from qomax_server.cli.portability import require_unix
from qomax_server.cli.study_files import create_file_option, create_study_from_file
from qomax_server.cli.study_options import (
    add_creation_options,
    arm_subset_option,
    format_option_name,
    pop_settings,
)
from qomax_server.runner.credentials import CREDENTIAL_VARIABLES
lazy import qomax
lazy from qomax_server.cli import tables
lazy from qomax_server.runner.command_checks import check_placeholders
lazy from qomax_server.runner.output_directory import BestOutputKeeper
lazy from qomax_server.runner.progress import ProgressDisplay
lazy from qomax_server.runner.signals import SignalMonitor
lazy from qomax_server.runner.trial_runner import RunConfig
lazy from qomax_server.runner.worker_pool import PoolConfig, WorkerPool

_MAX_SECONDS = 1_000_000


def _compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.PatternError as error:
        raise ValueError(f"'{text}' is not a regular expression: {error}") from None


def _parse_seconds(text: str) -> float:
    if not 0 <= (seconds := float(text)) <= _MAX_SECONDS:
        raise ValueError(f"must be from 0 to {_MAX_SECONDS:,} seconds, not {text}")
    return seconds


def _parse_exit_codes(text: str) -> frozenset[int]:
    codes = text.replace(",", " ").split()
    if not codes or not all(code.isdecimal() and int(code) <= 255 for code in codes):
        raise ValueError(f"{text!r} is not a list of exit codes from 0 to 255, such as 10,20,30")
    return frozenset(map(int, codes))


@click.command()
@click.argument("study_name", metavar="STUDY")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@create_file_option("Create the study from this TOML or JSON file, or join it if it exists.")
@add_creation_options
@arm_subset_option
@click.option(
    "--workers",
    "worker_count",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    metavar="N",
    help="The number of commands that run concurrently.",
)
@click.option(
    "--max-trials",
    type=click.IntRange(min=1),
    metavar="N",
    help="Stop after N trials, counted over all workers.",
)
@click.option(
    "--timeout",
    "run_timeout_seconds",
    type=_parse_seconds,
    metavar="SECONDS",
    help="Start no trial after this run has lasted so long. Running commands finish.",
)
@click.option(
    "--pattern",
    type=_compile_pattern,
    metavar="REGEX",
    help=r"The reward is the first group of its last match, as in 'loss=(\S+)'.",
)
@click.option(
    "--reward-key",
    metavar="KEY",
    help="The key of the reward in a last line of JSON.  [default: reward]",
)
@click.option(
    "--reward-stream",
    type=click.Choice(["stdout", "stderr"]),
    default="stdout",
    show_default=True,
    help="The stream that has the reward.",
)
@click.option(
    "--success-exit-codes",
    type=_parse_exit_codes,
    default="0",
    metavar="CODE,...",
    help="The exit codes that mean success in addition to 0, such as 10,20,30.",
)
@click.option(
    "--trial-timeout",
    "timeout_seconds",
    type=_parse_seconds,
    metavar="SECONDS",
    help="Terminate a command that takes longer.",
)
@click.option(
    "--on-timeout",
    type=click.Choice(["fail", "report"]),
    default="fail",
    show_default=True,
    help="After --trial-timeout, fail the trial, or report the last reward that it printed.",
)
@click.option(
    "--output-dir",
    "output_directory",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Save each trial's output in a subdirectory of this directory.",
)
@click.option(
    "--keep-best",
    "keep_count",
    type=click.IntRange(1, 100),
    metavar="N",
    help="Keep only the output of the N best trials, and link best-STUDY to the best one.",
)
@click.option("--key", help="A requeued job with the same key resumes its unfinished trial.")
@click.option(
    "--grace",
    "grace_seconds",
    type=_parse_seconds,
    default=5,
    show_default=True,
    metavar="SECONDS",
    help="The delay between SIGTERM and SIGKILL when a command is terminated.",
)
@click.option(
    "--settle",
    "settle_seconds",
    type=_parse_seconds,
    metavar="SECONDS",
    help="The delay before a result is reported, in case a stop signal reached the command first.  "
    "[default: 5% of its run time, from 0.05 to 2]",
)
@click.option(
    "--pass-env",
    "passed_variables",
    type=click.Choice(CREDENTIAL_VARIABLES),
    multiple=True,
    metavar="NAME",
    help="Pass a credential variable, such as QOMAX_TOKEN, to the command. Repeatable.",
)
@json_option
@with_creating_client
def run(
    client: qomax.Client,
    /,
    study_name: str,
    study_file: Path | None,
    arm_names: tuple[str, ...],
    worker_count: int,
    max_trials: int | None,
    run_timeout_seconds: float | None,
    keep_count: int | None,
    key: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run a command for each trial, and report the number or the JSON object on its last line.

    In its arguments, {arm}, {seed}, {trial}, {study}, {params}, {params.NAME}, {dir} and
    {worker_index} are replaced. It also gets QOMAX_ARM, QOMAX_SEED, QOMAX_TRIAL, QOMAX_STUDY,
    QOMAX_PARAMS, QOMAX_PARAM_NAME, QOMAX_TRIAL_DIR and QOMAX_WORKER_INDEX. No shell is involved.
    Credentials such as QOMAX_TOKEN and QOMAX_DB are removed from its environment.

    \b
    --option={params.NAME}  is omitted in a trial without the parameter
    {params.NAME:-DEFAULT}  is DEFAULT in a trial without the parameter
    {params.NAME:+--flag}   is --flag, and is omitted if it is absent or false
    {params.NAME...}        is one argument per list item or word

    A JSON object such as {"reward": 0.93, "cost": 0.02, "epochs": 7} also gives the trial's cost
    and metadata.

    A command that exits with an error or prints no reward fails its trial. Ctrl-C or SIGTERM
    terminates the commands and releases their trials.
    """
    require_unix("`qomax run`")
    _validate_option_combinations(click.get_current_context().params)
    settings = pop_settings(options)
    if settings and not study_file:
        raise click.UsageError(
            f"{format_option_name(next(iter(settings)))} is a setting of the study, so it requires "
            "--file; change a limit with `qomax update`, or limit only this run with --timeout "
            "or --max-trials"
        )
    reward_key = options.pop("reward_key") or "reward"
    config = RunConfig(study_name=study_name, reward_key=reward_key, **options)
    pool_config = PoolConfig(
        worker_count=worker_count,
        max_trials=max_trials,
        timeout_seconds=run_timeout_seconds,
        arm_names=arm_names or None,
        key=key,
    )
    if study_file:
        study = create_study_from_file(client, study_name, study_file, overrides=settings)
    else:
        study = client.study(study_name)
    for warning in check_placeholders(config.command, study.status().arms, arm_names):
        click.echo(warning, err=True)
    keeper = None
    if keep_count and config.output_directory:
        keeper = BestOutputKeeper(study, config.output_directory, keep_count)
        keeper.prune_all_trials()

    with SignalMonitor() as signal_monitor, ProgressDisplay(study, run_timeout_seconds) as display:
        pool = WorkerPool(
            study,
            config,
            pool_config,
            signal_monitor,
            on_failure=display.print_failure,
            output_keeper=keeper,
        )
        pool.run_workers()
    if signal_monitor.signal_number:
        click.echo("Stopped. Unfinished trials use no budget.", err=True)
        # A shared server may be unreachable, and the request would then delay the exit.
        is_private_server = click.get_current_context().params["db"] is not None
        if is_private_server and signal_monitor.signal_number == signal.SIGINT:
            _print_status(study, as_json=as_json)
        sys.exit(128 + signal_monitor.signal_number)

    if keeper:
        keeper.prune_all_trials()
        click.echo(keeper.format_summary(), err=True)
    _print_status(study, as_json=as_json)
    if pool.failed_count and not pool.completed_count:
        raise click.ClickException("every trial of this run failed")


def _validate_option_combinations(options: Mapping[str, Any]) -> None:
    if options["key"] and (worker_count := options["worker_count"]) > 1:
        raise click.UsageError(
            f"--key identifies one trial at a time, so it needs --workers 1, not {worker_count}"
        )
    if options["on_timeout"] == "report" and options["timeout_seconds"] is None:
        raise click.UsageError("--on-timeout report requires --trial-timeout")
    if options["keep_count"] and not options["output_directory"]:
        raise click.UsageError("--keep-best requires --output-dir")
    if options["reward_key"] and options["pattern"]:
        raise click.UsageError("give either --reward-key or --pattern")


def _print_status(study: qomax.Study, *, as_json: bool) -> None:
    if as_json:
        print_json(convert_status_to_dict(study.status()))
    else:
        tables.print_status(study.status())
