"""Make SIGINT, SIGTERM and SIGHUP observable from every thread."""

import os
import selectors
import signal
from typing import Self

STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})


class SignalMonitor:
    """A context manager that handles the stop signals, and records the first one."""

    signal_number = 0
    """The first stop signal received, or 0."""

    def __enter__(self) -> Self:
        # The wakeup pipe is never drained. It becomes readable as soon as a signal arrives, whereas
        # a Python handler runs only once the main thread is scheduled.
        self._read_fd, write_fd = os.pipe()
        os.set_blocking(write_fd, False)
        signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        handled_signals = STOP_SIGNALS - {signal.SIGHUP} if is_under_nohup else STOP_SIGNALS
        self._previous_handlers = {
            signal_number: signal.signal(signal_number, self._record_signal)
            for signal_number in handled_signals
        }
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def has_received_signal(self) -> bool:
        """Return whether a stop signal has arrived, without blocking."""
        return self.wait_for_signal(timeout_seconds=0)

    def wait_for_signal(self, timeout_seconds: float) -> bool:
        """Block for up to `timeout_seconds`, and return whether a stop signal has arrived."""
        with selectors.PollSelector() as selector:
            selector.register(self._read_fd, selectors.EVENT_READ)
            return bool(selector.select(timeout_seconds))

    def _record_signal(self, signal_number: int, _: object) -> None:
        self.signal_number = self.signal_number or signal_number
