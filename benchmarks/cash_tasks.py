"""The model selection tasks of YAHPO Gym's rbv2 surrogates, which are not in this repository."""

import csv
import functools
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.simulated_study import Result


class CashTask(NamedTuple):
    name: str
    benchmark: Any
    best_error: float
    median_error: float

    def evaluate(self, arm: str, params: dict[str, Any]) -> tuple[float, float]:
        """Return the noisy error rate and the training seconds."""
        error, seconds = self.benchmark.evaluate(self.name, arm, params, noisy=True)
        return error, seconds

    def compute_regret(self, results: Sequence[Result]) -> float:
        """Return the regret of the best of `results`, or 1, the median's, if it is empty."""
        if not results:
            return 1.0
        best = min(results, key=lambda result: result.reward)
        error: float = self.benchmark.evaluate(self.name, best.arm, best.params)[0]
        return (error - self.best_error) / (self.median_error - self.best_error)


@functools.cache
def load_benchmark(directory: Path) -> Any:
    return runpy.run_path(str(directory / "cash_benchmark.py"))["CashBenchmark"]()


def load_tasks(directory: Path, half: str) -> list[CashTask]:
    """Return the tasks of the `tuning` or the `held-out` half."""
    benchmark = load_benchmark(directory)
    with (directory / "reference.csv").open() as file:
        errors_by_name = {
            row["task"]: (float(row["best_known_error"]), float(row["median_error"]))
            for row in csv.DictReader(file)
        }
    names = benchmark.tasks[half == "held-out" :: 2]
    return [CashTask(name, benchmark, *errors_by_name[name]) for name in names]
