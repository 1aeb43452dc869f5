"""Terminate commands and their descendants. Each command is the leader of its own session.

Executed as a script, this module is the reaper process: it kills the sessions that are still
tracked when `qomax run` exits. It must import only the standard library.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self


def signal_session(session_id: int, signal_number: int) -> None:
    """Send `signal_number` to every process group in the session `session_id`."""
    group_ids = {session_id}
    # Programs such as `timeout` create a new process group, which only /proc lists.
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid := int(entry.name)) == session_id:
                group_ids.add(os.getpgid(pid))
    for group_id in group_ids:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group_id, signal_number)


class ProcessReaper:
    """A context manager that runs the reaper process.

    The reaper reads session ids from a pipe, which closes when this process exits, even on SIGKILL.
    """

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    @contextmanager
    def track_session(self, session_id: int) -> Iterator[None]:
        """Kill the session `session_id` when the `with` block or this process exits."""
        self._toggle_tracking(session_id)
        try:
            yield
        finally:
            signal_session(session_id, signal.SIGKILL)
            self._toggle_tracking(session_id)

    def _toggle_tracking(self, session_id: int) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # Trials continue if the reaper process has exited.
            self._process.stdin.write(b"%d\n" % session_id)


def _run_reaper() -> None:
    # A scheduler sends SIGTERM to every process of a job, and may send `qomax run` SIGKILL later.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    session_ids: set[int] = set()
    for line in sys.stdin:
        session_ids ^= {int(line)}
    for session_id in session_ids:
        signal_session(session_id, signal.SIGKILL)


if __name__ == "__main__":
    _run_reaper()
