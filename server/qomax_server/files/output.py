"""Atomic file output. A path that ends in `.gz` uses gzip."""

import gzip
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from qomax_server.writeback import sync_periodically


@contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open a writer that replaces `path` only if the block raises no exception."""
    with _open_atomically(path) as file:
        if path.suffix.lower() == ".gz":
            with gzip.GzipFile(path.name, "wb", compresslevel=6, fileobj=file) as compressed:
                yield cast(IO[bytes], compressed)
        else:
            yield file


@contextmanager
def _open_atomically(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    temporary_path = path.with_name(f".qomax-{os.urandom(6).hex()}")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                temporary_path.chmod(path.stat().st_mode)
            with sync_periodically(lambda: os.fsync(file)):
                yield file
                file.flush()
        temporary_path.replace(path)
    except OSError as error:
        if error.filename == str(temporary_path):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
