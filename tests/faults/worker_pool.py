"""Start, kill and monitor the worker processes of a fault test."""

import subprocess
import sys
import time

from tests.faults.worker_log import WorkerLog
from tests.servers import ROOT, build_clean_env, wait_until


class WorkerProcess:
    """A process with one worker thread per workload."""

    def __init__(self, address, log_path, workloads):
        self.log = WorkerLog(log_path)
        self.worker_names = {f"{log_path.stem}/{index}" for index in range(len(workloads))}
        self.was_killed = False
        command = [sys.executable, "-m", "tests.faults.worker", address, log_path, *workloads]
        with log_path.with_suffix(".log").open("w") as stderr:
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=build_clean_env(), stdin=subprocess.PIPE, stderr=stderr
            )

    def has_progressed_since(self, start_time):
        """Return whether every worker has had a result acknowledged since `start_time`."""
        acknowledged_workers = set()
        for entry in reversed(self.log.read_entries()):
            assert entry.kind != "error", entry.payload
            if entry.time < start_time:
                break
            if entry.kind == "acknowledged":
                acknowledged_workers.add(entry.worker)
        return acknowledged_workers == self.worker_names

    def kill(self):
        self.was_killed |= self._process.poll() is None
        self._process.kill()
        self._process.communicate()

    def stop(self):
        """Close the process's stdin, and wait for a clean exit."""
        self._process.communicate()
        exit_code = self._process.returncode
        assert exit_code == 0, f"a worker process exited with code {exit_code}"


class WorkerPool:
    def __init__(self, address, directory, workloads, *, process_count, name):
        self._address = address
        self._directory = directory
        self._workloads = workloads
        self._name = name
        self.processes = []
        for _ in range(process_count):
            self.start_process()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.running_processes:
            process.kill()

    @property
    def running_processes(self):
        return [process for process in self.processes if not process.was_killed]

    def start_process(self):
        log_path = self._directory / f"{self._name}-{len(self.processes)}.jsonl"
        self.processes.append(WorkerProcess(self._address, log_path, self._workloads))

    def wait_for_progress(self):
        """Wait until every worker has had one more result acknowledged."""
        now = time.monotonic()
        wait_until(
            lambda: all(process.has_progressed_since(now) for process in self.running_processes)
        )

    def stop_workers(self):
        for process in self.running_processes:
            process.stop()

    def read_log_entries(self):
        return [entry for process in self.processes for entry in process.log.read_entries()]

    def count_acknowledged_results(self):
        entries = self.read_log_entries()
        return sum(len(entry.payload) for entry in entries if entry.kind == "acknowledged")

    def get_killed_worker_names(self):
        killed_processes = [process for process in self.processes if process.was_killed]
        return {name for process in killed_processes for name in process.worker_names}
