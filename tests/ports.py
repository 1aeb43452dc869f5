"""Reserve TCP ports for servers that bind them later, or again after a restart."""

import fcntl
import os
import socket
import tempfile
from pathlib import Path

# Below the ephemeral range, so that no outgoing connection takes one.
# The start is random, because the runs of another user have another lock file.
_candidate_ports = iter(range(10_000 + int.from_bytes(os.urandom(2)) % 10_000, 30_000))
# A lock on byte N of this file reserves port N against other processes, until its owner exits.
_lock_descriptor = os.open(
    Path(tempfile.gettempdir()) / f"qomax-test-ports-{os.getuid()}.lock", os.O_CREAT | os.O_WRONLY
)


def reserve_port():
    """Return a free port that no other call returns while this process runs."""
    for port in _candidate_ports:
        with socket.socket() as probe:
            try:
                fcntl.lockf(_lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise RuntimeError("every candidate port is reserved or in use")
