"""Run one study on the workers of a Dask cluster. Run `make serve` first.

Usage: python examples/dask_cluster.py [SCHEDULER_ADDRESS]

Without an address, it starts a cluster on this machine.
"""

import pickle
import random
import sys
from collections.abc import Callable

import cloudpickle
import distributed

import qomax


def run_on_cluster(
    dask: distributed.Client, study: qomax.Study, objective: Callable[[qomax.Trial], float]
) -> None:
    """Run one worker loop on each thread of the cluster, until `study` finishes."""
    # The scheduler unpickles each task. With bytes as the argument, only workers import qomax.
    payload = cloudpickle.dumps((study, objective))

    def run_loop(payload: bytes) -> None:
        study, objective = pickle.loads(payload)
        study.optimize(objective)

    def submit_loop() -> distributed.Future:
        # Without pure=False, Dask would merge the equal calls into one.
        return dask.submit(run_loop, payload, pure=False)

    loops = distributed.as_completed([submit_loop() for _ in range(sum(dask.nthreads().values()))])
    for loop in loops:
        try:
            loop.result()
        except distributed.KilledWorker:  # Dask abandons a task after it loses four workers.
            loops.add(submit_loop())


def sample_reward(trial: qomax.Trial) -> float:
    return random.Random(trial.seed).paretovariate(trial.params["shape"])


if __name__ == "__main__":
    with qomax.Client() as client, distributed.Client(*sys.argv[1:2]) as dask:
        arms = {"light": {"shape": 4}, "heavy": {"shape": 1.5}}
        study = client.create_study("dask", arms, budget=200)
        dask.wait_for_workers(1)
        run_on_cluster(dask, study, sample_reward)
        print(study.status().best)
