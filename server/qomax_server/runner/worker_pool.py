"""Run the worker threads of `qomax run`. Each requests a trial, runs it and reports the outcome."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import qomax
from qomax_server.runner.output_directory import BestOutputKeeper
from qomax_server.runner.process_reaper import ProcessReaper
from qomax_server.runner.signals import SignalMonitor
from qomax_server.runner.trial_runner import RunConfig, TrialFailure, run_trial

logger = logging.getLogger("qomax")

_POLL_INTERVAL_SECONDS = 0.05
_JOIN_TIMEOUT_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class PoolConfig:
    """The options of `qomax run` that determine which trials start."""

    worker_count: int
    max_trials: int | None
    timeout_seconds: float | None
    arm_names: Sequence[str] | None
    key: str | None


class WorkerPool:
    """Runs trials of `study` concurrently, and counts their outcomes."""

    def __init__(
        self,
        study: qomax.Study,
        config: RunConfig,
        pool_config: PoolConfig,
        signal_monitor: SignalMonitor,
        on_failure: Callable[[qomax.Trial, str], None],
        output_keeper: BestOutputKeeper | None,
    ) -> None:
        self.completed_count = 0
        self.failed_count = 0
        self._study = study
        self._config = config
        self._pool_config = pool_config
        self._output_keeper = output_keeper
        self._deadline = time.monotonic() + (pool_config.timeout_seconds or math.inf)
        max_trials = pool_config.max_trials
        self._trial_semaphore = None if max_trials is None else threading.Semaphore(max_trials)
        self._signal_monitor = signal_monitor
        self._on_failure = on_failure
        self._lock = threading.Lock()
        self._unreported_trials: set[qomax.Trial] = set()
        self._running_trials: set[qomax.Trial] = set()
        """The subset of `_unreported_trials` whose commands have not exited."""
        self._first_error: Exception | None = None

    def run_workers(self) -> None:
        """Run trials until the study finishes, a limit of this run is reached or a signal arrives.

        After an error in any thread, no new trial starts. The error is raised once the running
        trials are reported.
        """
        with ProcessReaper() as reaper:
            # These are daemon threads, because a blocked `next_arm` call cannot be interrupted.
            threads = [
                threading.Thread(target=self._run_worker_loop, args=(index, reaper), daemon=True)
                for index in range(self._pool_config.worker_count)
            ]
            for thread in threads:
                thread.start()
            while any(thread.is_alive() for thread in threads):
                if self._signal_monitor.has_received_signal() and not self._running_trials:
                    break
                if self._first_error and not self._unreported_trials:
                    break
                time.sleep(_POLL_INTERVAL_SECONDS)
            deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
        if self._first_error:
            raise self._first_error

    def _is_stopping(self) -> bool:
        return bool(self._first_error) or self._signal_monitor.has_received_signal()

    def _run_worker_loop(self, worker_index: int, reaper: ProcessReaper) -> None:
        try:
            while not self._is_stopping() and (trial := self._request_trial()):
                self._unreported_trials.add(trial)
                try:
                    self._report_outcome(trial, self._run_trial(trial, worker_index, reaper))
                finally:
                    self._unreported_trials.remove(trial)
        except Exception as error:
            self._first_error = self._first_error or error

    def _request_trial(self) -> qomax.Trial | None:
        """Return the next trial, or None if the study or this run has reached a limit."""
        if (remaining_seconds := self._deadline - time.monotonic()) <= 0:
            return None
        if self._trial_semaphore and not self._trial_semaphore.acquire(blocking=False):
            return None
        config = self._pool_config
        try:
            return self._study.next_arm(
                arms=config.arm_names, key=config.key, timeout=remaining_seconds
            )
        except TimeoutError:
            return None

    def _run_trial(
        self, trial: qomax.Trial, worker_index: int, reaper: ProcessReaper
    ) -> float | TrialFailure | None:
        """Return the outcome of `trial`, or None if the trial must be released."""
        self._running_trials.add(trial)
        try:
            if not self._is_stopping():
                return run_trial(self._config, trial, worker_index, self._signal_monitor, reaper)
        except Exception as error:
            self._first_error = self._first_error or error
        finally:
            self._running_trials.remove(trial)
        return None

    def _report_outcome(self, trial: qomax.Trial, outcome: float | TrialFailure | None) -> None:
        try:
            if outcome is None:
                trial.release()
            elif isinstance(outcome, TrialFailure):
                # A working solver may time out on most restarts, which is not an outage.
                is_expected = outcome.is_timeout and self.completed_count > 0
                trial.fail(outcome.reason, expected=is_expected)
                self._on_failure(trial, outcome.reason)
                with self._lock:
                    self.failed_count += 1
            else:
                trial.report(outcome)
                with self._lock:
                    self.completed_count += 1
            if self._output_keeper and outcome is not None:
                self._output_keeper.prune_trials([trial.id])
        except qomax.Conflict as conflict:
            # Another client closed this trial. The other trials are unaffected.
            logger.warning("%s", conflict)
