"""Measure the quality of a search under `max_seconds` or `max_cost`, on default settings.

Each command exits with status 1 if it misses a required target. The clock is simulated.
"""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np
from scipy.stats import expon, lognorm, norm, pareto

from benchmarks import tuning_tasks
from benchmarks.cash_tasks import load_benchmark, load_tasks
from benchmarks.load import check_thresholds
from benchmarks.ratios import (
    compute_standard_error,
    derive_seed,
    directory_argument,
    half_option,
    report_ratio,
)
from benchmarks.simulated_study import Objective, Result, create_study, run_study
from benchmarks.tuning import score_wins
from benchmarks.tuning_methods import TPE
from benchmarks.tuning_tasks import Space, Task

MAX_REGRET_RATIO = 0.6
MEDIAN_SAMPLE_COUNT = 50
"""Per arm, the uniform configurations that give a task's median duration."""

PRICES = {"cheap": 0.1, "expensive": 1.0}
PRICED_PROBLEMS = {
    "Pareto(2), × 1.5": (pareto(2), pareto(2, scale=1.5)),
    "exponential, × 1.15": (expon(), expon(scale=1.15)),
    "normal, + 0.3": (norm(), norm(0.3)),
    "log-normal, × 1.3": (lognorm(1), lognorm(1, scale=1.3)),
    "Pareto(2), × 8": (pareto(2), pareto(2, scale=8)),
    "exponential, × 2.5": (expon(), expon(scale=2.5)),
    "normal, + 1.5": (norm(), norm(1.5)),
    "log-normal, × 4": (lognorm(1), lognorm(1, scale=4)),
}
"""The rewards of the cheap and the expensive arm. The expensive one is always better per trial."""
BASELINE_POLICIES = ("rising-rank", "qomax-sda", "max-ucb", "round-robin")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("cash")
@directory_argument
@half_option
@click.option("--runs", default=6, show_default=True, help="Per task and method.")
@click.option("--median-trials", default=100, show_default=True, help="The time limit.")
def compare_on_cash(directory: Path, half: str, runs: int, median_trials: int) -> None:
    """Regret against TPE's, on the YAHPO Gym rbv2 surrogates in DIRECTORY."""
    spaces = load_benchmark(directory).spaces
    regrets = []
    for task in load_tasks(directory, half):
        max_seconds = median_trials * _measure_median_seconds(spaces, task.evaluate)
        for run in range(runs):
            searches = _run_methods(spaces, task.evaluate, max_seconds, derive_seed(task.name, run))
            regrets.append([task.compute_regret(results) for results in searches])
    default_regrets, unaware_regrets, tpe_regrets = np.transpose(regrets)
    click.echo("| method | qomax | TPE | ratio | required |")
    report_ratio("cost=pulls", unaware_regrets, tpe_regrets)
    check_thresholds(report_ratio("default", default_regrets, tpe_regrets, MAX_REGRET_RATIO))


@main.command("models")
@click.option("--runs", default=8, show_default=True, help="Per data set and method.")
@click.option("--median-trials", default=100, show_default=True, help="The time limit.")
def compare_on_models(runs: int, median_trials: int) -> None:
    """Win rates on scikit-learn models, with each fit's CPU time as its duration."""
    losses = []
    for name in tuning_tasks.MODEL_TASK_NAMES:
        task = tuning_tasks.create_model_task(name)
        max_seconds = median_trials * _measure_median_seconds(task.spaces, _add_cpu_time(task))
        for run in range(runs):
            objective = _add_cpu_time(tuning_tasks.create_model_task(name, run))
            searches = _run_methods(task.spaces, objective, max_seconds, derive_seed(name, run))
            losses.append([min(result.reward for result in results) for results in searches])
    default_losses, unaware_losses, tpe_losses = np.transpose(losses)
    for label, baseline_losses in ("TPE", tpe_losses), ("cost=pulls", unaware_losses):
        wins = score_wins(default_losses, baseline_losses)
        click.echo(
            f"Win rate against {label}: {wins.mean():.2f} ± {compute_standard_error(wins):.2f}"
        )


