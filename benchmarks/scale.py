"""Measure a study of 1,000,000 trials: memory, restart time, and how long jobs delay other calls.

Exits with status 1 if memory grows by more than 20 MB, the restart takes 2 s or more, the best
trials take over 100 ms, or a job delays a call by more than 100 ms.

Run from the repository root: python -m benchmarks.scale
"""

import multiprocessing
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.managers import SyncManager
from pathlib import Path

import click
import psutil

import qomax
from benchmarks.load import check_thresholds, measure_seconds
from benchmarks.workloads import ARMS, BULK_SIZE, build_arm_names, populate_study, sample_reward
from tests.servers import QOMAX, Server

MAX_RSS_GROWTH_MB = 20
RESTART_LIMIT_SECONDS = 2
MAX_LATENCY_MS = 100


def get_rss_megabytes(server: Server) -> float:
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


def measure_max_latency(
    address: str, ready_event: threading.Event, stop_event: threading.Event
) -> float:
    """Make about 200 calls per second until `stop_event`. Return the longest, in seconds."""
    with qomax.Client(address) as client:
        study = client.create_study("probe", ARMS)
        study.next_arm().release()
        max_latency = 0.0
        ready_event.set()
        while not stop_event.wait(0.01):
            start_time = time.perf_counter()
            trial = study.next_arm()
            next_arm_latency = time.perf_counter() - start_time
            report_latency = measure_seconds(partial(trial.report, 1))
            max_latency = max(max_latency, next_arm_latency, report_latency)
        return max_latency


@contextmanager
def run_latency_probe(server: Server, manager: SyncManager) -> Iterator[Future[float]]:
    """Yield a future of the maximum latency in another study. It completes when the block exits."""
    ready_event = manager.Event()
    stop_event = manager.Event()
    with ProcessPoolExecutor(1) as pool:
        future = pool.submit(measure_max_latency, server.address, ready_event, stop_event)
        ready_event.wait()
        try:
            yield future
        finally:
            stop_event.set()


def measure_cli_memory(server: Server, *args: object) -> str:
    """Run `qomax ARGS`, and return its formatted peak RSS."""
    command = [*QOMAX, *map(str, args)]
    with subprocess.Popen(command, env=server.env, stdout=subprocess.DEVNULL) as process:
        process_info = psutil.Process(process.pid)
        peak_rss = 0
        while process.poll() is None:
            peak_rss = max(peak_rss, process_info.memory_info().rss)
            time.sleep(0.02)
    assert process.returncode == 0
    return f"{peak_rss / 1e6:.0f} MB"


