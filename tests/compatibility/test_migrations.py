"""A migration gives the current schema, is atomic and runs once."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

from qomax_server.store import StoreError, codec
from qomax_server.store.migrations import SCHEMA_VERSION
from tests.compatibility import scenario
from tests.compatibility.comparison import assert_studies_match
from tests.compatibility.databases import (
    describe_schema,
    dump_database,
    execute_sql,
    get_schema_version,
    get_store_kind,
    initialize_database,
    load_fixture,
)
from tests.servers import Server, wait_until

# The version update is a migration's last statement. The small cache makes SQLite write the
# uncommitted pages to the WAL before it.
_SERVE_UNTIL_VERSION_UPDATE = """
import os, signal, sqlite3
from qomax_server.cli import main

def kill_at_version_update(sql):
    if sql.startswith("UPDATE qomax_schema"):
        os.kill(os.getpid(), signal.SIGKILL)

def connect_with_trace(*args, connect=sqlite3.connect, **options):
    connection = connect(*args, **options)
    connection.execute("PRAGMA cache_size = 1")
    connection.set_trace_callback(kill_at_version_update)
    return connection

sqlite3.connect = connect_with_trace
main()
"""


def assert_server_recovers(directory, db, expected):
    with Server(directory, db=db) as server:
        assert_studies_match(scenario.read_studies(server.create_stub()), expected["studies"])
    assert get_schema_version(db) == SCHEMA_VERSION


@contextmanager
def lock_table(db, table, mode):
    with psycopg.connect(db) as connection:
        connection.execute(f"LOCK TABLE {table} IN {mode} MODE")
        yield connection


def list_backends(db, condition):
    query = f"SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND {condition}"
    return [pid for (pid,) in execute_sql(db, query)]


def wait_for_blocked_backends(db, count):
    wait_until(lambda: len(list_backends(db, "wait_event_type = 'Lock'")) == count)


def test_migrated_schema_equals_fresh_schema(db, request, tmp_path):
    fresh_db = str(tmp_path / "fresh.db")
    if get_store_kind(db) == "postgres":
        fresh_db = request.getfixturevalue("postgres").create_database()
    initialize_database(fresh_db)
    load_fixture(db)
    assert describe_schema(db) != describe_schema(fresh_db)

    initialize_database(db)

    assert describe_schema(db) == describe_schema(fresh_db)
    assert get_schema_version(db) == get_schema_version(fresh_db) == SCHEMA_VERSION


def test_failed_statement_rolls_back_migration(db):
    load_fixture(db)
    execute_sql(db, "DROP TABLE qomax_snapshots")  # The migration alters other tables first.
    original_dump = dump_database(db)

    with pytest.raises(StoreError, match="qomax_snapshots"):
        initialize_database(db)

    assert dump_database(db) == original_dump


def test_sigkill_during_sqlite_migration_leaves_version_1(tmp_path):
    db = str(tmp_path / "qomax.db")
    expected = load_fixture(db)
    original_dump = dump_database(db)
    server = Server(tmp_path, db=db, command=[sys.executable, "-c", _SERVE_UNTIL_VERSION_UPDATE])

    with ExitStack() as stack:
        stack.callback(server.launch().kill)
        assert server.process.wait(timeout=60) == -signal.SIGKILL, server.log

    assert (tmp_path / "qomax.db-wal").stat().st_size > 0
    assert dump_database(db) == original_dump
    assert_server_recovers(tmp_path, db, expected)


@pytest.mark.parametrize("detects_disconnect", [True, False])
def test_sigkill_during_postgres_migration_is_atomic(postgres, tmp_path, detects_disconnect):
    """PostgreSQL has already received COMMIT, and executes it unless it detects the disconnect."""
    db = postgres.create_database()
    expected = load_fixture(db)
    original_dump = dump_database(db)
    env = {"PGOPTIONS": f"-c client_connection_check_interval={20 if detects_disconnect else 0}"}

    def wait_for_disconnect():
        wait_until(lambda: not list_backends(db, "application_name = 'qomax'"))

    # This lock allows the version to be read, and blocks its update, the last statement.
    with lock_table(db, "qomax_schema", "SHARE"):
        with ExitStack() as stack:
            stack.callback(Server(tmp_path, db=db, env=env).launch().kill)
            wait_for_blocked_backends(db, 1)
        if detects_disconnect:
            wait_for_disconnect()
    wait_for_disconnect()

    if detects_disconnect or get_schema_version(db) == 1:
        assert dump_database(db) == original_dump
    assert_server_recovers(tmp_path, db, expected)


def test_concurrent_replicas_migrate_once(postgres, tmp_path):
    db = postgres.create_database()
    expected = load_fixture(db)
    replicas = [Server(tmp_path, db=db) for _ in range(3)]

    with ExitStack() as stack:
        with lock_table(db, "qomax_schema", "ACCESS EXCLUSIVE"):
            for replica in replicas:
                stack.callback(replica.launch().kill)
            wait_for_blocked_backends(db, len(replicas))
        for replica in replicas:
            stub = replica.wait_until_ready().create_stub()
            assert scenario.get_status(stub, "budget-reached").finished
        assert_studies_match(scenario.read_studies(stub), expected["studies"])

    logs = "".join(replica.log for replica in replicas)
    assert logs.count(f"Migrating the database to schema version {SCHEMA_VERSION}") == 1


def test_migration_retries_after_deadlock_with_running_query(postgres, caplog):
    db = postgres.create_database()
    load_fixture(db)
    caplog.set_level("INFO", logger="qomax")

    # The migration locks qomax_studies, qomax_trials and qomax_changes, in that order.
    with ThreadPoolExecutor() as executor, lock_table(db, "qomax_changes", "SHARE") as reader:
        reader.execute("SET deadlock_timeout = '1h'")  # PostgreSQL aborts the migration instead.
        with lock_table(db, "qomax_trials", "SHARE"):
            migration = executor.submit(initialize_database, db)
            wait_for_blocked_backends(db, 1)
            query = executor.submit(reader.execute, "SELECT name FROM qomax_studies")
            wait_for_blocked_backends(db, 2)
        query.result()
    migration.result()

    assert caplog.text.count("Migrating the database to schema version 2") == 2
    assert get_schema_version(db) == SCHEMA_VERSION


def test_migration_fills_source_ids_and_first_trial_times(db):
    load_fixture(db)
    import_keys = execute_sql(
        db,
        """SELECT r.study, number, name FROM qomax_receipts AS r JOIN qomax_trials AS t
           ON t.study = r.study AND number = start WHERE name LIKE 'i:%'""",
    )
    query = f"SELECT study, min(started) FROM qomax_trials WHERE number < {2**31} GROUP BY study"
    expected_times = dict(execute_sql(db, query))

    initialize_database(db)

    query = "SELECT study_id, number, 'i:' || source_id FROM qomax_trials WHERE source_id != ''"
    assert sorted(execute_sql(db, query)) == sorted(import_keys) != []
    for study_id, blob in execute_sql(db, "SELECT id, summary FROM qomax_studies"):
        summary, _ = codec.decode_summary(blob)
        assert summary.first_trial_time == expected_times.get(study_id)


def test_corrupt_summary_does_not_prevent_migration(db):
    load_fixture(db)
    execute_sql(db, "UPDATE qomax_studies SET summary = 'x' WHERE name = 'max-ucb'")

    initialize_database(db)

    assert get_schema_version(db) == SCHEMA_VERSION
