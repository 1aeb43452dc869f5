"""The `qomax simulate` and `qomax replay` commands, which compare policies without a server."""

from collections import Counter
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Column, Table
lazy from rich.text import Text

from qomax_server.cli.common import (
    add_result_file_options,
    json_option,
    pop_result_file_options,
    print_json,
)
from qomax_server.formatting import escape_and_truncate
lazy from qomax_server import lab
lazy from qomax_server.lab import plots
lazy from qomax_server.policies import POLICIES

_LAB_PACKAGES = "joblib", "matplotlib", "numpy", "scipy"
_PLOT_SUFFIXES = ".png", ".svg", ".pdf"


def _validate_plot_path(
    context: click.Context, option: click.Parameter, path: Path | None
) -> Path | None:
    """Reject an invalid `path` before the runs start, because they can take hours."""
    if path and path.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.BadParameter(f"{path} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"the directory {path.parent} does not exist")
    return path


def _add_experiment_options[F: Callable[..., None]](
    *, default_horizon: int, default_run_count: int
) -> Callable[[F], F]:
    options = [
        click.option(
            "--policy",
            "policies",
            multiple=True,
            default=lambda: list(POLICIES),
            show_default="every policy",
            metavar="NAME[:KEY=VALUE,…]",
            help="A policy to compare. Repeatable.",
        ),
        click.option(
            "--horizon",
            "horizons",
            multiple=True,
            default=[default_horizon],
            help="T: the pulls in a run, or its total if arms have seconds or costs. Repeatable.",
        ),
        click.option(
            "--runs",
            default=default_run_count,
            help="The number of runs. More runs reduce the standard errors.",
        ),
        click.option(
            "--workers", default=1, help="The number of simulated workers, with random trial times."
        ),
        click.option("--seed", default=0, help="The same seed gives the same result."),
        click.option("--jobs", type=int, help="The number of processes.  [default: one per core]"),
        json_option,
        click.option(
            "--plot",
            "plot_path",
            type=click.Path(dir_okay=False, path_type=Path),
            callback=_validate_plot_path,
            help=f"Also plot the results to this file: {', '.join(_PLOT_SUFFIXES)}.",
        ),
    ]

    def add_options(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


@click.command("simulate", context_settings={"show_default": True})
@click.option(
    "--problem",
    "problems",
    multiple=True,
    default=["paper-1"],
    help="paper-1 to paper-8, or a TOML file of distributions. Repeatable.",
)
@_add_experiment_options(default_horizon=1000, default_run_count=200)
def run_simulation(as_json: bool, plot_path: Path | None, **options: Any) -> None:
    """Compare policies on known distributions."""
    _require_lab_packages()
    results = lab.simulate(**options, progress=True)
    measures = ["best_arm_share", "lost_hits", "proxy_regret"]
    _output_results(results, measures, as_json=as_json, plot_path=plot_path)


@click.command("replay", context_settings={"show_default": True})
@click.argument("file", type=click.Path(path_type=Path))
@add_result_file_options
@click.option("--minimize", is_flag=True, help="Smaller rewards are better.")
@click.option(
    "--cost",
    type=click.Choice(["pulls", "time", "reported"]),
    help="Give each run the time or reported cost of T pulls that are spread evenly over the "
    "arms.  [default: the policies' cost option, or pulls]",
)
@_add_experiment_options(default_horizon=100, default_run_count=100)
def run_replay(file: Path, as_json: bool, plot_path: Path | None, **options: Any) -> None:
    """Compare policies on the recorded rewards in any file that `import` reads."""
    _require_lab_packages()
    recording = lab.read_recording(file, **vars(pop_result_file_options(options)))
    if not as_json:
        _print_arms(recording)
    results = lab.replay(recording, **options, progress=True)
    _output_results(results, ["regret"], as_json=as_json, plot_path=plot_path)


def _print_arms(recording: lab.Recording) -> None:
    row_counts: Counter[str] = Counter()
    for rewards_by_arm in recording.rewards.values():
        row_counts.update({arm: len(rewards) for arm, rewards in rewards_by_arm.items()})
    arms = ", ".join(f"{arm} ({count:,})" for arm, count in sorted(row_counts.items()))
    click.echo(f"Arms (rows): {escape_and_truncate(arms, 1000)}")


def _require_lab_packages() -> None:
    if missing_packages := [name for name in _LAB_PACKAGES if not find_spec(name)]:
        raise click.ClickException(
            f"this command requires {', '.join(missing_packages)}. "
            'Install the lab extra: in the qomax source directory, run pip install ".[lab]"'
        )


def _output_results(
    results: Sequence[plots.LabResult],
    measures: list[str],
    *,
    as_json: bool,
    plot_path: Path | None,
) -> None:
    if as_json:
        print_json(results)
    else:
        _print_tables(results, measures)
    if plot_path:
        plots.save_figure(plots.create_figure(results, measures), plot_path)


def _print_tables(results: Sequence[plots.LabResult], measures: list[str]) -> None:
    table_by_title: dict[str, Table] = {}
    for result in results:
        title = result.table_title
        if title not in table_by_title:
            table_by_title[title] = _create_table(title, measures)
        cells = [
            _format_estimate(getattr(result, measure), getattr(result, f"{measure}_se"))
            for measure in measures
        ]
        table_by_title[title].add_row(result.policy, f"{result.horizon:,}", *cells)
    console = Console(highlight=False)
    console.print(*table_by_title.values())
    console.print(f"{results[0].runs:,} runs each. Values are estimate ± standard error.")


def _create_table(title: str, measures: list[str]) -> Table:
    columns = [Column("policy", overflow="fold")]
    for name in ["T", *measures]:
        columns.append(Column(name.replace("_", " "), justify="right", overflow="fold"))
    return Table(
        *columns, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False
    )


def _format_estimate(value: float | None, standard_error: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:z.3f}" if standard_error is None else f"{value:z.3f} ± {standard_error:.3f}"
