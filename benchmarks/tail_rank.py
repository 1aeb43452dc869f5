"""Compare tail-rank with baseline policies. Exits with 1 if a ratio misses its required threshold.

TRACES is a directory with oboe.csv.gz, openml100.csv.gz and flights.csv.gz. Only every second task
in name order is used, because the policy's constants were fitted on the others.
"""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import click
import numpy as np
from scipy.stats import expon, pareto, weibull_max

from qomax_server import lab
from qomax_server.lab.estimates import Estimate, estimate_mean
from qomax_server.lab.experiment import Experiment
from qomax_server.lab.parallel import run_experiments

POLICY = "tail-rank"


class RunOptions(NamedTuple):
    """The keyword arguments that `lab.simulate` and `lab.replay` share."""

    runs: int
    workers: int
    seed: int
    jobs: int | None


class Trace(NamedTuple):
    """A file of recorded rewards, with its baseline policy and its thresholds."""

    name: str
    horizons: Sequence[int]
    baseline: str
    required_ratio: float
    target_ratio: float


TRACES = (
    Trace("oboe", (50, 100), baseline="max-ucb", required_ratio=0.82, target_ratio=0.5),
    Trace("openml100", (50, 200), baseline="max-ucb", required_ratio=1.1, target_ratio=0.8),
    Trace("flights", (1000,), baseline="round-robin", required_ratio=1.1, target_ratio=0.8),
)


class Comparison(NamedTuple):
    """One measure of tail-rank and of a baseline, with thresholds for their ratio."""

    measure: str
    estimate: Estimate
    baseline: str
    baseline_estimate: Estimate
    required_ratio: float
    target_ratio: float
    higher_is_better: bool = False

    @property
    def ratio(self) -> float:
        return self.estimate[0] / self.baseline_estimate[0]

    def meets_threshold(self, threshold: float) -> bool:
        return self.ratio >= threshold if self.higher_is_better else self.ratio <= threshold

    def __str__(self) -> str:
        if self.meets_threshold(self.target_ratio):
            outcome = "target met"
        elif self.meets_threshold(self.required_ratio):
            outcome = "required met"
        else:
            outcome = "MISSED"
        return (
            f"{self.measure:34} {format_estimate(self.estimate):>16} "
            f"{self.baseline:>12} {format_estimate(self.baseline_estimate):>16} {self.ratio:6.3f} "
            f"{self.required_ratio:8.2f} {self.target_ratio:6.2f}  {outcome}"
        )


def format_estimate(estimate: Estimate) -> str:
    value, standard_error = estimate
    return f"{value:.4f} ± {standard_error or 0:.4f}"


def estimate_lost_hits(
    problems: Sequence[str | lab.Problem], policy: str, horizon: int, options: RunOptions
) -> Estimate:
    """Return the mean over `problems`. Each has its own seed, so their errors are independent."""
    results = [
        lab.simulate([problem], [policy], [horizon], **options._replace(seed=seed)._asdict())[0]
        for seed, problem in enumerate(problems, start=options.seed)
    ]
    errors = [result.lost_hits_se or 0 for result in results]
    return fmean(result.lost_hits for result in results), math.hypot(*errors) / len(errors)


def compare_on_paper_problems(options: RunOptions) -> Iterator[Comparison]:
    problems = list(lab.PAPER_PROBLEMS)
    for horizon, required_ratio in (1000, 0.6), (10_000, 0.7), (50_000, 0.75):
        yield Comparison(
            measure=f"lost hits, T = {horizon:,}",
            estimate=estimate_lost_hits(problems, POLICY, horizon, options),
            baseline="qomax-sda",
            baseline_estimate=estimate_lost_hits(problems, "qomax-sda", horizon, options),
            required_ratio=required_ratio,
            target_ratio=0.5,
        )


def compare_on_traces(trace_directory: Path, options: RunOptions) -> Iterator[Comparison]:
    for trace in TRACES:
        tasks = lab.read_rewards(trace_directory / f"{trace.name}.csv.gz")
        held_out_tasks = {name: tasks[name] for name in sorted(tasks)[1::2]}
        for horizon in trace.horizons:
            result, baseline_result = lab.replay(
                held_out_tasks, [POLICY, trace.baseline], [horizon], **options._asdict()
            )
            yield Comparison(
                measure=f"regret, {trace.name}, T = {horizon:,}",
                estimate=(result.regret, result.regret_se),
                baseline=trace.baseline,
                baseline_estimate=(baseline_result.regret, baseline_result.regret_se),
                required_ratio=trace.required_ratio,
                target_ratio=trace.target_ratio,
            )


