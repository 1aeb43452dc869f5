"""A DNS server on loopback that resolves every name to the same addresses."""

import socket
import socketserver
import struct
import threading
from contextlib import contextmanager

_TYPE_A = b"\0\1"


@contextmanager
def serve_dns(replicas):
    """Yield a `dns://` address that resolves to all `replicas`, which must use the same port."""
    hosts, ports = zip(*(replica.address.split(":") for replica in replicas), strict=True)
    [port] = set(ports)

    def handle_query(request, client_address, _):
        query, udp_socket = request
        question = query[12 : query.index(0, 12) + 5]
        answers = hosts if question[-4:-2] == _TYPE_A else []
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(answers), 0, 0)
        # Each record points to the question's name, and has type A, class IN and a TTL of 1 s.
        records = [
            struct.pack("!3HIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(host) for host in answers
        ]
        udp_socket.sendto(b"".join([header, question, *records]), client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), handle_query) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"dns://127.0.0.1:{server.server_address[1]}/qomax.test:{port}"
        finally:
            server.shutdown()
