"""During a store outage, health checks fail and the leases of live workers do not expire."""

import time
import urllib.error
from contextlib import contextmanager

import pytest

import qomax
from tests.faults.clusters import CLUSTERS, resume_server, suspend_server
from tests.postgres import PASSWORD, find_postgres_directory
from tests.servers import wait_until

LEASE_SECONDS = 4


@contextmanager
def stop_postgres(cluster):
    cluster.database.stop()
    cluster.wait_for_health(serving=False)
    server = cluster.servers[0]
    with pytest.raises(urllib.error.HTTPError, match="503"):
        server.http_get("/healthz")
    with (
        server.create_client(retry_seconds=0) as client,
        pytest.raises(qomax.Unavailable, match="store is unavailable") as error_info,
    ):
        client.list_studies()
    assert "The store is down" in server.log
    assert PASSWORD not in f"{error_info.value}{server.http_get('/metrics')}{server.log}"
    yield
    cluster.database.start()


@contextmanager
def fill_disk(cluster):
    with cluster.simulate_full_disk():
        cluster.wait_for_health(serving=False)
        yield


@contextmanager
def suspend_first_server(cluster):
    suspend_server(cluster.servers[0])
    yield
    resume_server(cluster.servers[0])


@pytest.mark.parametrize(
    ("store", "simulate_outage"),
    [
        ("postgres", stop_postgres),
        ("sqlite", fill_disk),
        ("sqlite", suspend_first_server),
    ],
)
def test_outage_expires_only_the_leases_of_dead_workers(
    tmp_path, require_program, store, simulate_outage
):
    require_program(store == "sqlite" or find_postgres_directory(), "PostgreSQL")
    with CLUSTERS[store].start(tmp_path) as cluster:
        address = ",".join(server.address for server in cluster.servers)
        with qomax.Client(address, lease_seconds=LEASE_SECONDS) as client:
            study = client.create_study("outage", ["a", "b"])
            study.report_many({trial.id: 1 for trial in study.next_arms(3000)})
            renewed_trial = study.next_arm()
            abandoned_trial = study.next_arm(lease_seconds=LEASE_SECONDS)
            with simulate_outage(cluster):
                time.sleep(LEASE_SECONDS + 0.5)
            cluster.wait_for_health(serving=True)

            expired_ids = wait_until(
                lambda: [record.id for record in study.history(state="expired")]
            )
            assert expired_ids == [abandoned_trial.id]
            assert [record.id for record in study.history(state="open")] == [renewed_trial.id]
