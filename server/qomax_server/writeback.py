"""Write a large file to disk gradually."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_INTERVAL_SECONDS = 0.05


@contextmanager
def sync_periodically(sync_file: Callable[[], None]) -> Iterator[None]:
    """Call `sync_file` repeatedly during the block, and once after it.

    One fsync of a large file would delay the commits of a server on the same disk.
    """
    stop_event = threading.Event()

    def run_loop() -> None:
        while not stop_event.wait(_INTERVAL_SECONDS):
            sync_file()

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_loop)
        try:
            yield
        finally:
            stop_event.set()
    future.result()  # The kernel reports a write error to only one fsync.
    sync_file()
