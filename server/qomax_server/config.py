"""Server configuration: listen addresses, TLS and authentication."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self
lazy import ssl

from qomax_server.auth import TokenSet
from qomax_server.errors import StartupError

DEFAULT_MAX_WAITING = 2000


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 2**16):
            raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:50051 or [::]:50051")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class TlsConfig:
    cert: Path
    key: Path
    client_ca: Path | None = None

    def create_ssl_context(self) -> ssl.SSLContext:
        """Create the HTTP port's context. Client certificates are optional, for health checks."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password="")
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
                context.verify_mode = ssl.CERT_OPTIONAL
        except OSError as error:
            raise StartupError(
                f"TLS needs PEM files, with the certificate's own unencrypted key: {error}"
            ) from None
        return context


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    listen: Address
    http: Address | None
    db: str = field(repr=False)
    tokens: TokenSet = field(repr=False)
    no_auth: bool = False
    tls: TlsConfig | None = None
    max_waiting: int = DEFAULT_MAX_WAITING

    def __post_init__(self) -> None:
        if self.tls:
            self.tls.create_ssl_context()  # Validates the files: gRPC's own error omits the cause.
        for address in (self.listen, self.http):
            if address and not (is_loopback(address.host) or self.tokens or self.no_auth):
                raise StartupError(
                    f"other machines can reach {address}: set QOMAX_TOKEN, or pass --no-auth"
                )
