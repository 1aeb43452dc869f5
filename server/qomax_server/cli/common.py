"""Options and JSON output that several commands share."""

import functools
import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, Concatenate, override

import click
lazy import msgspec

from qomax_server.cli.portability import decode_argument, require_unix
lazy import qomax
lazy from qomax_server.files.options import ResultFileOptions
lazy from qomax_server.files.search_space import format_space
lazy from qomax_server.local_server.launcher import local
lazy from qomax_server.store import is_file_path

_CLIENT_OPTION_NAMES = "address", "connect_seconds", "tls", "tls_ca", "client_cert", "client_key"
_PRIVATE_SERVER_RETRY_SECONDS = 30
"""Nothing restarts a private server, so a client must not retry for the default hour."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
study_argument = click.argument("study_name", metavar="STUDY")


def add_result_file_options[F: Callable[..., None]](command: F) -> F:
    """Add the options that `pop_result_file_options` reads to `command`."""
    options = [
        click.option(
            "--arm-column",
            default="arm",
            show_default=True,
            help="The column of arm names. A nested key is written like config.model.",
        ),
        click.option(
            "--reward-column", default="reward", show_default=True, help="The column of rewards."
        ),
        click.option(
            "--task-column", help="The column of task names.  [default: task, if present]"
        ),
        click.option(
            "--state-column",
            help="The column of trial states, or '' for none.  [default: state or status]",
        ),
        click.option(
            "--seconds-column", help="The column of durations.  [default: seconds or duration]"
        ),
        click.option(
            "--cost-column", help="The column of reported costs, or '' for none.  [default: cost]"
        ),
        click.option(
            "--wide",
            "wide_columns",
            metavar="A,B,…",
            callback=lambda context, option, text: tuple(filter(None, (text or "").split(","))),
            help="The columns of a table that has one column of rewards per arm.",
        ),
        click.option("--sheet", help="The Excel sheet, if several have results."),
        click.option(
            "--decimal",
            type=click.Choice([".", ","]),
            help="The decimal separator, if it is ambiguous.",
        ),
        click.option(
            "--encoding", default="utf-8", show_default=True, help="The file's text encoding."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def pop_result_file_options(options: dict[str, Any]) -> ResultFileOptions:
    """Remove the result file options from the keyword arguments of a command, and return them."""
    names = options.keys() & ResultFileOptions.__dataclass_fields__.keys()
    return ResultFileOptions(**{name: options.pop(name) for name in names})


def with_client[**P](
    command: Callable[Concatenate[qomax.Client, P], None], *, creates_database: bool = False
) -> Callable[..., None]:
    """Add the connection options to `command`, and pass it a client as its first argument.

    The file of `--db` must exist, unless `creates_database` is set.
    """

    @click.option(
        "--address",
        metavar="HOST:PORT",
        help="The server address, or a comma-separated list.  "
        "[default: QOMAX_ADDRESS, or 127.0.0.1:50051]",
    )
    # There is no `envvar`: QOMAX_DB names the database of the shared server.
    @click.option(
        "--db",
        metavar="FILE",
        help="Start a private server on this SQLite file, for the duration of the command.",
    )
    @click.option(
        "--connect-seconds",
        envvar="QOMAX_CONNECT_SECONDS",
        type=click.FloatRange(min=0),
        default=5,
        show_default=True,
        help="The timeout for the server's first response.",
    )
    @click.option("--tls", is_flag=True, default=None, help="Use TLS, with the system's CAs.")
    @click.option("--tls-ca", metavar="FILE", help="Use TLS, with this CA certificate.")
    @click.option("--client-cert", metavar="FILE", help="The client certificate for mutual TLS.")
    @click.option("--client-key", metavar="FILE", help="The private key of --client-cert.")
    @functools.wraps(command)
    def invoke_with_client(*args: P.args, **kwargs: P.kwargs) -> None:
        client_options: dict[str, Any] = {name: kwargs.pop(name) for name in _CLIENT_OPTION_NAMES}
        db: Any = kwargs.pop("db")
        kwargs.update({name: decode_argument(value) for name, value in kwargs.items()})
        if db is None:
            client = qomax.Client(**client_options)
        else:
            client = _start_private_server(db, client_options, creates_database=creates_database)
        with client:
            command(client, *args, **kwargs)

    return invoke_with_client


def with_creating_client[**P](
    command: Callable[Concatenate[qomax.Client, P], None],
) -> Callable[..., None]:
    """Apply `with_client` to a command that can create a study, and so a new `--db` file."""
    return with_client(command, creates_database=True)


def _start_private_server(
    db: str, options: dict[str, Any], *, creates_database: bool
) -> qomax.Client:
    require_unix("--db")
    connect_seconds = options.pop("connect_seconds")
    if names := [name for name, value in options.items() if value]:
        raise click.UsageError(
            f"--db starts a private server, so omit --{names[0].replace('_', '-')}"
        )
    if not is_file_path(db):
        # The value is omitted, because a PostgreSQL URL may contain a password.
        raise click.UsageError("--db must be a SQLite file; for PostgreSQL, use `qomax serve`")
    path = Path(db).expanduser()
    if not (creates_database or path.exists()):
        raise click.ClickException(f"there is no database {db}")
    require_parent_directory(path)
    return local(path, connect_seconds=connect_seconds, retry_seconds=_PRIVATE_SERVER_RETRY_SECONDS)


class JSONObject(click.ParamType[dict[str, Any]]):
    """The type of a parameter whose value is a JSON object."""

    name = "json"

    @override
    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> dict[str, Any]:
        try:
            parsed = json.loads(decode_argument(value))
        except ValueError as error:
            self.fail(f"{value!r:.60} is not valid JSON: {error}", param, ctx)
        if not isinstance(parsed, dict):
            self.fail(f'{value!r:.60} is not a JSON object, such as {{"depth": 3}}', param, ctx)
        return parsed


def require_parent_directory(path: Path) -> None:
    """Raise `ClickException` unless the directory that would contain `path` exists."""
    if not path.parent.is_dir():
        raise click.ClickException(f"the directory {path.parent} does not exist")


def convert_status_to_dict(status: qomax.Status) -> dict[str, Any]:
    """Convert `status` for JSON output: the best record as an object, and spaces in file form."""
    return vars(status) | {
        "best": status.best._asdict() if status.best else None,
        "arms": {
            name: vars(arm) | {"space": format_space(arm.space)}
            for name, arm in status.arms.items()
        },
    }


def format_local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def print_json(value: object) -> None:
    """Print `value` as indented JSON, with NaN and infinity as null and surrogates escaped."""
    value = json.loads(json.dumps(msgspec.to_builtins(value)), parse_constant=lambda _: None)
    click.echo(json.dumps(value, indent=2, ensure_ascii=False).encode(errors="backslashreplace"))
