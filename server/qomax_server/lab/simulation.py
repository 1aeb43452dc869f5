"""Compare policies on problems with known reward distributions."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from qomax_server.errors import InvalidArgument
from qomax_server.lab.distributions import FloatArray
from qomax_server.lab.estimates import Estimate, estimate_mean, estimate_quantile
from qomax_server.lab.experiment import CostUnit, Experiment, RunResult
from qomax_server.lab.paper import PAPER_PROBLEMS
from qomax_server.lab.parallel import run_experiments
from qomax_server.lab.problems import Problem, read_problem
from qomax_server.lab.tails import TailTable, find_min_reward


class SimulationResult(Struct, frozen=True):
    """The measures of one policy on one problem at one horizon.

    The field names are the `--json` keys. A field that ends in `_se` is a standard error.
    """

    problem: str
    policy: str
    horizon: int
    timed: bool
    """Whether `horizon` and `best_arm_share` measure seconds instead of pulls."""
    cost: CostUnit
    """What `horizon` and `best_arm_share` measure."""
    runs: int
    workers: int
    best_arm: str
    best_arm_share: float
    best_arm_share_se: float | None
    lost_hits: float
    lost_hits_se: float | None
    proxy_regret: float | None
    """None if the best arm's expected maximum is 0 or infinite."""
    proxy_regret_se: float | None
    stored_values: float

    @property
    def table_title(self) -> str:
        unit = {"pulls": "", "time": ", T in seconds", "reported": ", T in reported cost"}
        return f"{self.problem}, best arm: {self.best_arm}{unit[self.cost]}"


def simulate(
    problems: Sequence[str | Path | Problem],
    policies: Sequence[str],
    horizons: Sequence[int],
    runs: int,
    *,
    workers: int = 1,
    seed: int = 0,
    jobs: int | None = None,
    progress: bool = False,
) -> list[SimulationResult]:
    """Run every policy on every problem, at every horizon.

    Args:
        problems: Names from `PAPER_PROBLEMS`, paths of TOML files, or `Problem` objects.
        policies: Policy names with optional options, such as `qomax-sda:q=0.9`.
        horizons: The pull counts of a run, or its totals of the problem's `seconds` or `costs`.
        runs: The number of runs per problem, policy and horizon.
        workers: The number of simulated workers.
        seed: The random seed. Results do not depend on `jobs`.
        jobs: The number of processes. The default is one per core.
        progress: Whether to show a progress bar if standard error is a terminal.

    Returns:
        One result per combination, ordered by problem, then by policy, then by horizon.

    Raises:
        ValueError: An argument or a problem file is invalid. No run has started.
    """
    problem_oracles = [_Oracle(_resolve_problem(problem)) for problem in problems]
    configurations = list(itertools.product(problem_oracles, policies, horizons))
    experiments = [
        Experiment(
            arms=oracle.arms,
            policy_spec=policy,
            horizon=horizon,
            worker_count=workers,
            seed=seed,
            pull_seconds=oracle.pull_seconds,
            reported_costs=oracle.reported_costs,
        )
        for oracle, policy, horizon in configurations
    ]
    all_run_results = run_experiments(experiments, runs, process_count=jobs, show_progress=progress)
    return [
        oracle.evaluate_runs(experiment, run_results)
        for (oracle, _, _), experiment, run_results in zip(
            configurations, experiments, all_run_results, strict=True
        )
    ]


def _resolve_problem(problem: str | Path | Problem) -> Problem:
    if isinstance(problem, Problem):
        return problem
    if str(problem) in PAPER_PROBLEMS:
        return PAPER_PROBLEMS[str(problem)]
    if isinstance(problem, str) and not {".", "/"} & set(problem):
        names = ", ".join(PAPER_PROBLEMS)
        raise InvalidArgument(f"problem: {problem!r} is unknown; use a TOML file or one of {names}")
    return read_problem(problem)


class _Oracle:
    """Evaluates runs against the best arm, which is the one with the largest expected maximum."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.arms = list(problem.arms.values())
        self.pull_seconds = [problem.seconds[arm] for arm in problem.arms if problem.seconds]
        self.reported_costs = [problem.costs[arm] for arm in problem.arms if problem.costs]
        self.tail_tables = [TailTable(arm) for arm in self.arms]

    def evaluate_runs(
        self, experiment: Experiment, run_results: list[RunResult]
    ) -> SimulationResult:
        """Compute the measures of `run_results`."""
        min_reward = find_min_reward(self.tail_tables)
        max_pull_counts = [experiment.horizon / cost for cost in experiment.pull_costs]
        # The quantile breaks ties between arms whose expected maximum is infinite.
        ranking_keys = [
            (table.compute_expected_maximum(count, min_reward), table.get_upper_quantile(1 / count))
            for table, count in zip(self.tail_tables, max_pull_counts, strict=True)
        ]
        best_arm = ranking_keys.index(max(ranking_keys))
        expected_maximum, hit_threshold = ranking_keys[best_arm]

        shares = np.array([run.pull_counts for run in run_results]) / max_pull_counts
        best_arm_share, best_arm_share_se = estimate_mean(shares[:, best_arm])

        probabilities = [table.get_tail_probability(hit_threshold) for table in self.tail_tables]
        hit_rates = np.array(probabilities) / experiment.pull_costs
        lost_hits, lost_hits_se = estimate_mean(1 - shares @ hit_rates / hit_rates[best_arm])

        proxy_regret, proxy_regret_se = _estimate_proxy_regret(
            np.maximum([run.best_reward for run in run_results], min_reward),
            best_arm_table=self.tail_tables[best_arm],
            expected_maximum=expected_maximum,
            pull_count=max_pull_counts[best_arm],
        )
        return SimulationResult(
            problem=self.problem.name,
            policy=experiment.policy_spec,
            horizon=experiment.horizon,
            timed=bool(self.pull_seconds),
            cost=self.problem.cost_unit,
            runs=len(run_results),
            workers=experiment.worker_count,
            best_arm=list(self.problem.arms)[best_arm],
            best_arm_share=best_arm_share,
            best_arm_share_se=best_arm_share_se,
            lost_hits=lost_hits,
            lost_hits_se=lost_hits_se,
            proxy_regret=proxy_regret,
            proxy_regret_se=proxy_regret_se,
            stored_values=float(np.mean([run.stored_value_count for run in run_results])),
        )


def _estimate_proxy_regret(
    maxima: FloatArray, *, best_arm_table: TailTable, expected_maximum: float, pull_count: float
) -> Estimate | tuple[None, None]:
    """Estimate regret from a quantile of `maxima`, whose mean is unstable under heavy tails.

    The order is the one at which the quantile of the best arm's maximum is `expected_maximum`.
    """
    if not 0 < abs(expected_maximum) < math.inf:
        return None, None
    probability = best_arm_table.get_tail_probability(math.nextafter(expected_maximum, math.inf))
    regrets = (expected_maximum - maxima) / abs(expected_maximum)
    return estimate_quantile(regrets, order=1 - (1 - probability) ** pull_count)
