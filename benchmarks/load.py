"""Run synchronized worker processes, and measure their throughput and latency."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing.synchronize import Barrier
from typing import NamedTuple

import click

_WARM_UP_SECONDS = 0.5

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["__main__"])
_barrier: Barrier


class StepTimer:
    """A worker calls `start` after its setup, and then `record_step` once per step."""

    def __init__(self, worker_index: int, seconds: float) -> None:
        self.worker_index = worker_index
        self.seconds = _WARM_UP_SECONDS + seconds
        self.timestamps: list[float] = []

    def start(self) -> None:
        _barrier.wait(timeout=120)
        self._start_time = time.perf_counter()

    def record_step(self) -> bool:
        """Record the current time, and return whether the worker should continue."""
        elapsed = time.perf_counter() - self._start_time
        if _WARM_UP_SECONDS < elapsed < self.seconds:
            self.timestamps.append(elapsed)
        return elapsed < self.seconds


type Worker = Callable[[StepTimer], object]


class Measurement(NamedTuple):
    rate: float
    """Steps per second, summed over all workers."""
    p50: float
    p99: float
    """The latency of one step, in seconds."""


def measure_workers(worker: Worker, worker_count: int, seconds: float) -> Measurement:
    """Run `worker` in `worker_count` processes for `seconds`, after a warm-up."""
    barrier = _context.Barrier(worker_count)
    with ProcessPoolExecutor(worker_count, _context, _set_barrier, (barrier,)) as pool:
        futures = [
            pool.submit(_run_worker, worker, StepTimer(worker_index, seconds))
            for worker_index in range(worker_count)
        ]
        worker_timestamps = [future.result() for future in futures]
    latencies = [
        end - start for timestamps in worker_timestamps for start, end in pairwise(timestamps)
    ]
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    return Measurement(sum(map(len, worker_timestamps)) / seconds, percentiles[49], percentiles[98])


def compute_median(measurements: Sequence[Measurement]) -> Measurement:
    return Measurement(*map(statistics.median, zip(*measurements, strict=True)))


def measure_seconds(action: Callable[[], object]) -> float:
    """Call `action`, and return its duration in seconds."""
    start_time = time.perf_counter()
    action()
    return time.perf_counter() - start_time


def check_thresholds(failures: Sequence[str]) -> None:
    """Exit with status 1 if `failures` describes any missed threshold."""
    if failures:
        raise click.ClickException("\n  ".join(["missed thresholds:", *failures]))


def _set_barrier(barrier: Barrier) -> None:
    global _barrier
    _barrier = barrier


def _run_worker(worker: Worker, timer: StepTimer) -> list[float]:
    worker(timer)
    return timer.timestamps
