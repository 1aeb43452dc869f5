"""Report health on an abstract Unix socket, which only Linux has.

Only processes in the same network namespace can connect, such as a container's health check. It
works when the HTTP port is off and the gRPC port requires a client certificate.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing

_SERVING = b"SERVING"
_NOT_SERVING = b"NOT_SERVING"


@asynccontextmanager
async def serve_health_socket(
    grpc_port: int, is_serving: Callable[[], bool]
) -> AsyncIterator[None]:
    def write_status(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(_SERVING if is_serving() else _NOT_SERVING)
        writer.close()

    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(_format_address(grpc_port))
        except OSError:  # This is not Linux, or a server on another IP address has the same port.
            pass
        else:
            with closing(await asyncio.start_unix_server(write_status, sock=listener)):
                yield
            return
    yield


def query_health_socket(grpc_port: int, timeout_seconds: float) -> bool:
    """Return whether the server on `grpc_port` is serving. Raise `OSError` without a response."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_seconds)
        connection.connect(_format_address(grpc_port))
        return connection.recv(len(_NOT_SERVING)) == _SERVING


def _format_address(grpc_port: int) -> str:
    return f"\0qomax-health-{grpc_port}"
