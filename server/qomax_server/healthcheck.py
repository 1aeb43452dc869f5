"""Container health probe: exit with 0 if the local server is serving, and with 1 otherwise.

It sees the server's environment but not its flags, so it tries each transport in turn.
"""

import os
import ssl
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from qomax_server.config import Address
from qomax_server.service.health_socket import query_health_socket

_TIMEOUT_SECONDS = 5


def is_serving(listen: Address, http: Address | None) -> bool:
    if http:
        for use_tls in (False, True):
            with suppress(OSError, HTTPException):
                return _query_http(http, use_tls=use_tls)
    with suppress(OSError):
        return query_health_socket(listen.port, _TIMEOUT_SECONDS)
    return False


def _query_http(address: Address, *, use_tls: bool) -> bool:
    host = "localhost" if address.host in ("0.0.0.0", "::") else address.host
    connection = HTTPConnection(host, address.port, timeout=_TIMEOUT_SECONDS)
    if use_tls:
        # Verification is off: the certificate names the external host, and no secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        connection = HTTPSConnection(host, address.port, timeout=_TIMEOUT_SECONDS, context=context)
    with closing(connection):
        connection.request("GET", "/healthz")
        return connection.getresponse().status == 200


if __name__ == "__main__":
    listen_address = Address.parse(os.environ.get("QOMAX_LISTEN") or "127.0.0.1:50051")
    http_text = os.environ.get("QOMAX_HTTP") or "127.0.0.1:9464"
    http_address = None if http_text == "off" else Address.parse(http_text)
    sys.exit(not is_serving(listen_address, http_address))
