"""The temporary directory of a fault campaign or a failover measurement."""

import os
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import click


@contextmanager
def create_work_directory():
    """Yield a new directory. Delete it only on success, so that a failure leaves its logs."""
    directory = Path(tempfile.mkdtemp(prefix="qomax-faults-"))
    start_time = time.monotonic()
    click.echo(f"Working in {directory}")
    yield directory
    shutil.rmtree(directory)
    click.echo(f"Passed in {time.monotonic() - start_time:.0f} s on {os.process_cpu_count()} cores")
