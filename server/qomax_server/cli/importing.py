"""The `qomax import` command."""

import shlex
from pathlib import Path
from typing import Any

import click

from qomax_server.cli.common import (
    add_result_file_options,
    json_option,
    print_json,
    study_argument,
    with_client,
)
from qomax_server.formatting import escape_and_truncate, format_count
lazy import qomax
lazy from qomax_server.files.importer import RecordFile
lazy from qomax_server.files.io import prefix_errors_with_path
lazy from qomax_server.files.options import ResultFileOptions


@click.command("import")
@study_argument
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--task", help="The task to import, if the file has several.")
@click.option(
    "--into-arm", "arm", metavar="ARM", help="The arm of every row, for a file with no arm column."
)
@add_result_file_options
@json_option
@with_client
def import_results(
    client: qomax.Client,
    /,
    study_name: str,
    file: Path,
    task: str | None,
    as_json: bool,
    **file_options: Any,
) -> None:
    """Atomically import the results in FILE, which is CSV, JSON, Excel or Parquet.

    FILE can be an export of qomax, Optuna, MLflow, W&B or scikit-learn, or any table of arms and
    rewards. Imported results use no budget. A repeated import adds only the new rows.

    Imported results count for the best result. For results of another instance or data set, import
    them into a study of their own, and give that to `qomax create STUDY --prior OTHER`.
    """
    study = client.study(study_name)
    status = study.status()
    with prefix_errors_with_path(file):
        records = RecordFile(
            file,
            ResultFileOptions(**file_options),
            arms=status.arms,
            direction=status.direction,
            read_history=study.history,
            task=task,
        )
        imported_count = study.import_records(records)
    count_by_state = records.count_by_state
    counts = {
        "imported": imported_count,
        "skipped": count_by_state["completed"] + count_by_state["failed"] - imported_count,
        "completed": count_by_state["completed"],
        "failed": count_by_state["failed"],
        "omitted": count_by_state["unfinished"] + count_by_state["discarded"],
    }
    if any(arm.space for arm in status.arms.values()):
        counts["inside_space"] = records.space_coverage.inside_count
        counts["outside_space"] = records.space_coverage.outside_count
    if as_json:
        print_json(counts)
    else:
        _print_summary(study.status(), counts, records)


def _print_summary(status: qomax.Status, counts: dict[str, int], records: RecordFile) -> None:
    study_name = status.name
    suffix = f"; skipped {counts['skipped']:,} that it already has" if counts["skipped"] else ""
    click.echo(f"Imported {format_count(counts['imported'], 'result')} into {study_name}{suffix}")
    suffix = f", and {format_count(counts['omitted'], 'row')} without a result"
    click.echo(
        f"The file has {counts['completed']:,} completed and {counts['failed']:,} failed"
        + (suffix if counts["omitted"] else "")
    )
    if names := ", ".join(records.inferred_param_names):
        click.echo(f"These columns are taken as parameters: {escape_and_truncate(names, 400)}")
    coverage = records.space_coverage
    if row_count := coverage.inside_count + coverage.outside_count:
        click.echo(f"{coverage.inside_count:,} of {row_count:,} rows fit their arm's search space")
    if coverage.first_mismatch:
        click.echo(f"The sampler ignores the others. The first is {coverage.first_mismatch}")
    if counts["imported"]:
        if status.best:
            click.echo(f"The study {status.direction}s, so its best reward is {status.best.reward}")
        click.echo(
            "If these results are from another instance or data set, use "
            f"this study only as a prior: qomax create NEW ARM… --prior {shlex.quote(study_name)}"
        )
