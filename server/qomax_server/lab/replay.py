"""Compare policies on recorded rewards. A pull samples its arm's rewards with replacement."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from msgspec import Struct

from qomax_server.errors import InvalidArgument
from qomax_server.formatting import format_number
from qomax_server.lab.distributions import Empirical, FloatArray
from qomax_server.lab.estimates import estimate_mean
from qomax_server.lab.experiment import CostUnit, Experiment, RunResult
from qomax_server.lab.parallel import run_experiments
from qomax_server.lab.recordings import Recording, read_recording
from qomax_server.lab.tails import TailTable, find_min_reward
from qomax_server.policies import FAILED_SCORE, parse_policy_spec

_MIN_RELATIVE_COST = 1e-3
"""Relative to the most expensive arm. It bounds the pull count of an arm that costs nothing."""


class ReplayResult(Struct, frozen=True):
    """The regret of one policy at one horizon. The field names are the `--json` keys."""

    policy: str
    horizon: int
    runs: int
    """The number of runs per task."""
    tasks: int
    """The number of included tasks: those whose best reward is better than their median."""
    regret: float
    regret_se: float | None
    """The standard error over runs. It does not include the variance between tasks."""
    cost: CostUnit
    """What a run's budget measures."""
    budget: float
    """The pulls, seconds or reported cost of a run, as the mean over tasks."""

    @property
    def table_title(self) -> str:
        title = f"Mean of {self.tasks:,} tasks" if self.tasks > 1 else "One task"
        if self.cost == "time":
            return f"{title}, {format_number(self.budget)} s per run"
        if self.cost == "reported":
            return f"{title}, a cost of {format_number(self.budget)} per run"
        return title


def replay(
    rewards: str | Path | Recording | Mapping[str, Mapping[str, Sequence[float]]],
    policies: Sequence[str],
    horizons: Sequence[int],
    runs: int,
    *,
    minimize: bool = False,
    cost: CostUnit | None = None,
    workers: int = 1,
    seed: int = 0,
    jobs: int | None = None,
    progress: bool = False,
) -> list[ReplayResult]:
    """Run every policy on every recorded task, at every horizon.

    Args:
        rewards: The path of a result file, a `Recording`, or rewards by task and arm. A
            NaN or infinite reward is a failed trial.
        policies: Policy names with optional options, such as `qomax-sda:q=0.9`.
        horizons: The pull counts of a run. With a `cost`, a run's budget is what that many pulls
            cost if they are spread evenly over the task's arms.
        runs: The number of runs per policy, task and horizon.
        minimize: Whether smaller rewards are better. A file that states its direction needs none.
        cost: What the budget measures. The default is the `cost` option of `policies`, or `pulls`.
        workers: The number of simulated workers.
        seed: The random seed. Results do not depend on `jobs`.
        jobs: The number of processes. The default is one per core.
        progress: Whether to show a progress bar if standard error is a terminal.

    Returns:
        One result per policy and horizon, ordered by policy and then by horizon.

    Raises:
        ValueError: An argument is invalid, or no task has a reward better than its median.
    """
    if isinstance(rewards, str | Path):
        rewards = read_recording(rewards)
    recording = rewards if isinstance(rewards, Recording) else Recording(rewards)
    if minimize and recording.direction == "maximize":
        raise InvalidArgument("minimize: the file's direction is maximize; omit --minimize")
    minimize = minimize or recording.direction == "minimize"
    cost = _resolve_cost_unit(policies, cost)
    all_tasks = [
        _Task(recording.rewards[name], recording.compute_mean_costs(name, cost), minimize)
        for name in sorted(recording.rewards)
    ]
    tasks = [task for task in all_tasks if task.half_range > 0]
    if not tasks:
        raise InvalidArgument(
            "rewards: no task has a reward that is better than its median, so regret is undefined"
        )
    configurations = list(itertools.product(policies, horizons))
    experiments = [
        Experiment(
            arms=task.arms,
            policy_spec=policy,
            horizon=horizon,
            worker_count=workers,
            seed=seed,
            task_index=task_index,
            pull_seconds=task.relative_costs if cost == "time" else (),
            reported_costs=task.relative_costs if cost == "reported" else (),
        )
        for policy, horizon in configurations
        for task_index, task in enumerate(tasks)
    ]
    all_run_results = run_experiments(experiments, runs, process_count=jobs, show_progress=progress)
    regrets_by_experiment = (
        tasks[experiment.task_index].compute_regrets(experiment.horizon, run_results)
        for experiment, run_results in zip(experiments, all_run_results, strict=True)
    )
    regrets_by_configuration = itertools.batched(regrets_by_experiment, len(tasks), strict=True)
    results = []
    for (policy, horizon), regrets in zip(configurations, regrets_by_configuration, strict=True):
        regret, regret_se = estimate_mean(np.mean(regrets, axis=0))
        results.append(
            ReplayResult(
                policy=policy,
                horizon=horizon,
                runs=runs,
                tasks=len(tasks),
                regret=regret,
                regret_se=regret_se,
                cost=cost,
                budget=horizon * fmean(task.mean_cost for task in tasks),
            )
        )
    return results


