"""Measure each policy's CPU time on paper-1 at T = 50,000, including reward sampling."""

import time

import click

from qomax_server.lab import simulate
from qomax_server.policies import POLICIES

HORIZON = 50_000
PAPER_RUN_COUNT = 10_000


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("policies", nargs=-1)
@click.option("--runs", default=100, help=f"The paper uses {PAPER_RUN_COUNT:,}.")
def main(policies: tuple[str, ...], runs: int) -> None:
    click.echo(
        f"{'policy':17} {'µs per pull':>12} {f'CPU minutes per {PAPER_RUN_COUNT:,} runs':>28}"
    )
    for policy in policies or POLICIES:
        start_time = time.process_time()
        simulate(["paper-1"], [policy], [HORIZON], runs, jobs=1)
        run_seconds = (time.process_time() - start_time) / runs
        pull_microseconds = run_seconds / HORIZON * 1e6
        total_minutes = run_seconds * PAPER_RUN_COUNT / 60
        click.echo(f"{policy:17} {pull_microseconds:12.2f} {total_minutes:28.1f}")


if __name__ == "__main__":
    main()
