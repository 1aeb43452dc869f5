#!/usr/bin/env python3
# fmt: off
#SBATCH --array=1-100
#SBATCH --requeue
# fmt: on
"""Run one trial in each task of a SLURM array. A requeued task resumes its trial.

Usage: sbatch examples/slurm_array.py [STEPS], with QOMAX_ADDRESS and QOMAX_TOKEN set
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import qomax


def train(trial: qomax.Trial, checkpoint: Path) -> float:
    """Simulate a random walk, resuming from `checkpoint`. Replace this with your training code."""
    step_count = int(sys.argv[1]) if sys.argv[1:] else 100
    saved_steps = checkpoint.read_text().split() if checkpoint.exists() else []
    with checkpoint.open("a", buffering=1) as file:
        for step in range(len(saved_steps), step_count):
            time.sleep(0.01)
            displacement = random.Random(f"{trial.seed}/{step}").gauss(0, trial.params["stride"])
            print(displacement, file=file)
    return sum(map(float, checkpoint.read_text().split()))


signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that `with` releases the trial.
key = f"{os.environ['SLURM_ARRAY_JOB_ID']}-{os.environ['SLURM_ARRAY_TASK_ID']}"

with qomax.Client() as client:
    arms = {"short": {"stride": 1}, "long": {"stride": 3}}
    study = client.create_study("array", arms, budget=100)
    if trial := study.next_arm(key=key):
        with trial:
            trial.report(train(trial, checkpoint=Path(f"{trial.id}.checkpoint")))
