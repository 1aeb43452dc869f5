"""Measure how long workers pause when one of two replicas fails.

Usage: python -m tests.faults.failover
"""

import itertools
import random
import signal
import statistics
import time
from contextlib import contextmanager

import click

from tests.faults.clusters import (
    PostgresCluster,
    grant_database_access,
    resume_server,
    revoke_database_access,
)
from tests.faults.dns import serve_dns
from tests.faults.injection import suspend_while_holding_lock
from tests.faults.work_directory import create_work_directory
from tests.faults.worker import ARMS, STUDY_NAME
from tests.faults.worker_pool import WorkerPool

_WORKLOADS = ["single"] * 8
_PAUSE_LIMIT_SECONDS = 5


@contextmanager
def kill_replica(cluster, server):
    server.kill()
    yield
    server.start()


@contextmanager
def terminate_replica(cluster, server):
    server.kill(signal.SIGTERM)
    yield
    server.start()


@contextmanager
def suspend_replica(cluster, server):
    suspend_while_holding_lock(cluster, [server], random)
    yield
    resume_server(server)


@contextmanager
def disconnect_store(cluster, server):
    revoke_database_access(server, cluster.database)
    yield
    grant_database_access(server, cluster.database)


_REPLICA_FAULTS = kill_replica, terminate_replica, suspend_replica, disconnect_store


@click.command(context_settings={"show_default": True})
@click.option("--rounds", default=3, help="Each round injects every fault into both replicas.")
def main(rounds):
    """Measure the workers' longest pause when one of two replicas fails."""
    with (
        create_work_directory() as directory,
        PostgresCluster.start(directory) as cluster,
        serve_dns(cluster.servers) as dns_address,
    ):
        with cluster.servers[0].create_client() as client:
            client.create_study(STUDY_NAME, ARMS, seed=0)
        addresses = {
            "list": ",".join(server.address for server in cluster.servers),
            "dns": dns_address,
        }
        max_pause = 0
        for inject_fault, (kind, address) in itertools.product(_REPLICA_FAULTS, addresses.items()):
            case = f"{inject_fault.__name__}-{kind}"
            pauses = []
            for index, server in enumerate(cluster.servers * rounds):
                name = f"{case}{index}"
                with WorkerPool(address, directory, _WORKLOADS, process_count=1, name=name) as pool:
                    pauses.append(_measure_pause(cluster, pool, inject_fault(cluster, server)))
            click.echo(
                f"{case:24} {len(pauses)} times: "
                f"median {statistics.median(pauses):.2f} s, longest {max(pauses):.2f} s"
            )
            max_pause = max(max_pause, *pauses)
        if max_pause >= _PAUSE_LIMIT_SECONDS:
            raise click.ClickException(
                f"the longest pause is {max_pause:.2f} s; it must be under {_PAUSE_LIMIT_SECONDS} s"
            )


def _measure_pause(cluster, pool, fault):
    cluster.wait_for_health(serving=True)
    initial_counts = {server: _count_reports(server) for server in cluster.servers}
    pool.wait_for_progress()
    # Each worker selects a random replica. Add workers until both replicas receive reports.
    while any(_count_reports(server) == count for server, count in initial_counts.items()):
        pool.start_process()
        pool.wait_for_progress()
    start_time = time.monotonic()
    with fault:
        for _ in range(3):  # The first responses may have been sent before the fault.
            pool.wait_for_progress()
        pool.stop_workers()
    return _compute_max_interval(pool.read_log_entries(), start_time)


def _count_reports(server):
    return server.get_metrics().get(("qomax_calls_total", "OK", "Report"), 0)


def _compute_max_interval(log_entries, start_time):
    """Return the longest time between a worker's acknowledgements, including a trial's duration."""
    times_by_worker = {}
    for entry in log_entries:
        if entry.kind == "acknowledged":
            times_by_worker.setdefault(entry.worker, []).append(entry.time)
    return max(
        later - earlier
        for times in times_by_worker.values()
        for earlier, later in itertools.pairwise(times)
        if later > start_time
    )


if __name__ == "__main__":
    main()
