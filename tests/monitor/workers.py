"""Complete trials, synchronously or in background threads."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from qomax.v1 import qomax_pb2 as pb

_BULK_SIZE = 50


def generate_random_reward(trial):
    return random.Random(trial.seed).random()


def complete_trials(study, trial_count, get_reward=generate_random_reward):
    for _ in range(0, trial_count, _BULK_SIZE):
        trials = study.next_arms(min(trial_count, _BULK_SIZE))
        study.report_many({trial.id: get_reward(trial) for trial in trials})


@contextmanager
def run_workers(*studies):
    """Run one worker thread per study handle. Every reward is below 1."""
    stop_event = threading.Event()

    def run_worker(study):
        while not stop_event.wait(0.01):
            complete_trials(study, 5)

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(run_worker, study) for study in studies]
        try:
            yield
        finally:
            stop_event.set()
        for future in futures:
            future.result()


def run_worker_trial(stub, study_name, worker, **outcome):
    """Request one trial as `worker`, and report `outcome`: a `reward` or a `failure`."""
    [trial] = stub.NextArm(pb.NextArmRequest(study=study_name, worker=worker)).trials
    stub.Report(pb.ReportRequest(study=study_name, trial_id=trial.id, **outcome))


def cause_outage(server, study, scope, reason, host="broken"):
    """Fail trials of a new round-robin study of two arms, until `scope` has an outage."""
    stub = server.create_stub()
    complete_trials(study, 40)
    while not study.status().outages:
        if scope == "arm":
            for trial in study.next_arms(2):
                if trial.arm == "a":
                    trial.fail(reason)
                else:
                    trial.report(0.5)
            continue
        run_worker_trial(stub, study.name, f"{host}:1", failure=reason)
        if scope == "host":
            complete_trials(study, 2)
