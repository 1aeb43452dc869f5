"""Print failures, outages, best rewards and, on a terminal, a progress bar to standard error."""

import logging
import math
import textwrap
import threading
import time
from contextlib import suppress
from datetime import datetime
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

import qomax
from qomax_server import formatting
from qomax_server.runner.limit_progress import compute_progress_fraction, format_time_and_cost

logger = logging.getLogger("qomax")

_POLL_INTERVAL_SECONDS = 1
_LOG_INTERVAL_SECONDS = 60


class ProgressDisplay:
    """A context manager that displays the progress of `study` from a background thread."""

    def __init__(self, study: qomax.Study, timeout_seconds: float | None) -> None:
        """`timeout_seconds` is the time limit of this run."""
        self._study = study
        self._timeout_seconds = timeout_seconds
        self._start_time = time.monotonic()
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._progress_bar = Progress(
            BarColumn(20),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_interactive,
        )
        self._task_id = self._progress_bar.add_task("", total=None)
        self._stop_event = threading.Event()
        self._best_trial_id = ""
        self._last_log_message = ""
        self._last_log_time = -math.inf
        self._outage_lock = threading.Lock()
        self._printed_outages: set[tuple[str, datetime]] = set()

    def __enter__(self) -> Self:
        logger.addFilter(self._filter_log_record)
        self._progress_bar.start()
        threading.Thread(target=self._poll_status, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        logger.removeFilter(self._filter_log_record)
        with suppress(OSError):  # The terminal is closed after SIGHUP.
            self._progress_bar.stop()

    def print_failure(self, trial: qomax.Trial, reason: str) -> None:
        """Print the first line of `reason`, and indent the command output that follows it."""
        cause, newline, output = reason.partition("\n")
        indented_output = textwrap.indent(output, "    ")
        self._print_message(
            f"Trial {trial.id} of {trial.arm} failed: {cause}{newline}{indented_output}"
        )

    def _filter_log_record(self, record: logging.LogRecord) -> bool:
        """Replace the SDK's outage warning, which every worker thread logs, with one message."""
        outages = [value for value in record.args or () if isinstance(value, qomax.Outage)]
        for outage in outages:
            self._print_outage_once(outage)
        return not outages

    def _print_outage_once(self, outage: qomax.Outage) -> None:
        scope = formatting.format_outage_scope(outage.arm, outage.host)
        with self._outage_lock:
            if (scope, outage.started) in self._printed_outages:
                return
            self._printed_outages.add((scope, outage.started))
        self._print_message(
            f"Outage of {scope}: {formatting.escape_and_truncate(outage.reason, 500)}\n"
            "    Its failures use no budget. It gets only occasional trials until one succeeds."
        )

    def _poll_status(self) -> None:
        """Poll the server, so that the progress includes results from other machines."""
        with suppress(qomax.Error):  # The worker threads get the same error, and raise it.
            while (status := self._study.status()) and not self._stop_event.is_set():
                self._update_progress(status)
                self._stop_event.wait(_POLL_INTERVAL_SECONDS)

    def _update_progress(self, status: qomax.Status) -> None:
        budget_suffix = "" if status.budget is None else f"/{status.budget:,}"
        message = f"{status.spent:,}{budget_suffix}"
        # Imported results use no budget, so they are shown separately.
        if imported_count := status.completed + status.failed - status.spent:
            message += f" + {imported_count:,} imported"
        voided_count = sum(arm.voided for arm in status.arms.values())
        voided_text = f"{voided_count:,} voided, " if voided_count else ""
        message += f" ({status.failed:,} failed, {voided_text}{status.open:,} open)"
        message += "".join(f", {text}" for text in format_time_and_cost(status))
        if best := status.best:
            message += f", best {formatting.format_number(best.reward)} by {best.arm}"
        scopes = []
        for outage in status.outages:
            self._print_outage_once(outage)
            scopes.append(formatting.format_outage_scope(outage.arm, outage.host))
        if scopes:
            message += f", outage of {formatting.format_outage_scopes(scopes)}"
        fraction = compute_progress_fraction(status)
        if self._timeout_seconds:
            elapsed_seconds = time.monotonic() - self._start_time
            fraction = max(fraction or 0, elapsed_seconds / self._timeout_seconds)
        if fraction is not None:
            # At 100%, Rich would stop the clock while commands are still running.
            self._progress_bar.update(self._task_id, completed=min(fraction, 0.999), total=1)
        self._progress_bar.update(self._task_id, description=message)

        has_new_best = best and best.id != self._best_trial_id
        is_log_due = (
            message != self._last_log_message
            and time.monotonic() > self._last_log_time + _LOG_INTERVAL_SECONDS
        )
        if has_new_best or (is_log_due and self._progress_bar.disable):
            self._print_message(message)
            self._best_trial_id = best.id if best else ""
            self._last_log_message = message
            self._last_log_time = time.monotonic()

    def _print_message(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)
