"""Outage scenarios with default settings, on a real server with SDK workers.

Prints one row per study kind and worker count, and exits with status 1 if a requirement is missed.
"""

import itertools
import logging
import math
import random
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import click

import qomax
from benchmarks.load import check_thresholds, measure_seconds
from tests.servers import Server

ARMS = "abcde"
BEST_ARM = "d"
BUDGET = 240
TRIAL_SECONDS = 0.005

type FailureRule = Callable[[qomax.Trial], bool]


class Run:
    """One study, and the workers that run it."""

    def __init__(
        self, server: Server, kind: str, worker_count: int, seed: int, budget: int = BUDGET
    ) -> None:
        self.server = server
        self.worker_count = worker_count
        self.client = server.create_client(worker="healthy:1")
        space = {"x": qomax.Float(0, 1)} if kind == "spaces" else None
        self.study = self.client.create_study(
            uuid.uuid4().hex,
            dict.fromkeys(ARMS, space),
            policy=None if space else kind,
            budget=budget,
            seed=seed,
        )
        self.rewarded_arms: list[str] = []
        self.failure_count = 0
        self.stopped_count = 0

    def compute_reward(self, trial: qomax.Trial) -> float:
        time.sleep(TRIAL_SECONDS)
        self.rewarded_arms.append(trial.arm)
        reward = random.Random(trial.seed).gauss(3 * (trial.arm == BEST_ARM), 1)
        return reward - 4 * (trial.params.get("x", 0.3) - 0.3) ** 2

    def run_workers(self, should_fail: FailureRule = lambda trial: False) -> Run:
        def objective(trial: qomax.Trial) -> float:
            if should_fail(trial):
                self.failure_count += 1
                raise ConnectionError
            return self.compute_reward(trial)

        with ThreadPoolExecutor(self.worker_count) as pool:
            futures = [
                pool.submit(self.study.optimize, objective) for _ in range(self.worker_count)
            ]
        for future in futures:
            try:
                future.result()
            except ConnectionError:
                self.stopped_count += 1
        return self

    def compute_share(self, start: int = 0) -> float:
        """Return the best arm's share of the results that use budget, from index `start`."""
        arms = [r.arm for r in self.study.history() if r.state in ("completed", "failed")]
        return Counter(arms[start:])[BEST_ARM] / len(arms[start:])


type RunFactory = Callable[..., Run]


def measure_typo(create_run: RunFactory) -> dict[str, float]:
    run = create_run()
    seconds = measure_seconds(lambda: run.run_workers(lambda trial: True))
    assert (run.stopped_count, run.study.status().finished) == (run.worker_count, False)
    return {
        "seconds to stop": seconds,
        "typo: share change": run.run_workers().compute_share(),
        "typo: budget with rewards": len(run.rewarded_arms) / BUDGET,
    }


def measure_early_outage(create_run: RunFactory) -> dict[str, float]:
    run = create_run()
    start_times: list[float] = []

    def should_fail(trial: qomax.Trial) -> bool:
        if len(run.rewarded_arms) >= 10 and not start_times:
            start_times.append(time.monotonic())
        return bool(start_times) and time.monotonic() < start_times[0] + 3

    assert run.run_workers(should_fail).stopped_count == 0
    return {
        "early outage: share change": run.compute_share(),
        "early outage: budget with rewards": len(run.rewarded_arms) / BUDGET,
    }


def measure_leader_outage(create_run: RunFactory) -> dict[str, float]:
    failing = create_run(budget=400)
    failing.run_workers(lambda trial: trial.arm == BEST_ARM and len(failing.rewarded_arms) >= 200)
    recovered = create_run(budget=1200)
    recovered.run_workers(lambda t: t.arm == BEST_ARM and 200 <= len(recovered.rewarded_arms) < 300)
    clean_share = create_run(budget=1200).run_workers().compute_share(start=800)
    return {
        "failing leader: failures": failing.failure_count,
        "recovered leader: share change": recovered.compute_share(start=800) - clean_share,
    }


