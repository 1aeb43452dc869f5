"""Starts a private server subprocess, for notebooks and tests."""

import os
import secrets
import subprocess
import sys
import weakref
from collections.abc import Callable
from typing import Any, override

import qomax


def local(db: str | os.PathLike[str] = ":memory:", **options: Any) -> qomax.Client:
    """Start a private server in a subprocess.

    The server stops when the client is closed or this process exits. To use it from another
    process, pass that process the client or a study: both are picklable.

    Args:
        db: The SQLite file. By default the studies are kept in memory.
        **options: Keyword arguments of `qomax.Client`, except `address`, `token` and `tls`.

    Returns:
        A client of the server.

    Raises:
        InvalidArgument: An option is invalid.
        Unavailable: The server did not start, for example because another server uses `db`.
    """
    if sys.platform == "win32":
        raise qomax.Unavailable("the server requires Unix; use WSL, or connect to a remote server")
    token = secrets.token_urlsafe()
    # Use a subprocess: children forked from a process that hosts a gRPC server crash.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "qomax_server.local_server", str(os.getpid())],
        env=os.environ | {"QOMAX_TOKEN": token, "QOMAX_DB": os.fspath(db)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # After Ctrl-C, the worker needs the server to release its trials.
    )
    assert process.stdout
    try:
        with process.stdout:
            outcome, _, detail = process.stdout.readline().strip().partition(" ")
        if outcome != "ready":
            process.wait()
            raise qomax.Unavailable(f"the server did not start: {detail or 'see its error output'}")
        return _LocalServerClient(process, detail, token=token, tls=False, **options)
    except BaseException:
        process.terminate()
        process.wait()
        raise


class _LocalServerClient(qomax.Client):
    """A client that stops its server when it is closed. It unpickles as a plain `Client`."""

    def __init__(self, process: subprocess.Popen[str], address: str, **options: Any) -> None:
        super().__init__(address, **options)
        # Finalize with the connection, because studies use it after this client is collected.
        self._finalizer = weakref.finalize(
            self._connection,
            _stop_server,
            process=process,
            release_trials=self._connection.lease_manager.release_trials,
            owner_pid=os.getpid(),
        )

    @override
    def close(self) -> None:
        super().close()
        self._finalizer()

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (qomax.Client,), {"_connection": self._connection}


def _stop_server(
    process: subprocess.Popen[str], release_trials: Callable[[], None], owner_pid: int
) -> None:
    if os.getpid() == owner_pid:
        release_trials()
        process.terminate()
        process.wait()
