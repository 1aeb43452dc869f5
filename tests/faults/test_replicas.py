"""Several replicas on one PostgreSQL database, and worker failover between them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack

import psycopg
import pytest

import qomax
from qomax_server.store import open_store, studies
from tests.faults.clusters import (
    revoke_database_access,
    run_servers,
    run_two_replicas,
    suspend_server,
)
from tests.faults.dns import serve_dns
from tests.postgres import find_pgbouncer
from tests.servers import Server, wait_until


def test_replicas_start_concurrently_on_an_empty_database(tmp_path, postgres):
    url = postgres.create_database()
    servers = [Server(tmp_path, db=url) for _ in range(3)]
    with ExitStack() as stack:
        # An uncommitted table of the same name blocks every replica's schema creation.
        with psycopg.connect(url) as blocker, psycopg.connect(url, autocommit=True) as observer:
            blocker.execute("CREATE TABLE qomax_schema ()")
            for server in servers:
                stack.push(server.launch())
            query = """SELECT FROM pg_stat_activity
                       WHERE wait_event_type = 'Lock' AND datname = current_database()"""
            wait_until(lambda: observer.execute(query).rowcount == len(servers))
            blocker.rollback()

        for expected_count, server in enumerate(servers, 1):
            with server.wait_until_ready().create_client() as client:
                study = client.create_study("shared", ["a", "b"])
                study.next_arm().report(1)
                assert study.status().completed == expected_count


REPLICA_FAULTS = {
    "killed": lambda server, _: server.kill(),
    "suspended": lambda server, _: suspend_server(server),
    "disconnected from store": revoke_database_access,
}


@pytest.fixture
def replicas(tmp_path, postgres):
    with run_two_replicas(tmp_path, postgres.create_database()) as servers:
        yield servers


@pytest.mark.parametrize("fault", REPLICA_FAULTS)
def test_workers_are_balanced_over_replicas_and_fail_over(replicas, postgres, fault):
    failing_replica = replicas[0]
    with serve_dns(replicas) as dns_address, ExitStack() as stack:
        study_handles = []
        for address in (",".join(replica.address for replica in replicas), dns_address):
            study_by_replica = {}
            for _ in range(40):  # Create clients until each replica has one.
                client = stack.enter_context(qomax.Client(address, retry_seconds=60))
                previous_count = count_create_calls(failing_replica)
                study = client.create_study("shared", ["a", "b"])
                study_by_replica[count_create_calls(failing_replica) > previous_count] = study
                if len(study_by_replica) == 2:
                    break
            assert len(study_by_replica) == 2, f"all workers of {address} connected to one replica"
            study_handles += study_by_replica.values()
        open_trials = [study.next_arm() for study in study_handles]

        REPLICA_FAULTS[fault](failing_replica, postgres)
        with ThreadPoolExecutor(len(open_trials)) as pool:
            list(pool.map(lambda trial: trial.report(1), open_trials))
        assert {study.status().completed for study in study_handles} == {len(open_trials)}


def test_replicas_share_a_study_through_pgbouncer(tmp_path, postgres, require_program):
    require_program(find_pgbouncer(), "PgBouncer")
    with (
        postgres.start_pgbouncer(postgres.create_database()) as url,
        run_servers([Server(tmp_path, db=url) for _ in range(2)]) as servers,
    ):

        def run_worker(server):
            with server.create_client() as client:
                study = client.create_study("shared", ["a", "b"], budget=60)
                study.optimize(lambda trial: trial.seed)
                return [record.state for record in study.history()]

        with ThreadPoolExecutor() as pool:
            assert list(pool.map(run_worker, servers * 2)) == [["completed"] * 60] * 4


def test_concurrent_purges_of_a_study_leave_no_rows(postgres):
    url = postgres.create_database()

    async def purge_study(store):
        has_more_rows = True
        while has_more_rows:
            async with store.begin_transaction() as db:
                has_more_rows = await studies.purge_row_batch(db, 1)
            async with store.open_reader() as db:
                has_more_rows = has_more_rows and await studies.list_deleted_study_ids(db)

    async def purge_concurrently():
        async with AsyncExitStack() as stack:
            store = await open_store(url)
            stack.push_async_callback(store.close)
            async with store.begin_transaction() as db:
                await db.execute("INSERT INTO qomax_studies VALUES (1, NULL, 0, 0, '')")
                await db.execute(
                    "INSERT INTO qomax_changes SELECT 1, generate_series(1, 20000), ''"
                )
            await asyncio.gather(purge_study(store), purge_study(store))
            async with store.open_reader() as db:
                return await db.fetch("SELECT count(*) FROM qomax_changes")

    assert asyncio.run(purge_concurrently()) == [(0,)]


def count_create_calls(server):
    return server.get_metrics().get(("qomax_calls_total", "OK", "CreateStudy"), 0)