def measure_broken_host(create_run: RunFactory) -> dict[str, float]:
    """One process raises exceptions, or else each job is a new client that returns NaN once."""

    def run_process(run: Run) -> None:
        with run.server.create_client(worker="broken:1") as client:
            client.study(run.study.name).optimize(lambda trial: 1 / 0)

    def run_jobs(run: Run) -> None:
        for job_index in itertools.count():
            if run.study.status().finished:
                return
            with run.server.create_client(worker=f"broken:{job_index}") as client:
                client.study(run.study.name).optimize(lambda trial: math.nan, n_trials=1)

    shares = []
    for run_broken_host in (run_process, run_jobs):
        run = create_run()
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(run_broken_host, run)
            run.run_workers()
        future.result()
        shares.append(run.study.status().failed / BUDGET)
    return {"broken host: budget": max(shares)}


def measure_failing_arms(create_run: RunFactory) -> dict[str, float]:
    def fails_randomly(trial: qomax.Trial) -> bool:
        return trial.arm == BEST_ARM and random.Random(trial.seed + 1).random() < 0.7

    run = create_run(budget=500).run_workers(
        lambda trial: trial.arm == "a" or fails_randomly(trial)
    )
    assert run.study.status().finished
    return {"70% failures: share": run.compute_share()}


def get_allowed_ranges(worker_count: int) -> dict[str, tuple[float, float]]:
    return {
        "seconds to stop": (0, 20),
        "typo: share change": (-0.05, 0.05),
        "typo: budget with rewards": (0.95, 1),
        "early outage: share change": (-0.05, 0.05),
        "early outage: budget with rewards": (0.95, 1),
        "failing leader: failures": (0, 20 + worker_count + 13),  # 200 trials allow 13 probes.
        "recovered leader: share change": (-0.05, 1),
        "broken host: budget": (0, 0.05),
        "70% failures: share": (0.45, 1),
    }


def measure_seed(server: Server, kind: str, worker_count: int, seed: int) -> dict[str, float]:
    runs = []

    def create_run(budget: int = BUDGET) -> Run:
        runs.append(Run(server, kind, worker_count, seed, budget))
        return runs[-1]

    figures = (
        measure_typo(create_run)
        | measure_early_outage(create_run)
        | measure_leader_outage(create_run)
        | measure_broken_host(create_run)
        | measure_failing_arms(create_run)
    )
    clean_share = create_run().run_workers().compute_share()
    figures["typo: share change"] -= clean_share
    figures["early outage: share change"] -= clean_share
    for run in runs:
        run.client.close()
    return figures


@click.command(help=__doc__)
@click.option("--seeds", default=6, show_default=True, help="Each figure is a mean over these.")
def main(seeds: int) -> None:
    logging.getLogger("qomax").setLevel(logging.ERROR)
    failures = []
    click.echo(f"| study | workers | {' | '.join(get_allowed_ranges(1))} |")
    with tempfile.TemporaryDirectory() as directory, Server(directory) as server:
        for kind, worker_count in itertools.product(("qomax-sda", "tail-rank", "spaces"), (1, 32)):
            with ThreadPoolExecutor(6 if worker_count == 1 else 2) as pool:
                futures = [
                    pool.submit(measure_seed, server, kind, worker_count, seed)
                    for seed in range(seeds)
                ]
            cells = []
            for name, (low, high) in get_allowed_ranges(worker_count).items():
                mean = fmean(future.result()[name] for future in futures)
                cells.append(f"{mean:.2f}")
                if not low <= mean <= high:
                    failures.append(f"{kind}, {worker_count} workers, {name}: {mean:.2f}")
            click.echo(f"| {kind} | {worker_count} | {' | '.join(cells)} |")
    check_thresholds(failures)


if __name__ == "__main__":
    main()
