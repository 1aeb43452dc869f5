"""Measure many threads or tasks on one client, and `AsyncClient` against `Client`, in one run.

Each worker calls `next_arm`, then `report`. Exits with status 1 if a ratio is below its target, or
if a trial expires. Run from the repository root: python -m benchmarks.concurrency
"""

import asyncio
import itertools
import math
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import click
import psutil

import qomax
from benchmarks.load import check_thresholds
from benchmarks.workloads import ARMS, sample_reward
from tests.servers import Server

WARM_UP_SECONDS = 0.5
TRIAL_SECONDS = 0.1
TARGETS = (
    ("500 threads", "32 threads", 4),
    ("500 tasks", "32 tasks", 4),
    ("1 task", "1 thread", 0.9),
)


@dataclass
class Workload:
    address: str
    study_name: str
    worker_count: int
    trial_seconds: float
    seconds: float
    end_time: float = math.inf
    result_times: list[float] = field(default_factory=list)

    def start_timer(self) -> None:
        self.end_time = time.monotonic() + WARM_UP_SECONDS + self.seconds


class Measurement(NamedTuple):
    rate: float
    """Results per second, after the warm-up."""
    client_cpu_seconds: float
    server_cpu_seconds: float
    """The CPU time per result."""


def run_threads(workload: Workload) -> None:
    barrier = threading.Barrier(workload.worker_count, workload.start_timer)

    def run_worker(study: qomax.Study) -> None:
        barrier.wait()
        while time.monotonic() < workload.end_time and (trial := study.next_arm()):
            if workload.trial_seconds:
                time.sleep(workload.trial_seconds)
            trial.report(sample_reward(trial.arm))
            workload.result_times.append(time.monotonic())

    with (
        qomax.Client(workload.address) as client,
        ThreadPoolExecutor(workload.worker_count) as pool,
    ):
        list(pool.map(run_worker, [client.study(workload.study_name)] * workload.worker_count))


def run_tasks(workload: Workload) -> None:
    async def run_worker(study: qomax.AsyncStudy) -> None:
        while time.monotonic() < workload.end_time and (trial := await study.next_arm()):
            if workload.trial_seconds:
                await asyncio.sleep(workload.trial_seconds)
            await trial.report(sample_reward(trial.arm))
            workload.result_times.append(time.monotonic())

    async def run_workers() -> None:
        async with qomax.AsyncClient(workload.address) as client, asyncio.TaskGroup() as tasks:
            for _ in range(workload.worker_count):
                tasks.create_task(run_worker(client.study(workload.study_name)))

    workload.start_timer()
    asyncio.run(run_workers())


CASES: frozendict[str, tuple[Callable[[Workload], None], int, float]] = frozendict(
    {
        "1 thread": (run_threads, 1, 0),
        "1 task": (run_tasks, 1, 0),
        "32 threads": (run_threads, 32, TRIAL_SECONDS),
        "500 threads": (run_threads, 500, TRIAL_SECONDS),
        "32 tasks": (run_tasks, 32, TRIAL_SECONDS),
        "500 tasks": (run_tasks, 500, TRIAL_SECONDS),
    }
)


def measure_case(server: Server, study_name: str, case: str, seconds: float) -> Measurement:
    def get_cpu_seconds() -> tuple[float, float]:
        return time.process_time(), sum(psutil.Process(server.process.pid).cpu_times()[:2])

    run_workers, worker_count, trial_seconds = CASES[case]
    workload = Workload(server.address, study_name, worker_count, trial_seconds, seconds)
    start_cpu_seconds = get_cpu_seconds()
    run_workers(workload)
    client_cpu_seconds, server_cpu_seconds = [
        (end - start) / len(workload.result_times)
        for start, end in zip(start_cpu_seconds, get_cpu_seconds(), strict=True)
    ]
    result_count = sum(0 < workload.end_time - end < seconds for end in workload.result_times)
    return Measurement(result_count / seconds, client_cpu_seconds, server_cpu_seconds)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seconds", default=3.0, help="The duration of each case in each round.")
@click.option("--rounds", default=3, help="Each result is the median over this many rounds.")
def main(seconds: float, rounds: int) -> None:
    samples_by_case: dict[str, list[Measurement]] = defaultdict(list)
    failures = []
    with (
        # Avoid /tmp, which may be a tmpfs.
        tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as directory,
        Server(directory) as server,
        server.create_client() as client,
    ):
        for round_index, case in itertools.product(range(rounds), CASES):
            study = client.create_study(f"{case}, round {round_index}", ARMS)
            samples_by_case[case].append(measure_case(server, study.name, case, seconds))
            if expired_count := sum(arm.expired for arm in study.status().arms.values()):
                failures.append(f"{expired_count:,} trials expired with {study.name}")

    rate_by_case = {}
    click.echo("| case | results per second | client CPU per result, ms | server CPU, ms |")
    click.echo("|---|--:|--:|--:|")
    for case, samples in samples_by_case.items():
        rate, client_cpu, server_cpu = map(statistics.median, zip(*samples, strict=True))
        rate_by_case[case] = rate
        click.echo(f"| {case} | {rate:,.0f} | {client_cpu * 1000:.2f} | {server_cpu * 1000:.2f} |")
    click.echo("\n| case | baseline | ratio | target |\n|---|---|--:|--:|")
    for case, baseline, target in TARGETS:
        ratio = rate_by_case[case] / rate_by_case[baseline]
        click.echo(f"| {case} | {baseline} | {ratio:.2f} | {target} |")
        if ratio < target:
            failures.append(f"{case!r} is {ratio:.2f} × {baseline!r}; the target is {target}")
    check_thresholds(failures)


if __name__ == "__main__":
    main()
