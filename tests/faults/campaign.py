"""Inject faults sequentially while workers run a study, and collect a trace for the checker."""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

from qomax_server.store import events, journal, studies
from qomax_server.study.commit_builder import MIN_SNAPSHOT_INTERVAL
from tests.faults.checker import Trace
from tests.faults.clusters import CLUSTERS
from tests.faults.injection import FAULTS, FaultContext
from tests.faults.proxy import Proxy
from tests.faults.worker import ARMS, SPACE_ARMS, STUDY_NAME, Worker
from tests.faults.worker_log import WorkerLog
from tests.faults.worker_pool import WorkerPool

_WORKLOADS = "single", "bulk", "optimize", "late"


class CampaignResult(NamedTuple):
    fault_counts: Counter[str]
    trace: Trace


def run_campaign(store, directory, *, min_fault_count, min_trial_count, seed):
    """Run until there are `min_fault_count` faults and `min_trial_count` acknowledged results."""
    with ExitStack() as stack:
        cluster = stack.enter_context(CLUSTERS[store].start(directory))
        proxies = [stack.enter_context(Proxy(server.address)) for server in cluster.servers]
        with cluster.servers[0].create_client() as client:
            client.create_study(
                STUDY_NAME, ARMS | SPACE_ARMS, policy="qomax-sda", sampler="random", seed=seed
            )
        address = ",".join(proxy.address for proxy in proxies)
        pool = stack.enter_context(
            WorkerPool(address, directory, _WORKLOADS, process_count=2, name=f"seed{seed}")
        )
        context = FaultContext(cluster, proxies, pool, random.Random(seed), directory)

        # One trial stays open during all faults, and its worker renews the lease.
        log = WorkerLog(directory / "long-running.jsonl")
        worker = Worker("long-running", address, log)
        stack.enter_context(worker.client)
        pending_rewards = worker.evaluate_trials([worker.study.next_arm()])

        fault_counts = Counter()
        snapshots = []
        pool.wait_for_progress()
        for inject_fault in _generate_fault_sequence(FAULTS[store], seed):
            has_enough_faults = fault_counts.total() >= min_fault_count
            if has_enough_faults and pool.count_acknowledged_results() >= min_trial_count:
                break
            time.sleep(context.rng.uniform(0, 0.5))
            snapshots += _read_snapshots(cluster)
            inject_fault(context)
            pool.wait_for_progress()
            assert all(server.process.poll() is None for server in cluster.servers)
            fault_counts[inject_fault.__name__] += 1
        pool.stop_workers()

        open_ids = [record.id for record in worker.study.history(state="open")]
        assert pending_rewards.keys() <= set(open_ids), "a live worker's lease expired"
        worker.report_rewards(pending_rewards)
        for trial_id in open_ids:  # Otherwise they could expire while the trace is read.
            worker.study.release(trial_id)
        for server in cluster.servers:
            _trigger_snapshot(server, log)
            snapshots += _read_snapshots(cluster)
        stored, commits, stored_events = asyncio.run(_read_stored_study(cluster))
        trace = Trace(
            log_entries=pool.read_log_entries() + log.read_entries(),
            killed_workers=pool.get_killed_worker_names(),
            history=list(worker.study.history()),
            status=worker.study.status(),
            settings=stored.settings,
            outage_state=stored.summary.outage_state,
            events=stored_events,
            commits=commits,
            snapshots=snapshots,
        )
        return CampaignResult(fault_counts, trace)


def _trigger_snapshot(server, log):
    """Commit enough results that `server` saves a snapshot of its in-memory policy."""
    worker = Worker(f"snapshot at {server.address}", server.address, log)
    with worker.client:
        worker.run_bulk_trials(2 * MIN_SNAPSHOT_INTERVAL)  # Held failures add no replay cost.


def _read_snapshots(cluster):
    snapshot = asyncio.run(journal.find_snapshot(cluster, STUDY_NAME))
    return [snapshot] if snapshot else []


async def _read_stored_study(cluster):
    stored = await studies.find_study(cluster, STUDY_NAME)
    commits = await journal.read_commits(cluster, stored.id, range(stored.sequence + 1))
    stored_events = await events.list_events(cluster, stored.id, 0, stored.summary.event_count)
    return stored, list(commits), stored_events


def _generate_fault_sequence(faults, seed):
    """Return an iterator over consecutive random permutations of `faults`."""
    rng = random.Random(seed)  # Not shared with the faults, whose draw counts depend on timing.
    return itertools.chain.from_iterable(rng.sample(faults, len(faults)) for _ in range(10_000))
