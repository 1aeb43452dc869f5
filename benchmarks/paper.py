"""Plot the paper's figure for each of its problems, and the stored value count against T."""

from pathlib import Path

import click
import msgspec

from qomax_server.lab import PAPER_PROBLEMS, plots, simulate
from qomax_server.policies import POLICIES

HORIZONS = 1000, 2500, 5000, 10_000, 20_000, 50_000

# The paper reports the first two. Under heavy tails, proxy regret requires thousands of runs.
MEASURES = "proxy_regret", "best_arm_share", "lost_hits"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("problems", nargs=-1, type=click.Choice(list(PAPER_PROBLEMS)))
@click.option("--runs", default=100, help="The paper uses 10,000.")
@click.option("--jobs", type=int, help="The number of processes.  [default: one per core]")
@click.option(
    "--out",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="dist/paper",
)
def main(problems: tuple[str, ...], runs: int, jobs: int | None, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    policies = [*POLICIES, "qomax-sda:q=0.9"]
    for problem in problems or PAPER_PROBLEMS:
        results = simulate([problem], policies, HORIZONS, runs, jobs=jobs, progress=True)
        (output_directory / f"{problem}.json").write_bytes(msgspec.json.encode(results))
        plots.create_figure(results, MEASURES).savefig(output_directory / f"{problem}.png")
        click.echo(output_directory / f"{problem}.png")

    horizons = [10**power for power in range(2, 7)]
    results = simulate(["paper-1"], list(POLICIES), horizons, 3, jobs=jobs, progress=True)
    (output_directory / "memory.json").write_bytes(msgspec.json.encode(results))
    figure = plots.create_figure(results, ["stored_values"])
    figure.axes[0].set_yscale("log")
    figure.savefig(output_directory / "memory.png")
    click.echo(output_directory / "memory.png")


if __name__ == "__main__":
    main()