def force_leader_batches(study: qomax.Study, trial_count: int) -> None:
    """Report 0 for the leader, so that challengers gain batches and the leader must add many."""
    leader = study.status().leader
    for _ in range(trial_count // BULK_SIZE):
        trials = study.next_arms(BULK_SIZE)
        study.report_many(
            {trial.id: sample_reward(trial.arm) * (trial.arm != leader) for trial in trials}
        )


def prepare_jobs(
    server: Server, client: qomax.Client, directory: Path
) -> dict[str, Callable[[], object]]:
    """Create the studies that the jobs use, and return the jobs by name."""
    run_cli = partial(measure_cli_memory, server)
    large_study = client.study("large")
    wide_study = client.create_study("wide", build_arm_names(1000))
    bulk_study = client.create_study("bulk", ARMS)
    populate_study(wide_study, 100_000)
    for index in range(1000):
        populate_study(client.create_study(f"small-{index}", build_arm_names(10)), 10)
    for name in ("csv", "jsonl"):
        client.create_study(name, ARMS)

    def delete_study() -> None:
        client.delete_study("csv")
        time.sleep(10)  # The server purges the rows in the background.

    return {
        "idle, for 3 s": partial(time.sleep, 3),
        "export to CSV": partial(run_cli, "export", "large", directory / "large.csv"),
        "export to JSON Lines": partial(run_cli, "export", "large", directory / "large.jsonl"),
        "import from CSV": partial(run_cli, "import", "csv", directory / "large.csv"),
        "import from JSON Lines": partial(run_cli, "import", "jsonl", directory / "large.jsonl"),
        "void a trial, and rebuild": lambda: large_study.void([large_study.status().best.id]),
        "list the failed trials": lambda: list(large_study.history(state="failed")),
        "backup": partial(run_cli, "backup", directory / "backup.db", "--db", server.db),
        "delete, and wait 10 s": delete_study,
        "200,000 trials while the leader adds batches": partial(
            force_leader_batches, large_study, 200_000
        ),
        "snapshots: 5,000 trials on 1,000 arms": lambda: wide_study.optimize(
            lambda trial: sample_reward(trial.arm), n_trials=5000
        ),
        "10,000 trials in one call, and their results": lambda: bulk_study.report_many(
            {trial.id: sample_reward(trial.arm) for trial in bulk_study.next_arms(10_000)}
        ),
        "scrape 1,000 studies": lambda: len(server.http_get("/metrics")),
        "`qomax list`, 1,000 studies": partial(run_cli, "list"),
        "`qomax status`, 1,000 arms": partial(run_cli, "status", "wide"),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--trials", "trial_count", default=1_000_000)
@click.option("--db", help="An empty database. By default, a temporary SQLite file.")
def main(trial_count: int, db: str | None) -> None:
    failures = []
    with (
        tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as directory,
        Server(directory, db=db) as server,
        server.create_client() as client,
        multiprocessing.Manager() as manager,
    ):
        study = client.create_study("large", ARMS, seed=0)
        rss_samples = []
        for total in (trial_count // 10, trial_count):
            populate_study(study, total - study.status().completed)
            rss_samples.append(get_rss_megabytes(server))
            click.echo(f"After {total:,} reports the server's RSS is {rss_samples[-1]:.1f} MB.")
        if (growth := rss_samples[1] - rss_samples[0]) > MAX_RSS_GROWTH_MB:
            failures.append(f"RSS grew by {growth:.1f} MB; the limit is {MAX_RSS_GROWTH_MB} MB")
        if not db:
            bytes_per_trial = Path(server.db).stat().st_size / trial_count
            click.echo(f"The database uses {bytes_per_trial:.0f} bytes per trial.")

        seconds = measure_seconds(
            lambda: server.restart().create_client().study("large").next_arm().release()
        )
        click.echo(f"From kill -9 to the next trial takes {seconds:.2f} s.\n")
        if seconds >= RESTART_LIMIT_SECONDS:
            failures.append(
                f"the restart took {seconds:.2f} s; it must take under {RESTART_LIMIT_SECONDS} s"
            )

        study = server.create_client().get_study("large")
        best_ms = measure_seconds(partial(study.list_best_trials, 100)) * 1000
        click.echo(f"Listing the 100 best trials takes {best_ms:.0f} ms.\n")
        if best_ms > MAX_LATENCY_MS:
            failures.append(f"the best trials took {best_ms:.0f} ms; the limit is {MAX_LATENCY_MS}")

        click.echo("| job | seconds | CLI peak memory | maximum latency, ms |\n|---|--:|--:|--:|")
        for name, run_job in prepare_jobs(server, client, Path(directory)).items():
            with run_latency_probe(server, manager) as max_latency:
                start_time = time.perf_counter()
                result = run_job()
                seconds = time.perf_counter() - start_time
            memory = result if isinstance(result, str) else ""
            latency_ms = max_latency.result() * 1000
            click.echo(f"| {name} | {seconds:.1f} | {memory} | {latency_ms:.0f} |")
            if latency_ms > MAX_LATENCY_MS:
                failures.append(
                    f"a call took {latency_ms:.0f} ms during {name!r}; "
                    f"the limit is {MAX_LATENCY_MS} ms"
                )
        click.echo(f"\nThe server's final RSS is {get_rss_megabytes(server):.0f} MB.")
    check_thresholds(failures)


if __name__ == "__main__":
    main()