def _resolve_cost_unit(policies: Sequence[str], cost: CostUnit | None) -> CostUnit:
    """Return the one unit in which every policy is given the same budget."""
    if cost not in (None, "pulls", "time", "reported"):
        raise InvalidArgument(f"cost: {cost!r} is not one of pulls, time, reported")
    for policy in policies:
        match parse_policy_spec(policy)[1].get("cost"):
            case "time" | "reported" as unit:
                if cost not in (None, unit):
                    raise InvalidArgument(
                        f"policy: {policy!r} has the cost {unit!r}, but the budget measures "
                        f"{cost!r}; replay each cost separately"
                    )
                cost = unit
    return cost or "pulls"


class _Task:
    """The recorded rewards of one task, as scores for which larger is better."""

    def __init__(
        self,
        rewards_by_arm: Mapping[str, Sequence[float]],
        cost_by_arm: Mapping[str, float],
        minimize: bool,
    ) -> None:
        sign = -1 if minimize else 1
        # Arms and scores are sorted, so that the row order of a file cannot change a result.
        scores_by_arm = [
            np.array(rewards_by_arm[name], dtype=float) * sign for name in sorted(rewards_by_arm)
        ]
        if not scores_by_arm or not all(scores.size for scores in scores_by_arm):
            raise InvalidArgument("rewards: every task requires an arm, and every arm a reward")
        self.arms = [
            Empirical(np.sort(np.where(np.isfinite(scores), scores, FAILED_SCORE)))
            for scores in scores_by_arm
        ]
        min_cost = _MIN_RELATIVE_COST * max(cost_by_arm.values())
        costs = [max(min_cost, cost_by_arm[name]) for name in sorted(rewards_by_arm)]
        self.mean_cost = fmean(costs)
        self.relative_costs = [cost / self.mean_cost for cost in costs]
        self.tail_tables = [TailTable(arm) for arm in self.arms]
        self.min_score = find_min_reward(self.tail_tables)
        # Scores are halved, because the difference of two finite floats can overflow.
        halved = np.concatenate([scores[np.isfinite(scores)] for scores in scores_by_arm]) / 2
        self.half_range = float(halved.max() - np.median(halved)) if halved.size else 0.0

    def compute_regrets(self, horizon: int, run_results: list[RunResult]) -> FloatArray:
        """Return the normalized regret of each run."""
        oracle_score = max(
            table.compute_expected_maximum(horizon / cost, self.min_score)
            for table, cost in zip(self.tail_tables, self.relative_costs, strict=True)
        )
        maxima: FloatArray = np.maximum([run.best_reward for run in run_results], self.min_score)
        return (oracle_score / 2 - maxima / 2) / self.half_range
