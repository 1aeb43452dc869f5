"""The worker's end of the pipe to its watchdog process, which all of its clients share.

No Python thread runs while native code holds the GIL. If a lease manager sends no heartbeat for
half of a lease, and the worker is neither dead nor suspended, the watchdog renews its leases.
"""

import logging
import mmap
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Literal, override

from qomax import _fork

logger = logging.getLogger("qomax")

type Command = Literal["start", "add", "replace", "heartbeat", "stop"]


_BUFFER_BYTES = 2**15


class _Watchdog(_fork.ForkListener):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pipe_fd = -1
        self._buffer: mmap.mmap | None = None
        """Shared memory with the latest `add` lines, which saves a system call per trial."""
        # The executable of a frozen application is not an interpreter.
        self._is_disabled = not sys.executable or getattr(sys, "frozen", False)
        _fork.listeners.add(self)

    @override
    def after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        if self._buffer is not None:
            os.close(self._pipe_fd)
            self._buffer = None

    def send_command(self, key: int, command: Command, payload: str = "") -> None:
        """Send one line. The first call starts the process, which exits when the pipe closes."""
        line = f"{key} {command} {payload}\n".encode()
        with self._lock:
            buffer = self._buffer
            if (
                buffer is not None
                and command == "add"
                and buffer.tell() + len(line) <= _BUFFER_BYTES
            ):
                buffer.write(line)
            elif not self._is_disabled:
                try:
                    self._flush_buffer(line)
                except OSError as error:
                    self._is_disabled = True
                    logger.warning("The lease watchdog process is unavailable: %s", error)

    def _flush_buffer(self, last_line: bytes) -> None:
        buffer = self._start_process() if self._buffer is None else self._buffer
        byte_count = buffer.tell()
        data = buffer[:byte_count] + last_line
        while data:
            data = data[os.write(self._pipe_fd, data) :]
        buffer[:byte_count] = bytes(byte_count)
        buffer.seek(0)

    def _start_process(self) -> mmap.mmap:
        """Start the process with the pipe as its standard input, and the buffer as its output."""
        script = Path(__file__).with_name("_watchdog_process.py")
        import_paths = [str(script.parent.parent), *map(str, sys.path)]
        # A concurrently forked child would inherit the pipes, and `Popen` would wait for it.
        with _fork.barrier, _create_anonymous_file() as file:
            file.truncate(_BUFFER_BYTES)
            read_fd, self._pipe_fd = os.pipe()
            try:
                process = subprocess.Popen(
                    [sys.executable, "-I", "-S", script, str(os.getpid()), *import_paths],
                    stdin=read_fd,
                    stdout=file,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
            finally:
                os.close(read_fd)
            self._buffer = mmap.mmap(file.fileno(), _BUFFER_BYTES)
        if sys.platform != "win32":
            process.wait()  # It forks and exits.
        return self._buffer


def _create_anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # It needs no writable directory.
        return os.fdopen(os.memfd_create("qomax-leases"), "r+b")
    return tempfile.TemporaryFile()


watchdog = _Watchdog()
