"""Measure each policy's trials per second through the server, with 5 and with 1,000 arms.

Run from the repository root: python -m benchmarks.policies
"""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import click

from benchmarks import load, workloads
from benchmarks.workloads import BULK_SIZE
from qomax_server.policies import POLICIES
from tests.servers import Server

ARM_COUNTS = 5, 1000


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--policy", "policies", multiple=True, default=list(POLICIES))
@click.option("--seconds", default=2.0)
def main(policies: tuple[str, ...], seconds: float) -> None:
    """Run the bulk case first, so that the 32 workers use a policy with a long history."""
    modes = f"{BULK_SIZE:,} per call", "32 workers"
    headings = [
        f"{mode}, {arm_count:,} arms" for arm_count, mode in itertools.product(ARM_COUNTS, modes)
    ]
    click.echo(f"| policy | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    with (
        tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as directory,
        Server(directory) as server,
        server.create_client() as client,
    ):
        for policy in policies:
            rates = []
            for arm_count in ARM_COUNTS:
                name = f"{policy}-{arm_count}"
                client.create_study(
                    name, workloads.build_arm_names(arm_count), policy=policy, budget=10**7
                )
                bulk_worker = partial(workloads.run_bulk, server.address, name)
                optimize_worker = partial(workloads.run_optimize, server.address, name)
                bulk = load.measure_workers(bulk_worker, worker_count=1, seconds=seconds)
                parallel = load.measure_workers(optimize_worker, worker_count=32, seconds=seconds)
                rates += [bulk.rate * BULK_SIZE, parallel.rate]
            click.echo(f"| `{policy}` | {' | '.join(f'{rate:,.0f}' for rate in rates)} |")


if __name__ == "__main__":
    main()
