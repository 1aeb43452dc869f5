"""A worker process. Each thread runs one SDK workload, and logs every response."""

import json
import math
import random
import sys
import threading
import time
import traceback
from pathlib import Path

import qomax
from tests.faults.worker_log import WorkerLog

STUDY_NAME = "campaign"
ARMS = frozendict({f"arm-{index}": {"tail": 2 + index / 4} for index in range(5)})
SPACE_ARMS = frozendict(
    sampled={"tail": qomax.Float(2, 2.25), "variant": qomax.Categorical(["u", 7, None])}
)
LEASE_SECONDS = 20
OUTAGE_FILE_NAME = "objective-outage.json"
"""While this file is next to the logs, trials fail. It has an arm and a host, where null is any."""


class Worker:
    def __init__(self, name, address, log):
        self.client = qomax.Client(
            address, worker=name, lease_seconds=LEASE_SECONDS, connect_seconds=60
        )
        self.study = self.client.study(STUDY_NAME)
        self._name = name
        self._log = log
        self._rng = random.Random(name)

    def run_workload(self, workload, stop_event):
        run_iteration = {
            "single": self.run_single_trial,
            "bulk": self.run_bulk_trials,
            "late": self.run_late_trials,
            "optimize": self.run_optimize_loop,
        }[workload]
        try:
            with self.client:
                while not stop_event.wait(self._rng.uniform(0.02, 0.1)):
                    run_iteration()
        except Exception:
            self._append_entry("error", traceback.format_exc())

    def run_single_trial(self):
        trial = self.study.next_arm()
        [reward] = self.evaluate_trials([trial]).values()
        trial.report(reward)
        self._append_entry("acknowledged", [trial.id])

    def run_bulk_trials(self, count=40):
        self.report_rewards(self.evaluate_trials(self.study.next_arms(count)))

    def run_late_trials(self):
        """Report after the lease deadline, so that the results race with the expiry."""
        rewards = self.evaluate_trials(self.study.next_arms(2, lease_seconds=0.05))
        time.sleep(self._rng.uniform(0, 0.5))
        self.report_rewards(rewards)

    def run_optimize_loop(self):
        """Run `optimize`, in which receiving a trial acknowledges the previous result."""
        unacknowledged_ids = []

        def objective(trial):
            if unacknowledged_ids:
                self._append_entry("acknowledged", [unacknowledged_ids.pop()])
            [reward] = self.evaluate_trials([trial]).values()
            unacknowledged_ids.append(trial.id)
            time.sleep(0.02)
            return reward

        self.study.optimize(objective, n_trials=5)
        self._append_entry("acknowledged", unacknowledged_ids)

    def evaluate_trials(self, trials):
        self._append_entry("received", {trial.id: trial.arm for trial in trials})
        self._append_entry("params", {trial.id: trial.params for trial in trials})
        failing_arms = self._read_failing_arms()
        rewards = {
            trial.id: math.nan if trial.arm in failing_arms else self._sample_reward(trial)
            for trial in trials
        }
        self._append_entry("sent", rewards)
        return rewards

    def report_rewards(self, rewards):
        self.study.report_many(rewards)
        self._append_entry("acknowledged", list(rewards))

    def _read_failing_arms(self):
        try:
            arm, host = json.loads(self._log.path.with_name(OUTAGE_FILE_NAME).read_text())
        except FileNotFoundError:
            return []
        if host not in (None, self._name):  # A name without a colon is its own host.
            return []
        return [arm] if arm else [*ARMS, *SPACE_ARMS]

    def _sample_reward(self, trial):
        """Sample from this worker's generator, so that the reward identifies its sender."""
        if self._rng.random() < 0.01:
            return math.nan
        return self._rng.paretovariate(trial.params["tail"])

    def _append_entry(self, kind, payload):
        self._log.append_entry(self._name, kind, payload)


def main(address, log_path, *workloads):
    """Run until stdin closes, so that the process cannot outlive its parent."""
    log = WorkerLog(Path(log_path))
    stop_event = threading.Event()
    threads = []
    for index, workload in enumerate(workloads):
        worker = Worker(f"{log.path.stem}/{index}", address, log)
        thread = threading.Thread(
            target=worker.run_workload, args=[workload, stop_event], daemon=True
        )
        thread.start()
        threads.append(thread)
    sys.stdin.read()
    stop_event.set()
    deadline = time.monotonic() + 60
    for thread in threads:
        thread.join(deadline - time.monotonic())
    sys.exit(any(thread.is_alive() for thread in threads))


if __name__ == "__main__":
    main(*sys.argv[1:])
