"""A private PostgreSQL server for tests, in a temporary directory."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.ports import reserve_port
from tests.servers import wait_until

PASSWORD = "hunter-of-tails"

_NOBODY = 65534
_AS_NOBODY = "setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"
_PGBOUNCER = """
[databases]
* = host=127.0.0.1 port={target}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
"""


def find_postgres_directory():
    """Return the directory of `initdb`, or None. Debian does not put it on the PATH."""
    candidates = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    return next((Path(path).resolve().parent for path in reversed(candidates) if path), None)


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")


class Postgres:
    def __init__(self):
        self.port = reserve_port()
        self._directory = Path(tempfile.mkdtemp(prefix="qomax-postgres-"))
        # PostgreSQL cannot run as root. Popen's `user` forks, which is unsafe with gRPC threads.
        self._as_user = _AS_NOBODY if os.geteuid() == 0 else ()

    def __enter__(self):
        (self._directory / "password").write_text(PASSWORD)
        if self._as_user:
            os.chown(self._directory, _NOBODY, _NOBODY)
        options = "--username=qomax --pwfile=password --auth=scram-sha-256 --encoding=UTF8"
        self._run_program("initdb", "--locale=C", "--no-sync", *options.split())
        self.start()
        return self

    def __exit__(self, *_):
        if self.list_processes():
            self.stop()
        shutil.rmtree(self._directory)

    @property
    def log(self):
        return (self._directory / "log").read_text()

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k ''"
        self._run_program("pg_ctl", "start", "--log=log", "-o", options)

    def stop(self, mode="immediate"):
        """Stop the server. The default mode simulates a crash."""
        self._run_program("pg_ctl", "stop", f"--mode={mode}")

    def get_url(self, database="postgres"):
        return f"postgresql://qomax:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        name = f"db_{os.urandom(6).hex()}"
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def list_processes(self):
        """Return the postmaster and its children, or an empty list after shutdown."""
        with suppress(FileNotFoundError, psutil.NoSuchProcess):
            pid = int((self._directory / "data" / "postmaster.pid").read_text().split()[0])
            return [postmaster := psutil.Process(pid), *postmaster.children()]
        return []

    def limit_file_size(self, size):
        for process in self.list_processes():
            # Run as the process's user, which needs no privilege. The process may have exited.
            command = [*self._as_user, "prlimit", f"--pid={process.pid}", f"--fsize={size}:"]
            subprocess.run(command, capture_output=True)

    @contextmanager
    def start_pgbouncer(self, url):
        """Yield the URL of the same database through PgBouncer, in transaction mode."""
        port = reserve_port()
        config_path = self._directory / "pgbouncer.ini"
        (self._directory / "users").write_text(f'"qomax" "{PASSWORD}"')
        config_path.write_text(_PGBOUNCER.format(target=self.port, port=port))
        command = [*self._as_user, find_pgbouncer(), "--quiet", config_path]
        with subprocess.Popen(command, cwd=self._directory) as process:
            try:
                probe = [
                    find_postgres_directory() / "pg_isready",
                    "--quiet",
                    "-h",
                    "127.0.0.1",
                    "-p",
                    str(port),
                ]
                wait_until(lambda: subprocess.run(probe).returncode == 0)
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                process.kill()

    def _run_program(self, program, *args):
        command = [*self._as_user, find_postgres_directory() / program, "--pgdata=data", *args]
        subprocess.run(command, cwd=self._directory, check=True, stdout=subprocess.DEVNULL)
