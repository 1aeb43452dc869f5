"""Compare the best-arm share of prefetching workers with that of one trial per call.

The workers are simulated, run the server's study code and always request the largest bulk size.
Both cases get the same rewards from each arm. Exits with status 1 if the mean difference over the
paper's problems exceeds 0.01. Run from the repository root: python -m benchmarks.prefetch
"""

import random
import statistics

import click
import numpy as np
from joblib import Parallel, delayed

from benchmarks.load import check_thresholds
from qomax_server.lab import PAPER_PROBLEMS
from qomax_server.study.requests import TrialResult
from tests.study.harness import StudyHarness

MAX_SHARE_DIFFERENCE = 0.01
MAX_BULK_SIZE = 1000
BEST_ARM_BY_PROBLEM = frozendict(zip(PAPER_PROBLEMS, (3, 6, 5, 14, 1, 2, 0, 0), strict=True))
"""The index of the arm with the heaviest upper tail."""


def measure_share(
    rewards: list[list[float]], best_arm: int, policy: str, seed: int, worker_count: int, count: int
) -> float:
    budget = len(rewards[0])
    arms = [str(arm) for arm in range(len(rewards))]
    harness = StudyHarness(arms, policy=policy, budget=budget, seed=seed)
    reward_iterators = list(map(iter, rewards))
    rng = random.Random(seed)
    trials_by_worker = [[] for _ in range(worker_count)]
    while not harness.get_finish_reason():
        worker = rng.randrange(worker_count)
        harness.report_results(
            *[
                TrialResult.from_reward(trial.id, next(reward_iterators[trial.arm]))
                for trial in trials_by_worker[worker]
            ]
        )
        trials_by_worker[worker] = harness.request_trials(count, is_prefetch=True).trials
    return harness.policy.pull_counts[best_arm] / budget


def compare_shares(
    problem_name: str, policy: str, budget: int, worker_count: int, seed: int
) -> list[float]:
    distributions = list(PAPER_PROBLEMS[problem_name].arms.values())
    rng = np.random.default_rng(seed)
    rewards = [arm.rvs(size=budget, random_state=rng).tolist() for arm in distributions]
    best_arm = BEST_ARM_BY_PROBLEM[problem_name]
    return [
        measure_share(rewards, best_arm, policy, seed, worker_count, count)
        for count in (1, MAX_BULK_SIZE)
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--runs", default=20, help="The number of runs per problem.")
@click.option("--budget", default=10_000)
@click.option("--workers", "worker_count", default=32)
@click.option("--jobs", default=-1, help="The number of processes. -1 means one per core.")
def main(runs: int, budget: int, worker_count: int, jobs: int) -> None:
    failures = []
    click.echo("| policy | one trial per call | prefetching | difference |\n|---|--:|--:|--:|")
    for policy in "qomax-sda", "tail-rank":
        pairs = Parallel(jobs)(
            delayed(compare_shares)(problem_name, policy, budget, worker_count, seed)
            for problem_name in PAPER_PROBLEMS
            for seed in range(runs)
        )
        single_share, bulk_share = np.mean(pairs, axis=0)
        difference = bulk_share - single_share
        error = statistics.stdev([bulk - single for single, bulk in pairs]) / len(pairs) ** 0.5
        shares = f"{single_share:.3f} | {bulk_share:.3f}"
        click.echo(f"| `{policy}` | {shares} | {difference:+.4f} ± {error:.4f} |")
        if abs(difference) > MAX_SHARE_DIFFERENCE:
            failures.append(f"{policy}: the share differs by {difference:+.4f}")
    check_thresholds(failures)


if __name__ == "__main__":
    main()
