"""Let a command delete its temporary files when it is terminated."""

import signal
import sys


def exit_on_termination() -> None:
    """Make SIGTERM and SIGHUP raise `SystemExit`, unless they are ignored, as under `nohup`."""
    for signal_number in signal.Signals:
        is_termination = signal_number.name in ("SIGTERM", "SIGHUP")  # Windows has no SIGHUP.
        if is_termination and signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
