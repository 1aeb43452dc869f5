"""Trials per second with an instant objective: qomax against TPE behind Optuna's gRPC proxy.

Both have one worker and durable storage. The command exits with status 1 below a required ratio.
"""

import math
import random
import tempfile
from pathlib import Path

import click
import optuna
from optuna.storages import GrpcStorageProxy

from benchmarks import baselines
from benchmarks.load import check_thresholds, measure_seconds
from benchmarks.tuning_methods import suggest_configuration
from benchmarks.tuning_tasks import CLASSIFIERS, Params
from qomax_server.files.search_space import parse_space
from tests.servers import Server

SPACES = {arm: space for arm, (_, space) in CLASSIFIERS.items()}
MIN_RATIO_BY_TRIAL = {200: 3, 5000: 20}
WINDOW_TRIAL_COUNT = 100
"""Each rate is measured over this many trials, centred on the trial number."""


def compute_reward(arm: str, params: Params) -> float:
    numbers = [value for value in params.values() if not isinstance(value, str)]
    return sum(math.sin(math.log1p(abs(value))) for value in numbers) + random.gauss(0, 0.01)


def measure_qomax(directory: Path) -> dict[int, float]:
    rates = {}
    with Server(directory) as server, server.create_client() as client:
        study = client.create_study("bench", {arm: parse_space(s) for arm, s in SPACES.items()})

        def run_trials(count: int) -> None:
            study.optimize(lambda trial: compute_reward(trial.arm, trial.params), n_trials=count)

        for number in MIN_RATIO_BY_TRIAL:
            run_trials(number - WINDOW_TRIAL_COUNT // 2 - study.status().completed)
            seconds = measure_seconds(lambda: run_trials(WINDOW_TRIAL_COUNT))
            rates[number] = WINDOW_TRIAL_COUNT / seconds
    return rates


def measure_optuna(directory: Path) -> dict[int, float]:
    """Random trials fill the study up to each window, which takes minutes less than TPE."""

    def objective(trial: optuna.Trial) -> float:
        return compute_reward(*suggest_configuration(trial, SPACES))

    rates = {}
    with baselines.run_server_process(baselines.serve_optuna, directory, 10) as port:
        storage = GrpcStorageProxy(host=baselines.HOST, port=port)
        study = optuna.load_study(study_name="bench", storage=storage)
        for number in MIN_RATIO_BY_TRIAL:
            random_study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
            random_study.optimize(
                objective, number - WINDOW_TRIAL_COUNT // 2 - len(study.trials) - 1
            )
            study.add_trials(random_study.trials)
            study.optimize(objective, 1)  # Fills the client's cache of trials.
            seconds = measure_seconds(lambda: study.optimize(objective, WINDOW_TRIAL_COUNT))
            rates[number] = WINDOW_TRIAL_COUNT / seconds
    return rates


@click.command(help=__doc__)
def main() -> None:
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as directory:
        rates = measure_qomax(Path(directory))
        optuna_rates = measure_optuna(Path(directory))
    failures = []
    click.echo("| at trial | qomax | Optuna | ratio |")
    for number, min_ratio in MIN_RATIO_BY_TRIAL.items():
        ratio = rates[number] / optuna_rates[number]
        click.echo(
            f"| {number:,} | {rates[number]:,.0f} | {optuna_rates[number]:.1f} | {ratio:.1f} |"
        )
        if ratio < min_ratio:
            failures.append(f"at trial {number:,}: {ratio:.1f} < {min_ratio}")
    check_thresholds(failures)


if __name__ == "__main__":
    main()
