"""A TCP proxy that can drop a server's responses."""

import re
import socket
import threading
from contextlib import suppress

_DATA_FRAME_TYPE = 0
_TRIAL_ID_PATTERN = re.compile(rb"\d+-[0-9a-f]{12}")


class Proxy:
    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_dropping = False
        """While true, a response is dropped and its connection is closed."""
        self.dropped_trial_ids = []
        """The trial ids in the dropped responses."""

    def __enter__(self):
        _start_thread(self._accept_connections)
        return self

    def __exit__(self, *_):
        _shut_down_sockets(self._listener)
        self._listener.close()

    def _accept_connections(self):
        while True:
            _start_thread(self._forward_connection, self._listener.accept()[0])

    def _forward_connection(self, client):
        with client, socket.create_connection(self._target) as server:
            for sock in (client, server):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            request_thread = _start_thread(_forward_requests, client, server)
            try:
                self._forward_responses(server, client)
            finally:
                _shut_down_sockets(client, server)
                request_thread.join()

    def _forward_responses(self, server, client):
        """Forward whole HTTP/2 frames. Only DATA frames are dropped, not PING or SETTINGS."""
        with server.makefile("rb") as frames:
            while len(header := frames.read(9)) == 9:
                payload = frames.read(int.from_bytes(header[:3]))
                if self.is_dropping and header[3] == _DATA_FRAME_TYPE:
                    self.dropped_trial_ids += map(bytes.decode, _TRIAL_ID_PATTERN.findall(payload))
                    return
                client.sendall(header + payload)


def _forward_requests(client, server):
    try:
        while data := client.recv(2**16):
            server.sendall(data)
    finally:
        _shut_down_sockets(server)


def _shut_down_sockets(*sockets):
    for sock in sockets:
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)


def _start_thread(function, *args):
    def run_until_disconnect():
        with suppress(OSError):  # Either peer may disconnect at any time.
            function(*args)

    thread = threading.Thread(target=run_until_disconnect, daemon=True)
    thread.start()
    return thread
