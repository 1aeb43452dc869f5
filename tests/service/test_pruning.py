"""Pruning bounds the journal and the idempotency keys, and loses no result."""

import asyncio

import pytest

from qomax.v1 import qomax_pb2 as pb
from qomax_server.errors import Conflict
from qomax_server.service import pruning as pruning_loop
from qomax_server.store import journal, pruning, recovery, studies
from tests.compatibility.databases import execute_sql
from tests.service.replicas import create_study, open_trials, poll_until, start_replica

DAY = 24 * 3600
ARMS = [f"arm-{index}" for index in range(40)]
BEST_ARM = ARMS[3]


@pytest.fixture(autouse=True)
def lower_thresholds(monkeypatch):
    monkeypatch.setattr(pruning, "MIN_PRUNED_SIZE", 2000)
    monkeypatch.setattr(journal, "MAX_CATCH_UP_COMMITS", 2)
    monkeypatch.setattr(pruning_loop, "_POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(pruning_loop, "_IDLE_SECONDS_PER_WORK_SECOND", 0)


async def run_trials(replica, call_count, count=500, **fields):
    for index in range(call_count):
        trials = await open_trials(
            replica, "s", count=count, request_id=f"{count}-{index}", **fields
        )
        results = [
            pb.Result(trial_id=trial.id, reward=trial.seed / 2**31 + (trial.arm == BEST_ARM))
            for trial in trials
        ]
        await replica.Report(pb.ReportRequest(study="s", results=results))


async def get_status(replica):
    return (await replica.GetStudy(pb.GetStudyRequest(study="s"))).study


def add_age(db, seconds):
    execute_sql(db, f"UPDATE qomax_receipts SET created = created - {seconds}")
    execute_sql(db, f"UPDATE qomax_studies SET prune_time = prune_time - {seconds}")


async def prune_due_studies(store):
    while name := await pruning.claim_due_study(store):
        async for _ in pruning.prune_study(store, name):
            pass


def list_keys(db):
    """Return the keys, with only the prefix of an enqueued trial's hash."""
    keys = [key for (key,) in execute_sql(db, "SELECT name FROM qomax_receipts")]
    return {"e:" if key.startswith("e:") else key for key in keys}


def test_only_keys_that_no_call_needs_are_pruned(db):
    async def generate_import():
        records = [pb.TrialRecord(id="imported", arm="a", reward=1)]
        yield pb.ImportTrialsRequest(study="s", trials=records, last=True)

    async def run_scenario():
        async with start_replica(db, run_maintenance=False) as replica:
            await create_study(replica, "s")
            await replica.ImportTrials(generate_import())
            await replica.EnqueueTrial(pb.EnqueueTrialRequest(study="s", arm="a"))
            await replica.UpdateStudy(pb.UpdateStudyRequest(study="s", budget=9, request_id="r"))
            await run_trials(replica, 1, count=1, key="completed")
            [released] = await open_trials(replica, "s", key="released")
            await replica.Report(pb.ReportRequest(study="s", trial_id=released.id, release=True))
            open_trial = await open_trials(replica, "s", request_id="open")
            all_keys = list_keys(db)

            await prune_due_studies(replica.store)
            assert list_keys(db) == all_keys

            add_age(db, DAY)
            await run_trials(replica, 1, count=2)
            await prune_due_studies(replica.store)
            assert all_keys - list_keys(db) == {"n:1-0", "k:completed"}
            assert "n:2-0" in list_keys(db)

            add_age(db, 30 * DAY)
            await prune_due_studies(replica.store)
            assert list_keys(db) == {"i:imported", "e:", "k:released", "n:open"}
            assert await open_trials(replica, "s", request_id="open") == open_trial
            assert await open_trials(replica, "s", key="released") == [released]

    asyncio.run(run_scenario())


def test_pruned_study_survives_void_and_loss_of_snapshot(db, monkeypatch):
    monkeypatch.setattr(pruning_loop, "_MIN_STABLE_SECONDS", 0)

    async def is_pruned():
        query = "SELECT count(*) FROM qomax_changes WHERE sequence <= 20"
        return execute_sql(db, query) == [(0,)]

    async def run_scenario():
        async with start_replica(db) as replica:
            await create_study(replica, "s", ARMS)
            await run_trials(replica, 15)
            await replica.UpdateStudy(pb.UpdateStudyRequest(study="s", pause_arms=[ARMS[0]]))
            [open_trial] = await open_trials(replica, "s")
            status = await get_status(replica)
            best_request = pb.ListBestTrialsRequest(study="s", count=3)
            best_trials = (await replica.ListBestTrials(best_request)).trials
            add_age(db, DAY)
            await poll_until(is_pruned)

        execute_sql(db, "UPDATE qomax_snapshots SET body = substr(body, 1, 30)")
        async with start_replica(db, run_maintenance=False) as replica:
            assert (await replica.ListBestTrials(best_request)).trials == best_trials
            assert (await get_status(replica)).best == status.best
            await replica.VoidTrials(pb.VoidTrialsRequest(study="s", trial_ids=[status.best.id]))
            await replica.Report(pb.ReportRequest(study="s", trial_id=open_trial.id, reward=0))

            new_status = await get_status(replica)
            assert new_status.best == best_trials[1]
            assert (new_status.spent, new_status.leader) == (7500, BEST_ARM)
            arms = [trial.arm for trial in await open_trials(replica, "s", count=200)]
            assert max(ARMS, key=arms.count) == BEST_ARM
            assert ARMS[0] not in arms

    asyncio.run(run_scenario())


def test_reconstruction_does_not_wait_for_arm_in_outage(tmp_path):
    db = str(tmp_path / "qomax.db")

    async def run_scenario():
        async with start_replica(db, run_maintenance=False) as replica:
            request = pb.CreateStudyRequest(study="s", arms=[{"name": a} for a in ARMS[:4]], seed=1)
            await replica.CreateStudy(request)
            await run_trials(replica, 2, count=20)
            for count in [20] * 30 + [500] * 6:
                results = [
                    pb.Result(trial_id=trial.id, failure="error")
                    if trial.arm == ARMS[0]
                    else pb.Result(
                        trial_id=trial.id, reward=trial.seed / 2**31 + (trial.arm == BEST_ARM)
                    )
                    for trial in await open_trials(replica, "s", count=count)
                ]
                await replica.Report(pb.ReportRequest(study="s", results=results))
            stored = await studies.read_study(replica.store, "s")
            assert [outage.arm for outage in stored.summary.outage_state.outages] == [0]

            study = await recovery._reconstruct_study(replica.store, stored)

            stats = study.policy_state.policy.get_stats()
            assert stats.leader == ARMS.index(BEST_ARM)
            assert stats.queued_value_count < 1000

    asyncio.run(run_scenario())


def test_reconstruction_does_not_wait_for_exhausted_arm(tmp_path):
    spaces = [{"int_range": {"low": 1, "high": 3}}, *[{"float_range": {"high": 1}}] * 3]
    arms = [
        pb.Arm(name=name, space=[pb.Parameter(name="x", **space)])
        for name, space in zip(ARMS, spaces, strict=False)
    ]

    async def run_scenario():
        async with start_replica(str(tmp_path / "qomax.db"), run_maintenance=False) as replica:
            await replica.CreateStudy(
                pb.CreateStudyRequest(
                    study="s", arms=arms, policy="qomax-sda", sampler="random", seed=1
                )
            )
            for count in [20] * 5 + [500] * 5:
                results = [
                    pb.Result(
                        trial_id=trial.id,
                        reward=trial.seed / 2**31 * (trial.arm != ARMS[0])
                        + (trial.arm == BEST_ARM),
                    )
                    for trial in await open_trials(replica, "s", count=count)
                ]
                await replica.Report(pb.ReportRequest(study="s", results=results))
            stored = await studies.read_study(replica.store, "s")
            assert stored.summary.arms[0].completed == 4

            study = await recovery._reconstruct_study(replica.store, stored)

            stats = study.policy_state.policy.get_stats()
            assert stats.leader == ARMS.index(BEST_ARM)
            assert stats.queued_value_count < 1000

    asyncio.run(run_scenario())


def test_reconstruction_restarts_if_another_replica_commits(db, monkeypatch):
    reconstruct_study = recovery._reconstruct_study

    async def run_scenario():
        async with start_replica(db, run_maintenance=False) as replica:

            async def reconstruct_and_commit(store, stored):
                monkeypatch.setattr(recovery, "_reconstruct_study", reconstruct_study)
                await run_trials(replica, 1, count=7)
                return await reconstruct_study(store, stored)

            await create_study(replica, "s", ARMS[:4])
            await run_trials(replica, 5)
            add_age(db, DAY)
            await prune_due_studies(replica.store)
            execute_sql(db, "DELETE FROM qomax_snapshots")
            monkeypatch.setattr(recovery, "_reconstruct_study", reconstruct_and_commit)

            stored, study = await recovery.rebuild_study(replica.store, "s")

            assert stored.sequence == (await studies.read_study(replica.store, "s")).sequence
            assert sum(study.policy_state.policy.pull_counts) == 2507

    asyncio.run(run_scenario())


def test_staged_trials_are_pruned_once_their_import_is_overdue(db, monkeypatch):
    """The import is stalled instead of killed, to check that it cannot publish deleted rows."""
    resume_event = asyncio.Event()

    async def generate_import(trial_ids, *, is_stalled):
        records = [pb.TrialRecord(id=trial_id, arm="a", reward=1) for trial_id in trial_ids]
        yield pb.ImportTrialsRequest(study="s", trials=records)
        if is_stalled:
            await resume_event.wait()
        yield pb.ImportTrialsRequest(study="s", last=True)

    async def has_row_count(count):
        return execute_sql(db, "SELECT count(*) FROM qomax_trials") == [(count,)]

    async def run_scenario():
        async with start_replica(db, run_maintenance=False) as replica:
            await create_study(replica, "s")
            await replica.ImportTrials(generate_import(["kept"], is_stalled=False))
            requests = generate_import(map(str, range(600)), is_stalled=True)
            task = asyncio.create_task(replica.ImportTrials(requests))
            await poll_until(lambda: has_row_count(601))
            add_age(db, DAY)
            await prune_due_studies(replica.store)
            assert await has_row_count(601)

            monkeypatch.setattr(pruning, "IMPORT_TIMEOUT_SECONDS", 0)
            add_age(db, DAY)
            await prune_due_studies(replica.store)
            assert await has_row_count(1)
            assert list_keys(db) == {"i:kept"}

            resume_event.set()
            with pytest.raises(Conflict):
                await task
            await replica._writer.wait_for_cleanups()
            await replica.ImportTrials(generate_import(["kept", "7"], is_stalled=False))
            assert (await get_status(replica)).arms[0].completed == 2

    asyncio.run(run_scenario())


def test_pruning_waits_after_startup(db):
    async def run_scenario():
        async with start_replica(db) as replica:
            await create_study(replica, "s")
            await run_trials(replica, 1, count=1)
            add_age(db, 2 * DAY)
            await asyncio.sleep(0.1)
            assert await pruning.claim_due_study(replica.store) == "s"
            assert await pruning.claim_due_study(replica.store) is None

    asyncio.run(run_scenario())
