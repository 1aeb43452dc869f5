"""An append-only log of workers' requests and responses, which survives `kill -9`."""

import json
import time
from typing import Any, Literal, NamedTuple


class LogEntry(NamedTuple):
    time: float
    worker: str
    kind: Literal["received", "params", "sent", "acknowledged", "error"]
    payload: Any
    """By kind: arms, parameters or rewards by trial id, trial ids, or a traceback."""


class WorkerLog:
    """The threads of one process append entries, and the campaign reads them incrementally."""

    def __init__(self, path):
        self.path = path
        self._entries = []
        self._offset = 0
        path.touch()

    def append_entry(self, worker, kind, payload):
        line = json.dumps(LogEntry(time.monotonic(), worker, kind, payload)) + "\n"
        with self.path.open("ab", buffering=0) as file:
            file.write(line.encode())

    def read_entries(self):
        with self.path.open("rb") as file:
            file.seek(self._offset)
            *lines, _partial_line = file.read().split(b"\n")
        self._offset += sum(len(line) + 1 for line in lines)
        self._entries += [LogEntry(*json.loads(line)) for line in lines]
        return self._entries
