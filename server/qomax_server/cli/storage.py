"""Commands that access the database directly, without a server."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
lazy import asyncio

import click

from qomax_server.cli.common import require_parent_directory
from qomax_server.cli.portability import require_unix
from qomax_server.cli.termination import exit_on_termination
lazy from qomax_server.store import StoreError, is_file_path, open_store, studies
lazy from qomax_server.store.backup import back_up_database, copy_study
lazy from qomax_server.store.copy_source import open_copy_source

_db_option = click.option(
    "--db", envvar="QOMAX_DB", default="qomax.db", show_default=True, help="The SQLite file."
)


@click.command("backup")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@_db_option
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
def create_backup(file: Path, db: str, force: bool) -> None:
    """Write a consistent copy of the SQLite database to FILE. The server can keep running."""
    require_unix("`qomax backup`")
    if file.exists() and not force:
        raise click.ClickException(f"{file} exists; give --force to replace it")
    require_parent_directory(file)
    exit_on_termination()
    try:
        back_up_database(_resolve_sqlite_path(db), file)
    except StoreError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Backed up {db} to {file}")


@click.command("copy")
@click.argument("study_names", metavar="[STUDY]...", nargs=-1)
@_db_option
@click.option(
    "--to",
    "target_url",
    required=True,
    metavar="URL",
    help="The target: a postgresql:// URL, or another SQLite file.",
)
def copy_studies(study_names: tuple[str, ...], db: str, target_url: str) -> None:
    """Copy studies, by default all, from a SQLite file whose server is stopped.

    Like `serve`, this migrates the target's schema. The source keeps its own.
    """
    require_unix("`qomax copy`")
    exit_on_termination()
    try:
        asyncio.run(_copy_between_stores(_resolve_sqlite_path(db), target_url, study_names))
    except StoreError as error:
        raise click.ClickException(str(error)) from None


async def _copy_between_stores(
    source_path: Path, target_url: str, study_names: Sequence[str]
) -> None:
    async with AsyncExitStack() as stack:
        source = await stack.enter_async_context(open_copy_source(source_path))
        target = await open_store(target_url)
        stack.push_async_callback(target.close)
        async with source.open_reader() as connection:
            study_names = study_names or await studies.list_study_names_by_activity(connection)
        for study_name in study_names:
            await copy_study(source, target, study_name)
            click.echo(f"Copied {study_name}")


def _resolve_sqlite_path(db: str) -> Path:
    if not is_file_path(db):
        # The value is omitted, because a PostgreSQL URL may contain a password.
        raise click.ClickException("--db must be a SQLite file; for PostgreSQL, use pg_dump")
    if not (path := Path(db).expanduser()).is_file():
        raise click.ClickException(f"there is no database {db}; give the server's file with --db")
    return path
