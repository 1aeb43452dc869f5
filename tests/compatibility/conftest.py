import io
import shutil
import subprocess
import tarfile

import pytest

from tests.compatibility.release import RELEASE_COMMIT
from tests.servers import ROOT


@pytest.fixture(scope="session")
def release_checkout(require_program, tmp_path_factory):
    """The release's source, extracted from the repository's history."""
    git = require_program(shutil.which("git"), "git")
    command = [git, "-C", ROOT, "archive", RELEASE_COMMIT, "client", "server"]
    archive = subprocess.run(command, capture_output=True)
    require_program(archive.returncode == 0, f"A git clone that has commit {RELEASE_COMMIT}")
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory)
    return directory
