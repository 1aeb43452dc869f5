"""Compare each policy's best-arm share with the result of the paper's reference implementation.

paper_shares.csv has the results of the code that Baudry, Russac and Kaufmann published with
"Efficient Algorithms for Extreme Bandits" (AISTATS 2022). `se` is their standard error.
Exits with 1 if any row is outside its tolerance.
"""

import csv
import sys
from pathlib import Path

import click

from qomax_server.lab import PAPER_PROBLEMS, simulate

# The reference interpolates between order statistics, whereas qomax selects one of them.
BASE_TOLERANCE = 0.03


@click.command(help=__doc__)
@click.argument("problems", nargs=-1, type=click.Choice(list(PAPER_PROBLEMS)))
@click.option("--jobs", type=int, help="The number of processes.  [default: one per core]")
def main(problems: tuple[str, ...], jobs: int | None) -> None:
    with Path(__file__).with_suffix(".csv").open(newline="") as file:
        rows = [
            row for row in csv.DictReader(file) if row["problem"] in (problems or PAPER_PROBLEMS)
        ]
    click.echo(f"{'problem':8} {'policy':17} {'T':>6} {'authors':>8} {'qomax':>7} {'limit':>6}")
    match_count = 0
    for row in rows:
        # The tolerance covers only the reference's sampling error, so use twice as many runs.
        [result] = simulate(
            problems=[row["problem"]],
            policies=[row["policy"]],
            horizons=[int(row["horizon"])],
            runs=2 * int(row["runs"]),
            jobs=jobs,
        )
        expected_share = float(row["best_arm_share"])
        tolerance = BASE_TOLERANCE + 3 * float(row["se"])
        is_match = abs(result.best_arm_share - expected_share) <= tolerance
        match_count += is_match
        click.echo(
            f"{result.problem:8} {result.policy:17} {result.horizon:6} {expected_share:8.3f} "
            f"{result.best_arm_share:7.3f} {tolerance:6.3f} {'ok' if is_match else 'MISSED'}"
        )
    click.echo(f"{match_count} of {len(rows)} rows match.")
    if match_count < len(rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