@main.command("prices")
@click.option("--runs", default=30, show_default=True, help="Per problem and policy.")
@click.option("--max-cost", default=100.0, show_default=True)
def compare_on_prices(runs: int, max_cost: float) -> None:
    """Lost hits with two arms, one at a tenth of the other's price."""
    failures = []
    rows = []
    click.echo(f"| problem | better arm | its share | default | {' | '.join(BASELINE_POLICIES)} |")
    for name, distributions in PRICED_PROBLEMS.items():
        arms = dict(zip(PRICES, distributions, strict=True))
        threshold = max(arms[arm].isf(price / max_cost) for arm, price in PRICES.items())
        hit_rates = {arm: arms[arm].sf(threshold) * max_cost / PRICES[arm] for arm in arms}
        better_arm = max(hit_rates, key=hit_rates.__getitem__)
        shares = np.array(
            [
                [_measure_share(arms, better_arm, policy, max_cost, run) for run in range(runs)]
                for policy in (None, *BASELINE_POLICIES)
            ]
        )
        rows.append((1 - shares) * (1 - min(hit_rates.values())))
        cells = " | ".join(f"{value:.2f}" for value in (shares[0].mean(), *rows[-1].mean(axis=1)))
        click.echo(f"| {name} | {better_arm} | {cells} |")
        if shares[0].mean() <= 0.5:
            failures.append(f"{name}: the better arm's share is {shares[0].mean():.2f} <= 0.5")
    means = np.mean(rows, axis=0)
    cells = " | ".join(f"{row.mean():.2f} ± {compute_standard_error(row):.2f}" for row in means)
    click.echo(f"| mean | | | {cells} |")
    if best_index := int(means.mean(axis=1).argmin()):
        failures.append(f"{BASELINE_POLICIES[best_index - 1]} loses fewer hits than the default")
    check_thresholds(failures)


def _measure_share(
    arms: Mapping[str, Any], measured_arm: str, policy: str | None, max_cost: float, seed: int
) -> float:
    """Return the share of the total cost that `measured_arm` gets."""
    generator = np.random.default_rng(seed)
    rewards = {
        arm: arms[arm].rvs(math.ceil(max_cost / price) + 1, random_state=generator).tolist()
        for arm, price in PRICES.items()
    }
    study = create_study({arm: {} for arm in arms}, policy=policy, max_cost=max_cost, seed=seed)
    results = run_study(study, lambda arm, _: (rewards[arm].pop(), PRICES[arm]))
    cost = PRICES[measured_arm] * sum(result.arm == measured_arm for result in results)
    return cost / results[-1].end_time


def _run_methods(
    spaces: dict[str, Space], objective: Objective, max_seconds: float, seed: int
) -> list[list[Result]]:
    """Return the results within `max_seconds` of the default, of `cost=pulls` and of TPE."""
    fields = {"direction": "minimize", "max_seconds": max_seconds, "seed": seed}
    searches = [
        run_study(create_study(spaces, (), policy_options=options, **fields), objective)
        for options in ({}, {"cost": "pulls"})
    ]
    searches.append(_run_tpe(spaces, objective, max_seconds, seed))
    return [[r for r in results if r.end_time <= max_seconds] for results in searches]


def _run_tpe(
    spaces: dict[str, Space], objective: Objective, max_seconds: float, seed: int
) -> list[Result]:
    method = TPE(spaces, seed, budget=0)
    results = []
    now = 0.0
    while now < max_seconds:
        handle, arm, params = method.ask()
        loss, seconds = objective(arm, dict(params))
        method.tell(handle, loss if math.isfinite(loss) else math.nan)
        now += seconds
        results.append(Result(arm, dict(params), loss, now))
    return results


def _measure_median_seconds(spaces: dict[str, Space], objective: Objective) -> float:
    budget = MEDIAN_SAMPLE_COUNT * len(spaces)
    study = create_study(spaces, policy="round-robin", sampler="random", budget=budget)
    return float(np.median(np.diff([0, *(r.end_time for r in run_study(study, objective))])))


def _add_cpu_time(task: Task) -> Objective:
    def evaluate(arm: str, params: dict[str, Any]) -> tuple[float, float]:
        start = time.thread_time()
        try:
            loss = task.objective(arm, params)
        except ValueError:  # scikit-learn's error for a fit that diverges.
            loss = math.inf
        return loss, time.thread_time() - start

    return evaluate


if __name__ == "__main__":
    main()
