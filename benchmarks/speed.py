"""Compare trials per second with Optuna's gRPC service and an empty gRPC call, in one run.

Exits with status 1 if a ratio is below its target. Run from the repository root: make bench
"""

import compileall
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

import click
import psutil

from benchmarks import baselines, load, workloads
from benchmarks.load import Measurement, check_thresholds, measure_seconds
from benchmarks.workloads import ARMS, BULK_SIZE
from tests import postgres
from tests.servers import Server

WORKER_COUNT = 32
POSTGRES_CASES = "32 workers, PostgreSQL", "32 workers, PostgreSQL, 2 replicas"
TARGETS = (
    ("1 worker, next_arm and report", "Optuna, 1 worker", 3),
    ("32 workers, next_arm and report", "Optuna, 32 workers", 10),
    ("1 worker, optimize", "Optuna, 1 worker", 50),
    ("32 workers, optimize", "Optuna, 32 workers", 100),
    ("32 workers, PostgreSQL", "Optuna, 32 workers", 50),
    ("32 workers, PostgreSQL, 2 replicas", "Optuna, 32 workers", 50),
    ("1 worker, 1,000 trials per call", "Optuna, 1 worker", 400),
    ("1 worker, AsyncClient, optimize", "1 worker, optimize", 0.9),
    ("32 workers, after 1,000,000 trials", "32 workers, next_arm and report", 0.9),
    ("32 workers, 1,000 arms", "32 workers, next_arm and report", 0.5),
    ("32 workers, 1,000 studies", "32 workers, next_arm and report", 0.5),
    ("qomax next", 'python -c "import grpc"', 0.5),
)


class SpeedBenchmark(ExitStack):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        # Avoid /tmp, which may be a tmpfs.
        temporary_directory = tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd())
        self.directory = Path(self.enter_context(temporary_directory))
        self.server = self.enter_context(Server(self.directory))
        self._study_names = map("study-{}".format, itertools.count())

    def build_cases(self) -> dict[str, Callable[[], Measurement]]:
        measure_single = partial(self.measure_qomax, 1)
        measure_parallel = partial(self.measure_qomax, WORKER_COUNT)
        cases: dict[str, Callable[[], Measurement]] = {
            "Optuna, 1 worker": partial(self.measure_optuna, 1),
            "Optuna, 32 workers": partial(self.measure_optuna, WORKER_COUNT),
            "empty call, 1 client": partial(self.measure_empty_rpc, 1),
            "empty call, 32 clients": partial(self.measure_empty_rpc, WORKER_COUNT),
            "1 worker, next_arm and report": partial(
                measure_single, workloads.run_next_arm_and_report
            ),
            "1 worker, optimize": partial(measure_single, workloads.run_optimize),
            "1 worker, AsyncClient, optimize": partial(
                measure_single, workloads.run_optimize_async
            ),
            "1 worker, 1,000 trials per call": self.measure_bulk,
            "32 workers, next_arm and report": partial(
                measure_parallel, workloads.run_next_arm_and_report
            ),
            "32 workers, optimize": partial(measure_parallel, workloads.run_optimize),
            "32 workers, optimize, after 100,000 trials": lambda: measure_parallel(
                workloads.run_optimize, self.create_study(trial_count=100_000)
            ),
            "32 workers, after 1,000,000 trials": lambda: measure_parallel(
                workloads.run_next_arm_and_report, self.large_study_name
            ),
            "32 workers, 1,000 arms": lambda: measure_parallel(
                workloads.run_next_arm_and_report, self.create_study(arm_count=1000)
            ),
            "32 workers, 1,000 studies": lambda: measure_parallel(
                workloads.run_random_studies, self.small_study_names
            ),
            'python -c "import grpc"': partial(
                self.measure_command, sys.executable, "-c", "import grpc"
            ),
            "qomax next": lambda: self.measure_command(self.cli_path, "next", self.create_study()),
        }
        if postgres.find_postgres_directory():
            for replica_count, case in enumerate(POSTGRES_CASES, start=1):
                measure = partial(self.measure_postgres, replica_count)
                cases[case] = partial(measure, trial_count=0)
                cases[f"{case}, after 100,000 trials"] = partial(measure, trial_count=100_000)
        return cases

    @cached_property
    def cli_path(self) -> str:
        return str(Path(sys.executable).with_name("qomax"))

    @cached_property
    def large_study_name(self) -> str:
        return self.create_study(trial_count=1_000_000)

    @cached_property
    def small_study_names(self) -> list[str]:
        return [self.create_study(trial_count=1) for _ in range(1000)]

    @cached_property
    def replicas(self) -> list[Server]:
        url = self.enter_context(postgres.Postgres()).create_database()
        return [self.enter_context(Server(self.directory, db=url)) for _ in range(2)]

    def create_study(
        self, arm_count: int = len(ARMS), trial_count: int = 0, server: Server | None = None
    ) -> str:
        with (server or self.server).create_client() as client:
            study = client.create_study(
                next(self._study_names), workloads.build_arm_names(arm_count)
            )
            workloads.populate_study(study, trial_count)
        return study.name

    def measure_qomax(
        self, worker_count: int, workload: Callable[..., None], study_names: object = None
    ) -> Measurement:
        worker = partial(workload, self.server.address, study_names or self.create_study())
        return load.measure_workers(worker, worker_count, self.seconds)

    def measure_bulk(self) -> Measurement:
        measurement = self.measure_qomax(1, workloads.run_bulk)
        return measurement._replace(rate=measurement.rate * BULK_SIZE)

    def measure_postgres(self, replica_count: int, trial_count: int) -> Measurement:
        addresses = ",".join(server.address for server in self.replicas[:replica_count])
        worker = partial(
            workloads.run_optimize,
            addresses,
            self.create_study(trial_count=trial_count, server=self.replicas[0]),
        )
        return load.measure_workers(worker, WORKER_COUNT, self.seconds)

    def measure_optuna(self, worker_count: int) -> Measurement:
        """Measure Optuna at its fastest: on a new study, with the better of two pool sizes."""

        def measure_with_threads(thread_count: int) -> Measurement:
            with baselines.run_server_process(
                baselines.serve_optuna, self.directory, thread_count
            ) as port:
                return load.measure_workers(
                    partial(baselines.run_optuna_worker, port), worker_count, self.seconds
                )

        return max(measure_with_threads(1), measure_with_threads(10))

    def measure_empty_rpc(self, client_count: int) -> Measurement:
        with baselines.run_server_process(baselines.serve_empty_rpc) as port:
            return load.measure_workers(
                partial(baselines.run_empty_rpc_client, port), client_count, self.seconds
            )

    def measure_command(self, *args: str) -> Measurement:
        run = partial(subprocess.run, args, env=self.server.env, check=True, capture_output=True)
        durations = [measure_seconds(run) for _ in range(15)]
        median = statistics.median(durations)
        return Measurement(rate=1 / median, p50=median, p99=max(durations))

    def measure_fsync_seconds(self) -> float:
        with (self.directory / "fsync").open("wb", buffering=0) as file:
            return statistics.median(
                measure_seconds(lambda: (file.write(bytes(4096)), os.fsync(file)))
                for _ in range(200)
            )


