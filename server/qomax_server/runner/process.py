"""Run one subprocess, stream its output, and terminate it with its descendants."""

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from qomax_server.errors import InvalidArgument
from qomax_server.runner.credentials import Redactor, find_secrets
from qomax_server.runner.process_reaper import ProcessReaper, signal_session
from qomax_server.runner.signals import SignalMonitor

_POLL_INTERVAL_SECONDS = 0.05
_DRAIN_TIMEOUT_SECONDS = 1
"""How long the pipes are read after the process exits, so that a child such as `tee` can flush."""


class OutputSink(Protocol):
    """A consumer of a subprocess's output."""

    def write(self, chunk: bytes, /) -> object: ...


def run_process(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    *,
    stdout_sinks: Sequence[OutputSink],
    stderr_sinks: Sequence[OutputSink],
    timeout_seconds: float,
    grace_seconds: float,
    signal_monitor: SignalMonitor,
    reaper: ProcessReaper,
) -> int | None:
    """Run `arguments` in a new session, and copy its output to the sinks.

    After `timeout_seconds` or a stop signal, the session gets SIGTERM, and SIGKILL at most
    `grace_seconds` later.

    Returns:
        The exit code, or None if the process was terminated by the timeout or a stop signal.

    Raises:
        InvalidArgument: The process cannot start.
    """
    with (
        selectors.PollSelector() as selector,
        _start_process(arguments, environment) as process,
        reaper.track_session(process.pid),
    ):
        assert process.stdout
        assert process.stderr
        selector.register(process.stdout, selectors.EVENT_READ, stdout_sinks)
        selector.register(process.stderr, selectors.EVENT_READ, stderr_sinks)

        def copy_output_until(condition: Callable[[], bool], max_seconds: float) -> None:
            deadline = time.monotonic() + max_seconds
            while not condition() and time.monotonic() < deadline:
                if selector.get_map():
                    _copy_available_output(selector)
                else:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_INTERVAL_SECONDS)

        def has_exited_or_received_signal() -> bool:
            return process.poll() is not None or signal_monitor.has_received_signal()

        def has_exited_and_closed_pipes() -> bool:
            return process.poll() is not None and not selector.get_map()

        copy_output_until(has_exited_or_received_signal, timeout_seconds)
        if (exit_code := process.poll()) is None:
            signal_session(process.pid, signal.SIGTERM)
        drain_seconds = grace_seconds if exit_code is None else _DRAIN_TIMEOUT_SECONDS
        copy_output_until(has_exited_and_closed_pipes, drain_seconds)
        return exit_code


def _start_process(
    arguments: Sequence[str], environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            list(map(_encode_argument, arguments)),
            env={
                _encode_argument(name): _encode_argument(value)
                for name, value in environment.items()
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        if " " in arguments[0]:
            reason = f"{reason}; there is no shell, so pass each argument separately"
        program = Redactor(find_secrets(os.environ)).redact_text(arguments[0])
        raise InvalidArgument(f"cannot start {program!r:.200}: {reason}") from None


def _encode_argument(text: str) -> bytes:
    """Encode `text` for the operating system, as UTF-8 if the locale's encoding is ASCII."""
    if sys.getfilesystemencoding() == "ascii":
        return text.encode(errors="surrogateescape")
    return os.fsencode(text)


def _copy_available_output(selector: selectors.BaseSelector) -> None:
    """Copy one chunk from each readable pipe to its sinks, and unregister pipes at EOF."""
    for key, _ in selector.select(_POLL_INTERVAL_SECONDS):
        if chunk := os.read(key.fd, 2**20):
            for sink in key.data:
                sink.write(chunk)
        else:
            selector.unregister(key.fileobj)
