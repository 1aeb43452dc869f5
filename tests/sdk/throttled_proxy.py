"""A TCP proxy that limits the bandwidth in each direction."""

import socket
import threading
import time
from contextlib import contextmanager, suppress


@contextmanager
def run_throttled_proxy(target, bytes_per_second):
    """Yield the address of a proxy to `target`, and an event that freezes it while it is set."""
    host, _, port = target.rpartition(":")
    freeze_event = threading.Event()
    sockets = []

    def forward_data(source, destination):
        with suppress(OSError):
            while (data := source.recv(2**13)) and not freeze_event.is_set():
                destination.sendall(data)
                time.sleep(len(data) / bytes_per_second)

    def accept_connections():
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection((host, int(port)))
                sockets.extend(pair)
                for direction in (pair, pair[::-1]):
                    threading.Thread(target=forward_data, args=direction, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", freeze_event
        finally:
            for sock in [listener, *sockets]:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
                sock.close()
