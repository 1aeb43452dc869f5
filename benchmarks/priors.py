"""Compare studies that have a prior with cold starts, on default settings.

Each command exits with status 1 if a ratio misses its required target. A reversed prior comes from
studies with the opposite direction, and a shuffled one from studies whose arms have swapped names.
"""

import functools
import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import click

from benchmarks.cash_tasks import CashTask, load_benchmark, load_tasks
from benchmarks.load import check_thresholds
from benchmarks.ratios import derive_seed, directory_argument, half_option, report_ratio
from benchmarks.simulated_study import Result, create_study, run_study
from qomax_server import lab
from qomax_server.study.state import StudyState

SOURCE_BUDGET = 100
MAX_MISLEADING_RATIO = 1.15
TABLE_HEADER = "| case | with the prior | cold start | ratio | required |"

type Rewards = Mapping[str, Sequence[float]]
"""The recorded rewards of one task, by arm."""


class Case(NamedTuple):
    kind: str
    """`other`, `reversed` or `shuffled`."""
    source_count: int
    budget: int
    max_ratio: float = math.inf

    def __str__(self) -> str:
        return f"{self.source_count} {self.kind}, T = {self.budget}"


CASES_BY_TRACE = {
    "maxcut": [
        Case("other", 2, 30, 0.75),
        Case("other", 2, 100),
        Case("reversed", 2, 100, MAX_MISLEADING_RATIO),
        Case("shuffled", 1, 100, MAX_MISLEADING_RATIO),
    ],
    "oboe": [
        Case("other", 1, 100, MAX_MISLEADING_RATIO),
        Case("other", 10, 100, MAX_MISLEADING_RATIO),
        Case("reversed", 10, 100, MAX_MISLEADING_RATIO),
    ],
    "openml100": [
        Case("other", 1, 100, MAX_MISLEADING_RATIO),
        Case("reversed", 10, 100, MAX_MISLEADING_RATIO),
    ],
}
CASH_CASES = [
    Case("other", 10, 25, 0.8),
    Case("other", 1, 25),
    Case("other", 10, 100),
    Case("reversed", 10, 100, MAX_MISLEADING_RATIO),
]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("traces")
@directory_argument
@half_option
@click.option("--runs", default=900, show_default=True, help="Per case, over all tasks.")
def compare_on_traces(directory: Path, half: str, runs: int) -> None:
    """The gap to the best recorded reward, for maxcut, oboe and openml100 in DIRECTORY."""
    failures = []
    click.echo(TABLE_HEADER)
    for trace, cases in CASES_BY_TRACE.items():
        tasks = lab.read_rewards(directory / f"{trace}.csv.gz")
        if trace == "maxcut" and half == "tuning":
            continue  # Its three instances are all held out.
        names = sorted(tasks) if trace == "maxcut" else sorted(tasks)[half == "held-out" :: 2]
        replay = TraceReplay({name: tasks[name] for name in names})
        for case in cases:
            gaps = [replay.measure_gap(run, case.budget, case) for run in range(runs)]
            cold_gaps = [replay.measure_gap(run, case.budget, None) for run in range(runs)]
            failures += report_ratio(f"{trace}, {case}", gaps, cold_gaps, case.max_ratio)
    check_thresholds(failures)


class TraceReplay:
    """Runs studies whose trials draw recorded rewards. Runs take the tasks in turn."""

    SOURCE_STUDY_COUNT = 300
    """Runs share about this many source studies of each kind."""

    def __init__(self, tasks: Mapping[str, Rewards]) -> None:
        self._tasks = tasks
        self._bounds_by_name = {}
        for name, task in tasks.items():
            rewards = [reward for arm_rewards in task.values() for reward in arm_rewards]
            if max(rewards) > median(rewards):
                self._bounds_by_name[name] = median(rewards), max(rewards)
        self._names = list(self._bounds_by_name)
        self.measure_gap = functools.cache(self._measure_gap)
        self._get_source = functools.cache(self._run_source)

    def _measure_gap(self, run: int, budget: int, case: Case | None) -> float:
        """Return the gap to the task's best reward, over that of its median reward."""
        name = self._names[run % len(self._names)]
        sources = []
        if case:
            other_names = [other for other in self._names if other != name]
            variant = run // len(self._names) % (1 + self.SOURCE_STUDY_COUNT // len(self._names))
            source_names = random.Random(run).sample(other_names, case.source_count)
            sources = [self._get_source(other, case.kind, variant) for other in source_names]
        _, results = _replay_task(self._tasks[name], sources, seed=run, budget=budget)
        median_reward, best_reward = self._bounds_by_name[name]
        return (best_reward - max(r.reward for r in results)) / (best_reward - median_reward)

    def _run_source(self, name: str, kind: str, variant: int) -> StudyState:
        task = self._tasks[name]
        seed = derive_seed(name, variant)
        if kind == "shuffled":
            arms = random.Random(seed).sample(list(task), len(task))
            task = dict(zip(arms, task.values(), strict=True))
        direction = "minimize" if kind == "reversed" else "maximize"
        return _replay_task(task, (), seed=seed, budget=SOURCE_BUDGET, direction=direction)[0]


def _replay_task(
    task: Rewards, sources: Sequence[StudyState], seed: int, **fields: Any
) -> tuple[StudyState, list[Result]]:
    generators = {arm: random.Random(f"{seed}/{arm}") for arm in task}
    study = create_study({arm: {} for arm in task}, sources, seed=seed, **fields)
    return study, run_study(study, lambda arm, _: (generators[arm].choice(task[arm]), 1.0))


@main.command("cash")
@directory_argument
@half_option
@click.option("--runs", default=6, show_default=True, help="Per task and case.")
def compare_on_cash(directory: Path, half: str, runs: int) -> None:
    """Regret on the YAHPO Gym rbv2 surrogates in DIRECTORY, with sources from the same half."""
    spaces = load_benchmark(directory).spaces
    tasks = load_tasks(directory, half)

    @functools.cache
    def run_cold(task: CashTask, run: int, direction: str) -> tuple[StudyState, list[Result]]:
        seed = derive_seed(task.name, run)
        study = create_study(spaces, direction=direction, budget=SOURCE_BUDGET, seed=seed)
        return study, run_study(study, task.evaluate)

    def run_warm(task: CashTask, run: int, case: Case) -> list[Result]:
        seed = derive_seed(task.name, run)
        others = random.Random(seed).sample([t for t in tasks if t != task], case.source_count)
        run_key = (0, "maximize") if case.kind == "reversed" else (run, "minimize")
        sources = [run_cold(other, *run_key)[0] for other in others]
        study = create_study(spaces, sources, direction="minimize", budget=case.budget, seed=seed)
        return run_study(study, task.evaluate)

    failures = []
    click.echo(TABLE_HEADER)
    pairs = [(task, run) for task in tasks for run in range(runs)]
    for case in CASH_CASES:
        regrets = [task.compute_regret(run_warm(task, run, case)) for task, run in pairs]
        # Decisions do not depend on the budget, so a shorter cold start is a prefix of the source.
        cold_regrets = [
            task.compute_regret(run_cold(task, run, "minimize")[1][: case.budget])
            for task, run in pairs
        ]
        failures += report_ratio(f"cash, {case}", regrets, cold_regrets, case.max_ratio)
    check_thresholds(failures)


if __name__ == "__main__":
    main()
