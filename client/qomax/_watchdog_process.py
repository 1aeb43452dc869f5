"""The watchdog process, which renews leases while native code holds the worker's GIL.

It runs as a script, and imports gRPC only when a renewal is overdue, to stay small. Each input line
is `KEY COMMAND PAYLOAD`, where `KEY` identifies a lease manager. See `qomax._watchdog`.
"""

import mmap
import os
import sys
import time
from _thread import start_new_thread
from contextlib import suppress
from queue import Empty, SimpleQueue

_READ_SIZE = 2**16
_MIN_SLEEP_SECONDS = 0.05
_MAX_SLEEP_SECONDS = 3600

_start_events: SimpleQueue[None] = SimpleQueue()
"""Wakes the monitor, because new leases may be due before all others."""


class _Leases:
    """The renewable leases of one lease manager."""

    def __init__(self, payload: bytes) -> None:
        lease_seconds, self.config_hex = payload.split()
        self.lease_seconds = float(lease_seconds)
        self.groups: list[bytes] = []
        """Each has a study name and trial ids, separated by tabs. Some trials may be closed."""
        self.postpone_renewal()

    def postpone_renewal(self) -> None:
        self.due_time = time.monotonic() + self.lease_seconds / 2


def _read_commands(leases_by_key: dict[bytes, _Leases]) -> None:
    remainder = b""
    while data := os.read(0, _READ_SIZE):
        *lines, remainder = (remainder + data).split(b"\n")
        for line in lines:
            key, command, payload = line.split(b" ", 2)
            if command == b"start":
                leases_by_key[key] = _Leases(payload)
                _start_events.put(None)
            elif not (leases := leases_by_key.get(key)):
                continue
            elif command == b"add":
                leases.groups.append(payload)
            elif command == b"replace":
                leases.groups = payload.split(b"\r") if payload else []
            elif command == b"heartbeat":
                leases.postpone_renewal()
            else:
                del leases_by_key[key]


def _is_running(pid: int) -> bool:
    """Return whether the process exists and is not suspended."""
    import subprocess
    from pathlib import Path

    if sys.platform == "win32":
        return True
    try:
        if sys.platform == "linux":
            state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
        else:
            state = subprocess.check_output(["ps", "-o", "state=", "-p", str(pid)])
    except OSError, subprocess.CalledProcessError:
        return False
    return state.strip()[:1] not in b"TtZ"


def _read_buffered_groups(key: bytes) -> list[bytes]:
    """Return the payloads of the `add` lines that the worker has not flushed to the pipe."""
    with mmap.mmap(sys.stdout.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
        *lines, _ = buffer[:].partition(b"\0")[0].split(b"\n")
    prefix = key + b" add "
    return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]


def _renew_leases(leases: _Leases, groups: list[bytes]) -> None:
    import pickle

    from qomax._leases import LeaseRenewer
    from qomax._retry import RetryingStub

    trial_ids_by_study: dict[str, list[str]] = {}
    for group in groups:
        study_name, *trial_ids = group.decode().split("\t")
        trial_ids_by_study.setdefault(study_name, []).extend(trial_ids)
    stub = RetryingStub(pickle.loads(bytes.fromhex(leases.config_hex.decode())), has_connected=True)
    LeaseRenewer(stub, leases.lease_seconds).renew_leases(trial_ids_by_study, lambda _: None)
    stub.close()


def _monitor_heartbeats(leases_by_key: dict[bytes, _Leases], worker_pid: int) -> None:
    while True:
        delays = [leases.due_time - time.monotonic() for leases in list(leases_by_key.values())]
        with suppress(Empty):
            _start_events.get(timeout=max(_MIN_SLEEP_SECONDS, min([_MAX_SLEEP_SECONDS, *delays])))
        for key, leases in list(leases_by_key.items()):
            if time.monotonic() >= leases.due_time:
                leases.due_time = time.monotonic() + leases.lease_seconds / 3
                groups = _read_buffered_groups(key) + leases.groups
                if groups and _is_running(worker_pid):
                    start_new_thread(_renew_leases, (leases, groups))


def _main() -> None:
    # Detach, because a worker that waits for all of its children would wait for this process.
    if sys.platform != "win32" and os.fork():
        os._exit(0)
    sys.path[:] = sys.argv[2:]
    leases_by_key: dict[bytes, _Leases] = {}
    start_new_thread(_monitor_heartbeats, (leases_by_key, int(sys.argv[1])))
    _read_commands(leases_by_key)
    os._exit(0)


if __name__ == "__main__":
    _main()
