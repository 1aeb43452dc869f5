"""Fault injectors. Each returns only after it has verified that its fault occurred."""

import json
import random
import signal
import time
from pathlib import Path
from typing import NamedTuple

from tests.faults.clusters import Cluster, resume_server, start_servers, suspend_server
from tests.faults.proxy import Proxy
from tests.faults.worker import OUTAGE_FILE_NAME, STUDY_NAME
from tests.faults.worker_pool import WorkerPool
from tests.servers import wait_until

_SUSPEND_SECONDS = 4
"""Longer than the SDK's keepalive timeout."""


class FaultContext(NamedTuple):
    cluster: Cluster
    proxies: list[Proxy]
    pool: WorkerPool
    rng: random.Random
    directory: Path


def kill_server(context):
    server = context.rng.choice(context.cluster.servers)
    assert server.kill() == -signal.SIGKILL
    server.start()


def kill_worker(context):
    process = context.rng.choice(context.pool.running_processes)
    process.kill()
    assert process.was_killed
    context.pool.start_process()


def suspend_lock_holder(context):
    cluster = context.cluster
    server = suspend_while_holding_lock(cluster, cluster.servers, context.rng)
    if len(cluster.servers) > 1:
        wait_until(lambda: not cluster.holds_lock(server))
        context.pool.wait_for_progress()
    else:
        time.sleep(_SUSPEND_SECONDS)
    resume_server(server)


def suspend_while_holding_lock(cluster, servers, rng):
    """Suspend random servers until one holds the study's lock, and return it still suspended."""

    def try_suspend():
        suspend_server(server := rng.choice(servers))
        if cluster.holds_lock(server):
            return server
        resume_server(server)
        return None

    return wait_until(try_suspend)


def drop_responses(context):
    """Drop responses until one contains a trial, and check that the trial is already stored."""

    def list_dropped_trial_ids():
        return [trial_id for proxy in context.proxies for trial_id in proxy.dropped_trial_ids]

    for proxy in context.proxies:
        proxy.dropped_trial_ids = []
        proxy.is_dropping = True
    trial_id, *_ = wait_until(list_dropped_trial_ids)
    assert context.cluster.execute_sql("SELECT 1 FROM qomax_trials WHERE id = ?", trial_id)
    for proxy in context.proxies:
        proxy.is_dropping = False


def fill_disk(context):
    with context.cluster.simulate_full_disk():
        context.cluster.wait_for_health(serving=False)
    context.cluster.wait_for_health(serving=True)


def corrupt_snapshot(context):
    """Flip one bit while the servers are down, so that none can overwrite or skip the snapshot."""
    cluster = context.cluster

    def count_warnings():
        return sum(server.log.count("is damaged") for server in cluster.servers)

    wait_until(lambda: cluster.execute_sql("SELECT 1 FROM qomax_snapshots"))
    for server in cluster.servers:
        server.kill()
    initial_warning_count = count_warnings()
    [(body,)] = cluster.execute_sql("SELECT body FROM qomax_snapshots")
    corrupt_body = bytearray(body)
    corrupt_body[context.rng.randrange(len(body))] ^= 1 << context.rng.randrange(8)
    cluster.execute_sql("UPDATE qomax_snapshots SET body = ?", bytes(corrupt_body))
    start_servers(cluster.servers)
    wait_until(lambda: count_warnings() > initial_warning_count)


def restart_postgres(context):
    database = context.cluster.database
    database.stop(context.rng.choice(["immediate", "fast"]))
    context.cluster.wait_for_health(serving=False)
    database.start()
    context.cluster.wait_for_health(serving=True)


def fail_arm(context):
    _fail_objective(context, arm=wait_until(lambda: _get_status(context).leader))


def fail_host(context):
    process = context.rng.choice(context.pool.running_processes)
    _fail_objective(context, host=context.rng.choice(sorted(process.worker_names)))


def fail_study(context):
    _fail_objective(context)


def _fail_objective(context, arm=None, host=None):
    """Fail the scope's trials until its outage opens, add another fault, and await recovery."""

    def has_outage():
        return any((o.arm, o.host) == (arm, host) for o in _get_status(context).outages)

    temporary_path = context.directory / f"{OUTAGE_FILE_NAME}.tmp"
    temporary_path.write_text(json.dumps([arm, host]))
    outage_path = temporary_path.replace(context.directory / OUTAGE_FILE_NAME)
    wait_until(has_outage)
    context.rng.choice([kill_server, drop_responses, drop_responses])(context)
    outage_path.unlink()
    wait_until(lambda: not has_outage())


def _get_status(context):
    with context.cluster.servers[0].create_client() as client:
        return client.study(STUDY_NAME).status()


_COMMON_FAULTS = (
    kill_server,
    kill_worker,
    suspend_lock_holder,
    drop_responses,
    fill_disk,
    corrupt_snapshot,
    fail_arm,
    fail_host,
    fail_study,
)
FAULTS = frozendict(sqlite=_COMMON_FAULTS, postgres=(*_COMMON_FAULTS, restart_postgres))
