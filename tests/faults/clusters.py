"""Deployments with fault-injection hooks: one server on SQLite, or two replicas on PostgreSQL."""

import os
import resource
import signal
import sqlite3
from contextlib import closing, contextmanager

import psycopg
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.ports import reserve_port
from tests.postgres import PASSWORD, Postgres
from tests.servers import Server, wait_until

_LOG_HEADROOM_BYTES = 2**16


def is_serving(server):
    with server.create_channel() as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    return response.status == response.SERVING


def suspend_server(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)


def resume_server(server):
    server.process.send_signal(signal.SIGCONT)


def run_two_replicas(directory, url):
    """Run two replicas on one port of two loopback addresses, each with its own database role."""
    port = reserve_port()
    servers = []
    for host in (1, 2):
        role = f"replica_{os.urandom(6).hex()}"
        address = f"127.0.0.{host}:{port}"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
        servers.append(Server(directory, "--listen", address, db=f"{url}?user={role}"))
        servers[-1].address = address
    return run_servers(servers)


def revoke_database_access(server, database):
    """Disconnect `server` from the database. It keeps running, and returns UNAVAILABLE."""
    with psycopg.connect(database.get_url(), autocommit=True) as connection:
        connection.execute(f"ALTER ROLE {_get_role(server)} NOLOGIN")
        connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s",
            [_get_role(server)],
        )


def grant_database_access(server, database):
    with psycopg.connect(database.get_url(), autocommit=True) as connection:
        connection.execute(f"ALTER ROLE {_get_role(server)} LOGIN")


def _get_role(server):
    return server.db.rpartition("user=")[2]


def start_servers(servers):
    for server in servers:
        server.launch()
    for server in servers:
        server.wait_until_ready()


@contextmanager
def run_servers(servers):
    try:
        start_servers(servers)
        yield servers
    except Exception as error:
        error.add_note(f"Server exit codes: {[server.process.poll() for server in servers]}")
        raise
    finally:
        for server in servers:
            if server.process:
                server.kill()


class Cluster:
    def __init__(self, servers):
        self.servers = servers

    def wait_for_health(self, *, serving):
        for server in self.servers:
            wait_until(lambda server=server: is_serving(server) == serving)

    def execute_sql(self, statement, *params):
        with closing(self._connect()) as connection:
            cursor = connection.execute(statement.replace("?", self._PLACEHOLDER), params)
            return cursor.fetchall() if cursor.description else None

    async def fetch(self, statement, *params):
        """Implement `Connection.fetch`, so that store queries can run alongside a server."""
        return self.execute_sql(statement, *params)


class SQLiteCluster(Cluster):
    _PLACEHOLDER = "?"

    @classmethod
    @contextmanager
    def start(cls, directory):
        with run_servers([Server(directory)]) as servers:
            yield cls(servers)

    def holds_lock(self, server):
        with closing(self._connect(timeout=0)) as connection:
            try:
                connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
        return False

    @contextmanager
    def simulate_full_disk(self):
        """Lower the server's file size limit, and yield after a write has failed."""
        [server] = self.servers
        log_offset = len(server.log)
        original_limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        lowered_limits = log_offset + _LOG_HEADROOM_BYTES, original_limits[1]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, lowered_limits)
        wait_until(lambda: "disk I/O error" in server.log[log_offset:])
        yield
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, original_limits)

    def _connect(self, timeout=30):
        return sqlite3.connect(self.servers[0].db, timeout=timeout, autocommit=True)


class PostgresCluster(Cluster):
    _PLACEHOLDER = "%s"

    def __init__(self, servers, database):
        super().__init__(servers)
        self.database = database

    @classmethod
    @contextmanager
    def start(cls, directory):
        with Postgres() as database, run_two_replicas(directory, database.get_url()) as servers:
            yield cls(servers, database)

    def holds_lock(self, server):
        """Return whether `server` locks a study row, whose `xmax` is then its transaction id."""
        return self.execute_sql(
            """SELECT 1 FROM qomax_studies JOIN pg_stat_activity ON backend_xid = xmax
               WHERE usename = ? AND state = 'idle in transaction'""",
            _get_role(server),
        )

    @contextmanager
    def simulate_full_disk(self):
        """Lower the file size limit, and yield after a failed WAL write stops PostgreSQL."""
        log_offset = len(self.database.log)
        self.database.limit_file_size(log_offset + _LOG_HEADROOM_BYTES)
        wait_until(lambda: "File too large" in self.database.log[log_offset:])
        wait_until(lambda: not self.database.list_processes())
        yield
        self.database.start()

    def _connect(self):
        return psycopg.connect(self.database.get_url(), autocommit=True)


CLUSTERS = frozendict(sqlite=SQLiteCluster, postgres=PostgresCluster)
