"""Measure how the server's CPU time grows with the arm count and with large metadata.

Exits with status 1 if a ratio exceeds 2.

Run from the repository root: python -m benchmarks.growth
"""

import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Literal

import click
import psutil

import qomax
from benchmarks.load import check_thresholds
from benchmarks.workloads import ARMS, BULK_SIZE, build_arm_names, populate_study, sample_reward
from tests.servers import Server

MAX_RATIO = 2
REPEAT_COUNT = 3

type Action = Callable[[], object]
type Case = tuple[str, Action, Action]
"""A description, the baseline action and the action with the larger input."""


def measure_cpu_seconds(servers: Sequence[Server], action: Action) -> float:
    processes = [psutil.Process(server.process.pid) for server in servers]

    def read_cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    start_seconds = read_cpu_seconds()
    action()
    return read_cpu_seconds() - start_seconds


def run_single_trials(
    clients: Sequence[qomax.Client], name: str, trial_count: int, arms: list[str] | None = None
) -> None:
    """Alternate between the replicas, so that each must catch up with the other."""
    studies = itertools.cycle([client.study(name) for client in clients])
    for study in itertools.islice(studies, trial_count):
        trial = study.next_arm(arms=arms)
        trial.report(sample_reward(trial.arm))


def generate_cases(
    clients: Sequence[qomax.Client], trial_count: int, warm_up_count: int
) -> Iterator[Case]:
    """Create each case's studies, and yield the case."""
    client = clients[0]
    run_trials = partial(run_single_trials, clients, trial_count=trial_count)
    for policy in ("qomax-sda", "tail-rank"):
        names = f"{policy}-5", f"{policy}-10000"
        for name, arm_count in zip(names, (5, 10_000), strict=True):
            study = client.create_study(name, build_arm_names(arm_count), policy=policy, seed=0)
            populate_study(study, warm_up_count)
        baseline, action = (partial(run_trials, name) for name in names)
        yield f"single trials, `{policy}`: 10,000 arms over 5", baseline, action
        baseline, action = (partial(run_trials, name, arms=ARMS[:3]) for name in names)
        yield "the same, with a subset of three arms", baseline, action

    names = "spaces-5", "spaces-10000"
    for name, arm_count in zip(names, (5, 10_000), strict=True):
        arms = {arm: {"x": qomax.Float(0, 1)} for arm in build_arm_names(arm_count)}
        populate_study(client.create_study(name, arms, sampler="random", seed=0), BULK_SIZE)
    baseline, action = (partial(run_trials, name) for name in names)
    yield "single trials, continuous search spaces: 10,000 arms over 5", baseline, action

    for name, size in ("plain", 0), ("one-large", 250_000):
        study = client.create_study(name, ARMS)
        populate_study(study, 10_000)
        trial = study.next_arm()
        trial.metadata["text"] = "x" * size
        trial.fail("error")
        populate_study(study, 10_000)

    def read_history(name: str, state: Literal["failed"] | None, repeat_count: int) -> None:
        for _ in range(repeat_count):
            list(client.study(name).history(state=state))

    for description, state, repeat_count in ("all", None, 2), ("failed", "failed", 30):
        baseline, action = (
            partial(read_history, name, state, repeat_count) for name in ("plain", "one-large")
        )
        yield f"listing {description} trials: one of 20,000 has 250 kB", baseline, action


def add_large_records(client: qomax.Client) -> None:
    study = client.create_study("many-large", ARMS)
    for trial in study.next_arms(600):
        trial.report(1, {"text": "x" * 200_000})


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--trials", "trial_count", default=500, help="Single trials per measurement.")
@click.option("--warm-up", "warm_up_count", default=20_000, help="Earlier trials of each study.")
@click.option("--db", help="An empty database. By default, a temporary SQLite file.")
@click.option("--replicas", "replica_count", default=1, help="More than 1 needs PostgreSQL.")
def main(trial_count: int, warm_up_count: int, db: str | None, replica_count: int) -> None:
    failures = []

    def report_ratio(description: str, baseline_seconds: float, seconds: float) -> None:
        ratio = seconds / baseline_seconds
        click.echo(f"| {description} | {baseline_seconds:.2f} | {seconds:.2f} | {ratio:.2f} |")
        if ratio > MAX_RATIO:
            failures.append(f"{description}: the ratio is {ratio:.2f}; the limit is {MAX_RATIO}")

    with ExitStack() as stack:
        directory = stack.enter_context(
            tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd())
        )
        servers = [stack.enter_context(Server(directory, db=db)) for _ in range(replica_count)]
        clients = [stack.enter_context(server.create_client()) for server in servers]
        measure = partial(measure_cpu_seconds, servers)
        click.echo("| case | baseline, CPU s | case, CPU s | ratio |\n|---|--:|--:|--:|")
        for description, baseline, action in generate_cases(clients, trial_count, warm_up_count):
            pairs = [(measure(baseline), measure(action)) for _ in range(REPEAT_COUNT)]
            report_ratio(description, *map(statistics.fmean, zip(*pairs, strict=True)))

        run_trials = partial(run_single_trials, clients, "plain", trial_count)
        baseline_seconds = measure(run_trials)
        add_large_records(clients[0])
        description = "single trials: another study has 600 records of 200 kB"
        report_ratio(description, baseline_seconds, measure(run_trials))
    check_thresholds(failures)


if __name__ == "__main__":
    main()
