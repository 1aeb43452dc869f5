"""The `qomax serve` command. Its parameter names define the `QOMAX_*` environment variables."""

import logging
import os
from pathlib import Path
from typing import Any

import click
lazy import uvloop

from qomax_server.auth import TokenSet
from qomax_server.cli.portability import require_unix
from qomax_server.config import DEFAULT_MAX_WAITING, Address, ServerConfig, TlsConfig
from qomax_server.errors import StartupError
lazy from qomax_server.service import server

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _parse_optional_address(text: str) -> Address | None:
    return None if text == "off" else Address.parse(text)


@click.command("serve", context_settings={"auto_envvar_prefix": "QOMAX", "show_default": True})
@click.option(
    "--listen",
    type=Address.parse,
    default="127.0.0.1:50051",
    metavar="HOST:PORT",
    help="The gRPC listen address.",
    show_envvar=True,
)
@click.option(
    "--http",
    type=_parse_optional_address,
    default="127.0.0.1:9464",
    metavar="HOST:PORT|off",
    help="The listen address of the status page and metrics.",
    show_envvar=True,
)
@click.option(
    "--db",
    default="qomax.db",
    help="A SQLite file, :memory:, or a postgresql:// URL.",
    show_envvar=True,
)
@click.option(
    "--no-auth", is_flag=True, help="Accept remote clients without a token.", show_envvar=True
)
@click.option(
    "--tls-cert", type=_EXISTING_FILE, help="Serve both ports over TLS.", show_envvar=True
)
@click.option(
    "--tls-key", type=_EXISTING_FILE, help="The private key of --tls-cert.", show_envvar=True
)
@click.option(
    "--tls-client-ca",
    type=_EXISTING_FILE,
    help="Require client certificates signed by this CA.",
    show_envvar=True,
)
@click.option(
    "--max-waiting",
    type=click.IntRange(min=1),
    default=DEFAULT_MAX_WAITING,
    help="Reject requests while this many are in progress.",
    show_envvar=True,
)
@click.option(
    "--log-level",
    type=click.Choice(["info", "warning", "error"], case_sensitive=False),
    default="info",
    show_envvar=True,
)
def run_server(
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_client_ca: Path | None,
    log_level: str,
    **settings: Any,
) -> None:
    """Run the server. If QOMAX_TOKEN is set, clients must send it or QOMAX_SECOND_TOKEN."""
    require_unix("`qomax serve`")
    tls = TlsConfig(tls_cert, tls_key, tls_client_ca) if tls_cert and tls_key else None
    if not tls and (tls_cert or tls_key or tls_client_ca):
        raise click.UsageError("TLS requires both --tls-cert and --tls-key")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("qomax").setLevel(log_level.upper())
    try:
        tokens = TokenSet(os.environ.get("QOMAX_TOKEN"), os.environ.get("QOMAX_SECOND_TOKEN"))
        uvloop.run(server.serve(ServerConfig(tokens=tokens, tls=tls, **settings)))
    except StartupError as error:
        raise click.ClickException(str(error)) from None
