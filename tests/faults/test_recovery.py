"""Recovery from restored, copied and corrupt databases."""

import string
import subprocess
from contextlib import closing
from datetime import UTC, datetime
from sqlite3 import connect

import psycopg
import pytest

import qomax
from qomax_server.store.schema import STUDY_TABLES
from tests.faults.clusters import PostgresCluster, SQLiteCluster, is_serving
from tests.postgres import PASSWORD, find_postgres_directory
from tests.servers import QOMAX, wait_until


def test_idle_replica_discards_its_cache_after_a_database_restore(tmp_path, require_program):
    bin_directory = require_program(find_postgres_directory(), "PostgreSQL")
    dump_path = tmp_path / "qomax.dump"
    with (
        PostgresCluster.start(tmp_path) as cluster,
        cluster.servers[0].create_client() as idle_client,
        cluster.servers[1].create_client() as other_client,
    ):
        database = cluster.database
        study = idle_client.create_study("s", ["a"])
        study.next_arm().report(1)
        subprocess.run(
            [bin_directory / "pg_dump", "-Fc", "-f", dump_path, database.get_url()], check=True
        )
        study.next_arm().report(100)
        database.stop()
        cluster.wait_for_health(serving=False)
        database.start()
        subprocess.run(
            [bin_directory / "pg_restore", "--clean", "-d", database.get_url(), dump_path],
            check=True,
        )
        cluster.wait_for_health(serving=True)

        # Make as many commits as were lost, so that sequence numbers cannot reveal the restore.
        other_client.study("s").next_arm().report(2)
        study.next_arm().report(3)
        assert [record.reward for record in study.history()] == [1, 2, 3]
        assert study.status().best.reward == 3


@pytest.mark.parametrize(
    "corruption_sql", ["UPDATE qomax_changes SET body = x'c1'", "DELETE FROM qomax_changes"]
)
def test_corrupt_journal_affects_only_its_own_study(tmp_path, corruption_sql):
    with SQLiteCluster.start(tmp_path) as cluster, cluster.servers[0].create_client() as client:
        [server] = cluster.servers
        corrupt_study = client.create_study("corrupt", ["a"])
        corrupt_study.next_arm(lease_seconds=600)
        server.kill()
        cluster.execute_sql(corruption_sql)
        # An expired lease makes the maintenance loop load the study.
        cluster.execute_sql("UPDATE qomax_trials SET deadline = 0")
        server.start()

        intact_study = client.create_study("intact", ["a"])
        intact_study.next_arm(lease_seconds=0.5)
        wait_until(lambda: list(intact_study.history(state="expired")))
        with pytest.raises(qomax.Error, match="DATA_LOSS: the history of study 'corrupt'"):
            corrupt_study.next_arm()
        assert "Cannot expire the trials of study 'corrupt'" in server.log
        assert is_serving(server)
        assert len(list(corrupt_study.history())) == 1
        client.delete_study("corrupt")


def test_copy_to_postgresql_preserves_every_row(server, postgres):
    url = postgres.create_database()
    now = datetime.now(UTC)
    with server.create_client() as client:
        study = client.create_study("s", list(string.ascii_letters))  # It has an arm table.
        study.import_records(
            qomax.Record(
                f"é-{index}", "b", "completed", index / 3, None, {}, None, "", now, None, None
            )
            for index in range(1100)
        )
        for _ in range(110):
            study.report_many({trial.id: 1 / (1 + trial.seed) for trial in study.next_arms(10)})
        study.next_arm().fail("'\\")
        study.next_arm(key="job")
    server.kill()
    server.run_cli("copy", "--db", server.db, "--to", url)

    with closing(connect(server.db)) as source, psycopg.connect(url) as target:
        for table in ("qomax_studies", *STUDY_TABLES):
            source_rows = set(source.execute(f"SELECT * FROM {table}"))
            target_rows = set(target.execute(f"SELECT * FROM {table}"))
            assert source_rows, table
            assert source_rows == target_rows, table


@pytest.mark.parametrize(
    "url",
    [
        f"postgresql:/qomax:{PASSWORD}@127.0.0.1/qomax",
        f"qomax:{PASSWORD}@127.0.0.1/qomax",
        f"postgresql://127.0.0.1:{PASSWORD}/qomax",
    ],
    ids=["one slash", "no scheme", "password as port"],
)
def test_malformed_url_error_omits_the_password(tmp_path, url):
    command = [*QOMAX, "serve", "--db", url, "--listen", "127.0.0.1:0", "--http", "off"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "URL" in result.stderr
    assert PASSWORD not in result.stderr
