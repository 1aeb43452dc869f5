"""Compare the quality of qomax's search with Optuna's, for the same number of trials.

Each command exits with status 1 if qomax misses a required target against TPE.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import joblib
import numpy as np
from scipy.stats import rankdata

from benchmarks import tuning_tasks
from benchmarks.cash_tasks import load_benchmark, load_tasks
from benchmarks.load import check_thresholds
from benchmarks.ratios import (
    compute_standard_error,
    derive_seed,
    directory_argument,
    estimate_ratio,
    half_option,
)
from benchmarks.tuning_methods import run_search
from benchmarks.tuning_tasks import Task

MAX_REGRET_RATIOS = {(50, 1): 0.55, (100, 1): 0.42, (200, 1): 0.25, (100, 8): 0.55}
"""By trial count and worker count."""
MIN_WIN_RATE = 0.70
BUDGET = 100

type TaskFactory = Callable[..., Task]


class Runner:
    def __init__(self, baseline: str, seeds: int, jobs: int, cache: Path | None) -> None:
        self.baseline = baseline
        self._seed_count = seeds
        self._job_count = jobs
        self._run_cached = joblib.Memory(cache, verbose=0).cache(_run_task)

    def run_methods(
        self, factories: Sequence[TaskFactory], budget: int, worker_count: int = 1
    ) -> np.ndarray:
        """Return the incumbent losses by method (qomax, baseline), task, seed and trial."""
        calls = [
            joblib.delayed(run)(method, factory, seed, budget, worker_count)
            for method, run in (("qomax", _run_task), (self.baseline, self._run_cached))
            for factory in factories
            for seed in range(self._seed_count)
        ]
        with joblib.parallel_config("loky", inner_max_num_threads=1):
            losses = joblib.Parallel(self._job_count)(calls)
        return np.reshape(losses, (2, len(factories), self._seed_count, budget))

    def check_targets(self, failures: Sequence[str]) -> None:
        if self.baseline == "tpe":
            check_thresholds(failures)


@click.group()
@click.option("--baseline", type=click.Choice(["tpe", "gp"]), default="tpe", show_default=True)
@click.option("--seeds", default=6, show_default=True, help="Runs per task and method.")
@click.option("--jobs", default=2, show_default=True)
@click.option("--cache", type=click.Path(path_type=Path), help="Reuse the baseline's runs here.")
@click.pass_context
def main(context: click.Context, **options: Any) -> None:
    context.obj = Runner(**options)


@main.command("cash")
@directory_argument
@half_option
@click.option("--max-trials", default=200, help="Skip the targets above this trial count.")
@click.option("--max-workers", default=8, help="Skip the targets above this worker count.")
@click.pass_obj
def compare_on_cash(
    runner: Runner, directory: Path, half: str, max_trials: int, max_workers: int
) -> None:
    """Regret on the YAHPO Gym rbv2 surrogates in DIRECTORY."""
    tasks = load_tasks(directory, half)
    factories = [functools.partial(_create_cash_task, directory, task.name) for task in tasks]
    best = np.reshape([task.best_error for task in tasks], (-1, 1, 1))
    median = np.reshape([task.median_error for task in tasks], (-1, 1, 1))
    targets = [(t, w) for t, w in MAX_REGRET_RATIOS if t <= max_trials and w <= max_workers]
    budget_by_workers = {worker_count: trial_count for trial_count, worker_count in sorted(targets)}
    regrets_by_workers = {
        worker_count: (runner.run_methods(factories, budget, worker_count) - best) / (median - best)
        for worker_count, budget in budget_by_workers.items()
    }

    failures = []
    click.echo(f"| trials | workers | qomax | {runner.baseline} | ratio | trials to match |")
    for trial_count, worker_count in targets:
        curves = regrets_by_workers[worker_count]
        regrets, baseline_regrets = curves[..., trial_count - 1]
        ratio, error = estimate_ratio(regrets, baseline_regrets)
        click.echo(
            f"| {trial_count} | {worker_count} | {regrets.mean():.3f} "
            f"| {baseline_regrets.mean():.3f} | {ratio:.2f} ± {error:.2f} "
            f"| {_count_trials_to_match(curves[0], baseline_regrets)} |"
        )
        if ratio > (limit := MAX_REGRET_RATIOS[trial_count, worker_count]):
            failures.append(f"{trial_count} trials, {worker_count} workers: {ratio:.2f} > {limit}")
    runner.check_targets(failures)


@main.command("models")
@click.pass_obj
def compare_on_models(runner: Runner) -> None:
    """Validation loss of scikit-learn models, after 100 trials."""
    names = tuning_tasks.MODEL_TASK_NAMES
    factories = [functools.partial(tuning_tasks.create_model_task, name) for name in names]
    curves = runner.run_methods(factories, BUDGET)
    losses, baseline_losses = curves[..., -1]
    wins = score_wins(losses, baseline_losses)
    click.echo(f"| data set | qomax | {runner.baseline} | win rate | trials to match |")
    for index, name in enumerate(names):
        click.echo(
            f"| {name} | {losses[index].mean():.4f} | {baseline_losses[index].mean():.4f} "
            f"| {wins[index].mean():.2f} "
            f"| {_count_trials_to_match(curves[0, index], baseline_losses[index])} |"
        )
    half_budget_wins = score_wins(curves[0, ..., BUDGET // 2 - 1], baseline_losses)
    for label, values in (("Win rate", wins), ("With half the trials", half_budget_wins)):
        click.echo(f"{label}: {values.mean():.2f} ± {compute_standard_error(values):.2f}")
    is_met = wins.mean() >= MIN_WIN_RATE
    runner.check_targets([] if is_met else [f"win rate: {wins.mean():.2f} < {MIN_WIN_RATE}"])


@main.command("functions")
@click.pass_obj
def compare_on_functions(runner: Runner) -> None:
    """Mean rank, from 1 to 2, on standard test functions with one arm, after 100 trials."""
    failures = []
    click.echo(f"| parameters | noise | qomax | {runner.baseline} |")
    for dimension in tuning_tasks.FUNCTION_DIMENSIONS:
        for noisy in (False, True):
            factories = [
                functools.partial(tuning_tasks.create_function_task, name, dimension, noisy=noisy)
                for name in tuning_tasks.FUNCTIONS
            ]
            ranks = rankdata(runner.run_methods(factories, BUDGET)[..., -1], axis=0)
            rank, baseline_rank = ranks.mean(axis=(1, 2))
            click.echo(
                f"| {dimension} | {'yes' if noisy else 'no'} "
                f"| {rank:.2f} ± {compute_standard_error(ranks[0]):.2f} | {baseline_rank:.2f} |"
            )
            if rank > baseline_rank:
                failures.append(f"{dimension} parameters, noisy={noisy}: mean rank {rank:.2f}")
    runner.check_targets(failures)


def _run_task(
    method: str, factory: TaskFactory, seed: int, budget: int, worker_count: int
) -> list[float]:
    task = factory(seed=seed)
    return run_search(method, task, derive_seed(task.name, seed), budget, worker_count)


def _create_cash_task(directory: Path, name: str, seed: int) -> Task:
    benchmark = load_benchmark(directory)
    return Task(
        name=name,
        spaces=benchmark.spaces,
        objective=lambda arm, params: benchmark.evaluate(name, arm, params, noisy=True)[0],
        noise_free_objective=lambda arm, params: benchmark.evaluate(name, arm, params)[0],
    )


def score_wins(losses: np.ndarray, baseline_losses: np.ndarray) -> np.ndarray:
    """Return 1 for a lower loss, 0.5 for a tie and 0 for a higher loss."""
    return np.where(np.isclose(losses, baseline_losses, rtol=1e-9), 0.5, losses < baseline_losses)


def _count_trials_to_match(curves: np.ndarray, baseline_losses: np.ndarray) -> str:
    """Return the first trial count at which the mean of `curves` reaches the baseline's mean."""
    mean_curve = curves.reshape(-1, curves.shape[-1]).mean(axis=0)
    [indices] = np.nonzero(mean_curve <= baseline_losses.mean())
    return str(indices[0] + 1) if len(indices) else f"over {len(mean_curve)}"


if __name__ == "__main__":
    # Run the imported module, whose functions joblib's workers and cache can find by name.
    from benchmarks.tuning import main as imported_main

    imported_main()
