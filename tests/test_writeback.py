"""Gradual syncing of large files."""

import errno

import pytest

from qomax_server.writeback import sync_periodically
from tests.servers import wait_until


def test_a_write_error_that_only_a_background_sync_sees_is_raised():
    errors = [OSError(errno.EIO, "Input/output error")]

    def sync_file():
        if errors:
            raise errors.pop()

    with pytest.raises(OSError, match="Input/output"), sync_periodically(sync_file):
        wait_until(lambda: not errors)