def compare_on_plateau(options: RunOptions) -> Iterator[Comparison]:
    """Compare the probability of finding a reward of 1 that one arm has once in 1,000 pulls.

    Otherwise one arm returns 0, and four arms return less.
    """
    arms = [lab.Constant(0)] + [weibull_max(1, loc=-1)] * 4
    experiments = [
        Experiment(arms, policy, horizon=10_000, worker_count=options.workers, seed=options.seed)
        for policy in (POLICY, "round-robin")
    ]
    results_by_policy = list(run_experiments(experiments, options.runs, process_count=options.jobs))
    for label, arm in ("a low arm", 1), ("the constant", 0):
        # Before its first hit, a run equals one without hits, so pull counts give the probability.
        estimate, baseline_estimate = (
            estimate_mean(np.array([1 - 0.999 ** run.pull_counts[arm] for run in run_results]))
            for run_results in results_by_policy
        )
        yield Comparison(
            measure=f"plateau, hit on {label}",
            estimate=estimate,
            baseline="round-robin",
            baseline_estimate=baseline_estimate,
            required_ratio=0.7,
            target_ratio=1,
            higher_is_better=True,
        )


def compare_time_costs(options: RunOptions) -> Iterator[Comparison]:
    """Compare `cost=time` on problems whose slow arm is better per pull, or also per second."""
    seconds = {"fast": 0.1, "slow": 10}
    horizon = 5000
    max_fast_pulls = horizon / seconds["fast"]
    max_slow_pulls = horizon / seconds["slow"]
    for name, fast_arm, slow_arm in (
        ("fast wins, Pareto", pareto(2), pareto(2, scale=3)),
        ("slow wins, Pareto", pareto(2), pareto(2, scale=30)),
        ("fast wins, exponential", expon(), expon(scale=1.3)),
        ("slow wins, exponential", expon(), expon(scale=2.5)),
    ):
        problems = [lab.Problem(name, {"fast": fast_arm, "slow": slow_arm}, seconds)]
        estimate = estimate_lost_hits(problems, f"{POLICY}:cost=time", horizon, options)
        hit_threshold = max(fast_arm.isf(1 / max_fast_pulls), slow_arm.isf(1 / max_slow_pulls))
        fast_hits = fast_arm.sf(hit_threshold) * max_fast_pulls
        slow_hits = slow_arm.sf(hit_threshold) * max_slow_pulls
        estimate_by_baseline = {
            "cost=pulls": estimate_lost_hits(problems, POLICY, horizon, options),
            "equal time": (1 - fmean([fast_hits, slow_hits]), 0),
        }
        for baseline, baseline_estimate in estimate_by_baseline.items():
            yield Comparison(
                measure=name,
                estimate=estimate,
                baseline=baseline,
                baseline_estimate=baseline_estimate,
                required_ratio=1,
                target_ratio=1,
            )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument(
    "trace_directory",
    metavar="TRACES",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option("--runs", default=200, help="The number of runs per problem and per task.")
@click.option("--workers", default=1)
@click.option("--seed", default=0)
@click.option("--jobs", type=int, help="The number of processes.  [default: one per core]")
def main(trace_directory: Path, runs: int, workers: int, seed: int, jobs: int | None) -> None:
    options = RunOptions(runs=runs, workers=workers, seed=seed, jobs=jobs)
    click.echo(f"{'':34} {POLICY:>16} {'baseline':>12} {'':16} {'ratio':>6} required target")
    missed_count = 0
    for comparison in itertools.chain(
        compare_on_paper_problems(options),
        compare_on_traces(trace_directory, options),
        compare_on_plateau(options),
        compare_time_costs(options),
    ):
        click.echo(comparison)
        missed_count += not comparison.meets_threshold(comparison.required_ratio)
    if missed_count:
        sys.exit(f"Required thresholds missed: {missed_count}")


if __name__ == "__main__":
    main()
