"""Validated client settings."""

import os
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from qomax.errors import InvalidArgument

type FilePath = str | os.PathLike[str]

_FALSE_VALUES = frozenset({"", "0", "false", "no", "off"})


@dataclass(frozen=True, kw_only=True, repr=False)
class TlsCredentials:
    """PEM file contents. Paths would not be valid after unpickling on another machine."""

    root_certificates: bytes | None
    certificate_chain: bytes | None
    private_key: bytes | None


@dataclass(frozen=True, kw_only=True)
class ClientConfig:
    """The arguments of `Client`, with the environment's defaults applied."""

    address: str
    token: str = field(repr=False)
    tls: TlsCredentials | None
    lease_seconds: float
    connect_seconds: float
    retry_seconds: float
    worker: str | None

    def __post_init__(self) -> None:
        if not all(self.addresses) or self.address.startswith(("http://", "https://")):
            raise InvalidArgument(f"address: {self.address!r} is not HOST:PORT")
        if not (self.token.isascii() and self.token.isprintable()):
            raise InvalidArgument("token: must be printable ASCII")
        if not self.lease_seconds > 0:
            raise InvalidArgument(f"lease_seconds: must be above 0, not {self.lease_seconds}")

    @property
    def addresses(self) -> list[str]:
        return [address.strip() for address in self.address.split(",")]


def load_tls_credentials(
    *,
    tls: bool | None,
    tls_ca: FilePath | None,
    client_cert: FilePath | None,
    client_key: FilePath | None,
) -> TlsCredentials | None:
    """Read the files named by the arguments or the environment. Return None if TLS is disabled."""
    if tls is False:
        return None
    root_certificates = _read_pem_file("tls_ca", tls_ca)
    certificate_chain = _read_pem_file("client_cert", client_cert)
    private_key = _read_pem_file("client_key", client_key)
    if bool(certificate_chain) != bool(private_key):
        missing_name = "client_key" if certificate_chain else "client_cert"
        raise InvalidArgument(
            f"client_cert and client_key: set both or neither; {missing_name} is missing"
        )
    is_requested = tls or os.environ.get("QOMAX_TLS", "").lower() not in _FALSE_VALUES
    if not (is_requested or root_certificates or certificate_chain):
        return None
    return TlsCredentials(
        root_certificates=root_certificates,
        certificate_chain=certificate_chain,
        private_key=private_key,
    )


def load_system_certificates() -> bytes | None:
    """Return the system's CAs as PEM text. If there are none, return None to use gRPC's own."""
    context = ssl.create_default_context()
    paths = [Path(os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", os.devnull))]
    if directory := ssl.get_default_verify_paths().capath:
        paths += Path(directory).glob("????????.[0-9]")  # OpenSSL loads these only on demand.
    for path in paths:
        with suppress(OSError):
            context.load_verify_locations(path)
    certificates = context.get_ca_certs(binary_form=True)
    return "".join(map(ssl.DER_cert_to_PEM_cert, certificates)).encode() or None


def _read_pem_file(argument_name: str, path: FilePath | None) -> bytes | None:
    if not (path := path or os.environ.get(f"QOMAX_{argument_name.upper()}")):
        return None
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        # Omit `path` from the message: the caller may have passed the private key itself.
        raise InvalidArgument(f"{argument_name}: cannot read the file: {error.strerror}") from None
    if b"-----BEGIN" not in content:
        raise InvalidArgument(f"{argument_name}: {path} is not a PEM file")
    return content
