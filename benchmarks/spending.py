"""Measure how far 32 workers spend past `max_cost`, through a real server with default settings.

Exits with status 1 if any run overspends by more than the most expensive trial per worker.
Run from the repository root: python -m benchmarks.spending
"""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

import qomax
from benchmarks.load import check_thresholds
from tests.servers import Server

WORKER_COUNT = 32
PRICE_BY_ARM = frozendict(small=0.1, medium=0.3, large=1.0)


def measure_overspending(study: qomax.Study, cost_spread: float) -> float:
    """Run the study, and return the cost past its limit in units of its most expensive trial."""

    def objective(trial: qomax.Trial) -> float:
        rng = random.Random(trial.seed)
        trial.cost = PRICE_BY_ARM[trial.arm] * rng.uniform(1 - cost_spread, 1 + cost_spread)
        time.sleep(rng.uniform(0.02, 0.06))
        return rng.gauss(PRICE_BY_ARM[trial.arm])

    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        list(pool.map(study.optimize, [objective] * WORKER_COUNT))
    status = study.status()
    return (status.cost - status.max_cost) / max(record.cost for record in study.history())


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--runs", default=10, help="The number of runs per case.")
def main(runs: int) -> None:
    failures = []
    click.echo("| `max_cost` | a trial's cost | mean | maximum |\n|--:|---|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(Path(directory)) as server,
        server.create_client() as client,
    ):
        for max_cost, cost_spread in (100, 0), (100, 0.9), (5, 0):
            excesses = []
            for seed in range(runs):
                name = f"{max_cost}-{cost_spread}-{seed}"
                study = client.create_study(name, list(PRICE_BY_ARM), max_cost=max_cost, seed=seed)
                excesses.append(measure_overspending(study, cost_spread))
            description = f"the price ± {cost_spread:.0%}" if cost_spread else "the price"
            mean = sum(excesses) / runs
            click.echo(f"| {max_cost} | {description} | {mean:.2f} | {max(excesses):.2f} |")
            if max(excesses) > WORKER_COUNT:
                failures.append(f"max_cost={max_cost}: overspent by {max(excesses):.1f} trials")
    check_thresholds(failures)


if __name__ == "__main__":
    main()
