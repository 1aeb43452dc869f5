"""Check that 32 workers change qomax-sda's mean best-arm share by at most 0.02, at T = 10,000.

Exits with 1 if the change is larger.
"""

import sys
from statistics import fmean

import click

from qomax_server.lab import PAPER_PROBLEMS, simulate

MAX_SHARE_CHANGE = 0.02


def measure_shares(*, worker_count: int, run_count: int, jobs: int | None) -> dict[str, float]:
    """Return the best-arm share by problem, and their mean under the key `mean`."""
    results = simulate(
        problems=list(PAPER_PROBLEMS),
        policies=["qomax-sda"],
        horizons=[10_000],
        runs=run_count,
        workers=worker_count,
        jobs=jobs,
        progress=True,
    )
    shares = {result.problem: result.best_arm_share for result in results}
    return shares | {"mean": fmean(shares.values())}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--runs", "run_count", default=200)
@click.option("--jobs", type=int, help="The number of processes.  [default: one per core]")
def main(run_count: int, jobs: int | None) -> None:
    sequential_shares = measure_shares(worker_count=1, run_count=run_count, jobs=jobs)
    parallel_shares = measure_shares(worker_count=32, run_count=run_count, jobs=jobs)
    click.echo(f"{'problem':8} {'1 worker':>9} {'32 workers':>11} {'change':>8}")
    for name, sequential_share in sequential_shares.items():
        change = parallel_shares[name] - sequential_share
        click.echo(f"{name:8} {sequential_share:9.4f} {parallel_shares[name]:11.4f} {change:+8.4f}")
    mean_change = parallel_shares["mean"] - sequential_shares["mean"]
    if abs(mean_change) > MAX_SHARE_CHANGE:
        sys.exit(f"The mean change of {mean_change:+.4f} exceeds the limit of {MAX_SHARE_CHANGE}.")


if __name__ == "__main__":
    main()
