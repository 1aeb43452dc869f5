"""Run the code of the release that wrote schema version 1."""

import os
from pathlib import Path

from tests.servers import Server

RELEASE_COMMIT = "84b384c"


def build_release_env(checkout):
    """Return the variables that make Python import qomax from `checkout`."""
    directories = [str(Path(checkout).resolve() / name) for name in ("client", "server")]
    return {"PYTHONPATH": os.pathsep.join(directories)}


def create_release_server(checkout, directory, db):
    """Return a `Server` whose process, CLI and Python subprocesses all run the release."""
    return Server(directory, db=db, env=build_release_env(checkout))