def print_measurements(measurements: dict[str, Measurement]) -> None:
    click.echo("| case | per second | p50, ms | p99, ms |\n|---|--:|--:|--:|")
    for case, (rate, p50, p99) in measurements.items():
        click.echo(f"| {case} | {rate:,.0f} | {p50 * 1000:.2f} | {p99 * 1000:.2f} |")


def compare_with_targets(measurements: dict[str, Measurement]) -> list[str]:
    """Print each ratio whose two cases were measured, and return a message per missed target."""
    failures = []
    click.echo("\n| case | baseline | ratio | target | |\n|---|---|--:|--:|---|")
    for case, baseline, target in TARGETS:
        if case in measurements and baseline in measurements:
            ratio = measurements[case].rate / measurements[baseline].rate
            outcome = "met" if ratio >= target else "missed"
            click.echo(f"| {case} | {baseline} | {ratio:.2f} | {target} | {outcome} |")
            if ratio < target:
                failures.append(f"{case!r} is {ratio:.2f} × {baseline!r}; the target is {target}")
    return failures


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seconds", default=3.0, help="The duration of each case in each round.")
@click.option("--rounds", default=3, help="Each result is the median over this many rounds.")
@click.option("--only", multiple=True, help="Run only the cases whose names contain this text.")
def main(seconds: float, rounds: int, only: tuple[str, ...]) -> None:
    samples_by_case: dict[str, list[Measurement]] = defaultdict(list)
    # Precompile as pip does, so that command durations exclude bytecode compilation.
    for package in "client", "server":
        compileall.compile_dir(package, quiet=1)
    with SpeedBenchmark(seconds) as benchmark:
        for _, (case, run) in itertools.product(range(rounds), benchmark.build_cases().items()):
            if not only or any(text in case for text in only):
                samples_by_case[case].append(run())
                click.echo(f"{case}: {samples_by_case[case][-1].rate:,.0f}", err=True)
        medians = {case: load.compute_median(samples) for case, samples in samples_by_case.items()}
        print_measurements(medians)
        failures = compare_with_targets(medians)
        rss = psutil.Process(benchmark.server.process.pid).memory_info().rss
        fsync_ms = benchmark.measure_fsync_seconds() * 1000
        click.echo(
            f"\nThe server's RSS is {rss / 1e6:.0f} MB. An fsync takes {fsync_ms:.2f} ms. "
            f"There are {os.process_cpu_count()} cores."
        )
    check_thresholds(failures)


if __name__ == "__main__":
    main()
