"""The `qomax export` command."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import click

from qomax_server.cli.common import require_parent_directory, study_argument, with_client
from qomax_server.cli.termination import exit_on_termination
lazy import qomax
lazy from qomax._history import prefetch_pages
lazy from qomax_server.files.export_columns import TRIAL_SCHEMA, Columns, Schema, build_columns
lazy from qomax_server.files.exporter import write_csv, write_json_lines
lazy from qomax_server.files.flat_columns import flatten_pages
lazy from qomax_server.files.io import get_file_format
lazy from qomax_server.files.output import open_output
lazy from qomax_server.files.parquet_writer import write_parquet

type _Writer = Callable[[Schema, Iterable[Columns], IO[bytes]], None]

_FORMATS = "csv", "jsonl", "parquet", "html"
_FORMAT_BY_ALIAS = frozendict(ndjson="jsonl", htm="html")
_THREAD_SWITCH_SECONDS = 1e-4


@click.command("export")
@study_argument
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@click.option(
    "--format", "file_format", type=click.Choice(_FORMATS), help="[default: from FILE's extension]"
)
@click.option(
    "--flat", "is_flat", is_flag=True, help="Add a column per parameter and scalar metadata key."
)
@with_client
def export_trials(
    client: qomax.Client, study_name: str, file: Path, file_format: str | None, is_flat: bool
) -> None:
    """Write every trial to a .csv, .jsonl or .parquet FILE, or a report to an .html FILE.

    A further extension .gz compresses a text format. `-` is standard output.
    """
    is_stdout = str(file) == "-"
    file_format = file_format or ("csv" if is_stdout else _infer_format(file))
    if is_flat and file_format == "html":
        raise click.UsageError("--flat is for .csv, .jsonl and .parquet, not for an HTML report")
    if file_format == "parquet" and file.suffix.lower() == ".gz":
        raise click.UsageError(f"Parquet is already compressed, so omit .gz from {file}")
    require_parent_directory(file)
    study = client.study(study_name)
    exit_on_termination()
    with nullcontext(sys.stdout.buffer) if is_stdout else open_output(file) as stream:
        if file_format == "html":
            stream.write(study.render_report().encode())
            content = "a report"
        else:
            content = f"{_write_trials(study, _get_writer(file_format), is_flat, stream):,} trials"
        stream.flush()
    if not is_stdout:
        click.echo(f"Exported {content} to {file}")


def _infer_format(file: Path) -> str:
    extension = get_file_format(file)
    if (file_format := _FORMAT_BY_ALIAS.get(extension, extension)) not in _FORMATS:
        raise click.UsageError(
            f"cannot infer the format of {file}; use the extension .csv, .jsonl, .parquet or "
            ".html, or give --format. Spreadsheets open .csv"
        )
    return file_format


def _get_writer(file_format: str) -> _Writer:
    if file_format != "parquet":
        return write_csv if file_format == "csv" else write_json_lines
    try:
        return write_parquet
    except ModuleNotFoundError:
        raise click.ClickException(
            "Parquet requires pyarrow: run `pip install pyarrow`, or use the `tables` extra"
        ) from None


def _write_trials(study: qomax.Study, write: _Writer, is_flat: bool, stream: IO[bytes]) -> int:
    """Write every trial, and return the trial count."""
    # By default, the prefetching thread would get the GIL only after a page has been written.
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    direction = study.status().direction
    trial_count = 0

    def generate_pages() -> Iterator[Columns]:
        nonlocal trial_count
        for page in prefetch_pages(study):
            trial_count += len(page.trials)
            yield build_columns(page, direction)

    pages = generate_pages()
    with flatten_pages(pages) if is_flat else nullcontext((TRIAL_SCHEMA, pages)) as table:
        write(*table, stream)
    return trial_count
