"""Measure `qomax export` and `qomax import`, relative to running the same trials in bulk calls.

Exits with status 1 if the export to CSV or JSON Lines takes over 0.3 of the time of the bulk calls,
or the import over 0.5. Those targets are defined against the bulk calls of release 0.1.0, so give
--release with a checkout of it. By default the baseline is the current code, which is stricter.

Run from the repository root: python -m benchmarks.transfer
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import psutil

from benchmarks.load import check_thresholds, measure_seconds
from benchmarks.workloads import ARMS, BULK_SIZE
from tests.compatibility.release import create_release_server
from tests.servers import ROOT, Server

MAX_RATIO_BY_COMMAND = frozendict({"export": 0.3, "import": 0.5})
FORMATS_WITH_TARGET = "csv", "jsonl"

_BULK_SCRIPT = """
import sys
sys.path.append(sys.argv[1])
import qomax
from benchmarks.workloads import ARMS, populate_study
with qomax.Client() as client:
    populate_study(client.create_study("source", ARMS, seed=0), int(sys.argv[2]))
"""


class Timing(NamedTuple):
    seconds: float
    client_cpu_seconds: float
    server_cpu_seconds: float


def measure_job(server: Server, run_subprocess: Callable[[], object]) -> Timing:
    def get_cpu_seconds() -> tuple[float, float]:
        return sum(os.times()[2:4]), sum(psutil.Process(server.process.pid).cpu_times()[:2])

    client_start, server_start = get_cpu_seconds()
    seconds = measure_seconds(run_subprocess)
    client_end, server_end = get_cpu_seconds()
    return Timing(seconds, client_end - client_start, server_end - server_start)


def run_bulk_calls(server: Server, trial_count: int) -> None:
    if server.start_python(_BULK_SCRIPT, ROOT, trial_count).wait():
        raise click.ClickException("the bulk calls failed")


def print_row(job: str, timing: Timing, baseline: Timing) -> None:
    cells = [f"{seconds:.1f}" for seconds in timing]
    click.echo(f"| {job} | {timing.seconds / baseline.seconds:.2f} | {' | '.join(cells)} |")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--trials", "trial_count", default=1_000_000)
@click.option("--release", type=click.Path(exists=True), help="A checkout of release 0.1.0.")
@click.option("--format", "formats", multiple=True, default=[*FORMATS_WITH_TARGET, "parquet"])
def main(trial_count: int, release: str | None, formats: tuple[str, ...]) -> None:
    failures = []
    click.echo("| job | ratio | seconds | client CPU seconds | server CPU seconds |")
    click.echo("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as directory:
        db = Path(directory) / "qomax.db"
        with create_release_server(release or ROOT, directory, db) as server:
            baseline = measure_job(server, partial(run_bulk_calls, server, trial_count))
        print_row(f"{BULK_SIZE:,} trials per call", baseline, baseline)
        with Server(directory, db=db) as server, server.create_client() as client:
            for file_format in formats:
                path = Path(directory) / f"trials.{file_format}"
                target_study = client.create_study(file_format, ARMS)
                for command, study_name in (("export", "source"), ("import", target_study.name)):
                    timing = measure_job(server, partial(server.run_cli, command, study_name, path))
                    print_row(job := f"{command}, {file_format}", timing, baseline)
                    ratio = timing.seconds / baseline.seconds
                    max_ratio = MAX_RATIO_BY_COMMAND[command]
                    if file_format in FORMATS_WITH_TARGET and ratio > max_ratio:
                        failures.append(f"{job}: the ratio is {ratio:.2f}, over {max_ratio}")
                if (completed_count := target_study.status().completed) != trial_count:
                    failures.append(f"{file_format}: {completed_count:,} trials were imported")
    check_thresholds(failures)


if __name__ == "__main__":
    main()
