"""Run experiments in parallel. Each run has its own seed, so chunking cannot change a result."""

from collections.abc import Iterator, Sequence

import joblib
from rich.console import Console
from rich.progress import Progress

from qomax_server.lab.experiment import Experiment, RunResult, validate_range

MAX_RUN_COUNT = 10**6
MAX_PROCESS_COUNT = 1024

# A chunk takes a few tenths of a second, which amortizes the inter-process communication.
_PULLS_PER_CHUNK = 250_000


def run_experiments(
    experiments: Sequence[Experiment],
    run_count: int,
    *,
    process_count: int | None = None,
    show_progress: bool = False,
) -> Iterator[list[RunResult]]:
    """Yield the `run_count` results of each experiment, in order.

    `process_count` defaults to the number of cores.
    """
    validate_range("runs", run_count, minimum=1, maximum=MAX_RUN_COUNT)
    process_count = joblib.cpu_count() if process_count is None else process_count
    validate_range("jobs", process_count, minimum=1, maximum=MAX_PROCESS_COUNT)
    total_pull_count = run_count * sum(experiment.horizon for experiment in experiments)
    if total_pull_count <= _PULLS_PER_CHUNK:
        process_count = 1  # Process startup would take longer than the runs.
    chunk_results = joblib.Parallel(process_count, return_as="generator")(
        joblib.delayed(_run_chunk)(experiment, run_indices)
        for experiment in experiments
        for run_indices in _split_runs(experiment, run_count)
    )
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, disable=not (show_progress and console.is_terminal)
    ) as progress_bar:
        task_id = progress_bar.add_task("Running", total=total_pull_count)
        for experiment in experiments:
            run_results: list[RunResult] = []
            while len(run_results) < run_count:
                chunk = next(chunk_results)
                run_results += chunk
                progress_bar.advance(task_id, len(chunk) * experiment.horizon)
            yield run_results


def _split_runs(experiment: Experiment, run_count: int) -> list[range]:
    chunk_size = 1 + _PULLS_PER_CHUNK // experiment.horizon
    starts = range(0, run_count, chunk_size)
    return [range(start, min(run_count, start + chunk_size)) for start in starts]


def _run_chunk(experiment: Experiment, run_indices: range) -> list[RunResult]:
    return [experiment.run_trial_sequence(run_index) for run_index in run_indices]
