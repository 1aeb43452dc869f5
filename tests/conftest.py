import os

import pytest

from tests.postgres import Postgres, find_postgres_directory
from tests.servers import Server

# As in the server. NumPy reads it on import, and its idle threads would spin during each model fit.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _clear_qomax_environment():
    for key in [key for key in os.environ if key.startswith("QOMAX_")]:
        del os.environ[key]


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """A server for tests that neither stop it nor read other tests' studies."""
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def postgres(require_program):
    """A real PostgreSQL, for tests that do not stop it."""
    require_program(find_postgres_directory(), "PostgreSQL")
    with Postgres() as postgres_server:
        yield postgres_server


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return str(tmp_path / "qomax.db")
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def client(shared_server):
    with shared_server.create_client() as client:
        yield client


@pytest.fixture
def study_name():
    """Return a unique name for a study on the shared server."""
    return f"study-{os.urandom(6).hex()}"


@pytest.fixture(scope="session")
def require_program():
    """Return a check that skips the test if a program is missing, or fails it in CI."""

    def check_installed(path, program):
        if not path:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
        return path

    return check_installed
