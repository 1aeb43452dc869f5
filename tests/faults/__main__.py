"""Run the fault campaign: `python -m tests.faults`."""

import click

from tests.faults.campaign import run_campaign
from tests.faults.checker import find_violations
from tests.faults.clusters import CLUSTERS
from tests.faults.work_directory import create_work_directory


@click.command(context_settings={"show_default": True})
@click.option("--store", "stores", type=click.Choice(CLUSTERS), multiple=True, default=[*CLUSTERS])
@click.option("--faults", "min_fault_count", default=200, help="The minimum count per store.")
@click.option("--trials", "min_trial_count", default=100_000, help="The minimum count per store.")
@click.option("--seed", default=0, help="Seeds the order of the faults, and the rewards.")
def main(stores, **options):
    """Inject faults into local servers, and check that no result is lost or duplicated."""
    for store in stores:
        with create_work_directory() as directory:
            fault_counts, trace = run_campaign(store, directory, **options)
            violations = find_violations(trace)
            click.echo(f"{store}: {fault_counts.total()} faults")
            for name, count in sorted(fault_counts.items()):
                click.echo(f"  {count:4} {name}")
            click.echo(
                f"{trace.status.spent:,} results, "
                f"{sum(arm.expired for arm in trace.status.arms.values()):,} expiries, "
                f"{sum(event.kind == 'outage' for event in trace.events):,} outages, "
                f"{len(trace.commits):,} commits, "
                f"{len({snapshot.sequence for snapshot in trace.snapshots})} "
                f"live policies compared, {len(violations)} violations"
            )
            if violations:
                raise click.ClickException("\n".join(violations[:20]))


if __name__ == "__main__":
    main()
