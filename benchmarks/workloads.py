"""Workers with zero-cost objectives, so that a benchmark measures only the service."""

import asyncio
import random
from collections.abc import Sequence

import qomax
from benchmarks.load import StepTimer


def build_arm_names(count: int) -> list[str]:
    return [f"arm-{index}" for index in range(count)]


ARMS = build_arm_names(5)
BULK_SIZE = 1000


def sample_reward(arm: str) -> float:
    """Sample a Pareto reward. The first arm has the heaviest tail."""
    return random.paretovariate(1.5 + int(arm[4:]) ** 0.5 / 2)


def populate_study(study: qomax.Study, trial_count: int) -> None:
    for start in range(0, trial_count, BULK_SIZE):
        trials = study.next_arms(min(BULK_SIZE, trial_count - start))
        study.report_many({trial.id: sample_reward(trial.arm) for trial in trials})


def run_next_arm_and_report(address: str, study_name: str, timer: StepTimer) -> None:
    with qomax.Client(address) as client:
        study = client.get_study(study_name)
        timer.start()
        while timer.record_step() and (trial := study.next_arm()):
            trial.report(sample_reward(trial.arm))


def run_optimize(address: str, study_name: str, timer: StepTimer) -> None:
    """Run `Study.optimize`. Workers are distributed evenly over comma-separated addresses."""

    def objective(trial: qomax.Trial) -> float:
        timer.record_step()
        return sample_reward(trial.arm)

    addresses = address.split(",")
    with qomax.Client(addresses[timer.worker_index % len(addresses)]) as client:
        study = client.get_study(study_name)
        timer.start()
        study.optimize(objective, timeout=timer.seconds)


def run_optimize_async(address: str, study_name: str, timer: StepTimer) -> None:
    async def objective(trial: qomax.AsyncTrial) -> float:
        timer.record_step()
        return sample_reward(trial.arm)

    async def run_worker() -> None:
        async with qomax.AsyncClient(address) as client:
            study = await client.get_study(study_name)
            timer.start()
            await study.optimize(objective, timeout=timer.seconds)

    asyncio.run(run_worker())


def run_bulk(address: str, study_name: str, timer: StepTimer) -> None:
    with qomax.Client(address) as client:
        study = client.get_study(study_name)
        timer.start()
        while timer.record_step():
            populate_study(study, BULK_SIZE)


def run_random_studies(address: str, study_names: Sequence[str], timer: StepTimer) -> None:
    """Request each trial from a randomly selected study."""
    with qomax.Client(address) as client:
        studies = [client.study(study_name) for study_name in study_names]
        client.get_study(study_names[0])
        timer.start()
        while timer.record_step() and (trial := random.choice(studies).next_arm()):
            trial.report(sample_reward(trial.arm))
