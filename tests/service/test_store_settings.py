"""File modes, the SQLite version, and PostgreSQL's session settings and read-only hosts."""

import asyncio
import os
import sqlite3
import stat

import pytest

from qomax.v1 import qomax_pb2 as pb
from qomax_server.store import StoreError
from qomax_server.store.backup import back_up_database
from tests.compatibility.databases import execute_sql, initialize_database
from tests.postgres import Postgres
from tests.servers import wait_until
from tests.service.replicas import create_study, open_trials, start_replica


@pytest.fixture
def _permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.mark.usefixtures("_permissive_umask")
@pytest.mark.parametrize(
    ("existing_mode", "expected_mode"), [(None, 0o600), (0o644, 0o600), (0o640, 0o640)]
)
def test_database_files_are_private(tmp_path, existing_mode, expected_mode):
    path = tmp_path / "qomax.db"
    if existing_mode:
        initialize_database(str(path))
        path.chmod(existing_mode)

    async def read_modes():
        async with start_replica(str(path)) as replica:
            await create_study(replica, "s")
            back_up_database(path, tmp_path / "backup.db")
            return {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}

    assert asyncio.run(read_modes()) == {
        "qomax.db": expected_mode,
        "qomax.db-wal": expected_mode,
        "qomax.db-shm": expected_mode,
        "qomax.db.lock": 0o600,
        "backup.db": 0o600,
    }


def test_backup_syncs_the_file_and_then_its_directory(tmp_path, monkeypatch):
    source = tmp_path / "qomax.db"
    target = tmp_path / "backup.db"
    initialize_database(str(source))
    syncs = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: syncs.append((os.fstat(fd).st_ino, target.exists()))
    )
    back_up_database(source, target)
    assert syncs == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_old_sqlite_is_rejected_before_any_file_is_created(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(StoreError, match=r"SQLite 3\.34\.1, and qomax requires 3\.35"):
        initialize_database(str(tmp_path / "qomax.db"))
    assert not list(tmp_path.iterdir())


def configure_database(db, *settings):
    for setting in settings:
        execute_sql(db, f"ALTER DATABASE {db.rpartition('/')[2]} SET {setting}")


def test_postgres_session_settings_change_no_value(postgres):
    db = postgres.create_database()
    configure_database(
        db,
        "extra_float_digits = 0",
        "bytea_output = escape",
        "standard_conforming_strings = off",
        "backslash_quote = off",
        "array_nulls = off",
        "client_encoding = LATIN1",
        "default_transaction_isolation = serializable",
        "DateStyle = German",
        "TimeZone = 'Asia/Kathmandu'",
    )
    name = 'it\'s \\ "汉" \\x00'
    rewards = [0.1 + 0.2, 1 / 3, 1.7976931348623157e308, 5e-324]

    async def run_scenario():
        async with start_replica(db) as replica:
            await create_study(replica, name, [name])
            trials = await open_trials(replica, name, count=len(rewards), request_id=name)
            results = [
                pb.Result(trial_id=trial.id, reward=reward, metadata_json='{"x": "\\\\\\n"}')
                for trial, reward in zip(trials, rewards, strict=True)
            ]
            for _ in range(2):
                await replica.Report(pb.ReportRequest(study=name, results=results))
                replica.commit_loop.study_cache.clear()
            page = await replica.ListTrials(pb.ListTrialsRequest(study=name))
            assert [
                (record.arm, record.reward, record.metadata_json) for record in page.trials
            ] == [(name, result.reward, result.metadata_json) for result in results]

    asyncio.run(run_scenario())


def set_read_only(postgres, is_read_only):
    """Make a host reject writes, also on its open connections, as a fenced primary does."""
    url = postgres.get_url()
    execute_sql(url, f"ALTER SYSTEM SET default_transaction_read_only = {is_read_only}")
    execute_sql(url, "SELECT pg_reload_conf()")
    expected_rows = [("on" if is_read_only else "off",)]
    wait_until(lambda: execute_sql(url, "SHOW transaction_read_only") == expected_rows)


def test_writes_go_to_the_writable_host_and_a_failed_write_changes_health(postgres, monkeypatch):
    monkeypatch.setattr("qomax_server.store.postgres._POOL_TIMEOUT_SECONDS", 1)
    db = postgres.create_database()
    database_name = db.rpartition("/")[2]

    async def check_health(replica, host, write):
        set_read_only(host, True)
        with pytest.raises(StoreError, match="read-only"):
            await write
        assert await replica.health_changes.get() is False
        set_read_only(host, False)
        assert await replica.health_changes.get() is True

    async def run_scenario(first_host):
        execute_sql(first_host.get_url(), f"CREATE DATABASE {database_name}")
        first_url = first_host.get_url(database_name)
        async with start_replica(first_url) as replica, asyncio.timeout(60):
            await create_study(replica, "old")
            await check_health(replica, first_host, create_study(replica, "new"))
            delete_request = pb.DeleteStudyRequest(study="old")
            await check_health(replica, first_host, replica.DeleteStudy(delete_request))

        multi_host_url = db.replace("@", f"@127.0.0.1:{first_host.port},")
        async with start_replica(multi_host_url) as replica:
            set_read_only(first_host, True)
            with pytest.raises(StoreError, match="read-only"):
                await create_study(replica, "after demotion")
            await create_study(replica, "after demotion")
        async with start_replica(multi_host_url) as replica:
            await create_study(replica, "standby first")
        assert execute_sql(db, "SELECT count(*) FROM qomax_studies") == [(2,)]

    initialize_database(db)
    with Postgres() as first_host:
        asyncio.run(run_scenario(first_host))
