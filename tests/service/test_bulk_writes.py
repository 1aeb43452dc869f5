"""Bulk statements, arm tables and the cache of open trials store exactly what they are given."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from qomax.v1 import qomax_pb2 as pb
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.store import trials
from qomax_server.study.leases import ExpireLeases, RenewLeases
from qomax_server.study.trial import Trial
from tests.compatibility.databases import execute_sql, run_with_store
from tests.service.replicas import create_study, open_trials, start_replica

TEXTS = "", "NULL", "null", "a\nb\t\\n\"'{,}", "%s ? é \N{GRINNING FACE}", "1e5"
FLOATS = None, 0.0, 1.0, 0.1, 5e-324, -1.7976931348623157e308, 2.0**60


@pytest.mark.parametrize("is_uniform", [False, True])
def test_rows_are_stored_exactly(db, is_uniform):
    rng = random.Random(0)

    def generate_outcomes(count):
        def generate_outcome():
            outcome = {name: rng.choice(FLOATS) for name in ("reward", "cost", "finished")}
            return outcome | {name: rng.choice(TEXTS) for name in ("reason", "metadata")}

        return (
            [generate_outcome()] * count
            if is_uniform
            else [generate_outcome() for _ in range(count)]
        )

    async def write_and_read(store):
        for study_id, count in enumerate([1, 1, 1, 2, 50, 50, 123]):
            rows = [
                Trial(2**40 + 3 * index, "id", 1, rng.choice([None, 7]), 1.5, None, 0, **outcome)
                for index, outcome in enumerate(generate_outcomes(count))
            ]
            updated_rows = [
                replace(row, state="failed", **outcome)
                for row, outcome in zip(rows, generate_outcomes(count), strict=True)
            ]
            for write, expected in (
                (trials.insert_closed_trials, rows),
                (trials.save_outcomes, updated_rows),
            ):
                async with store.begin_transaction() as connection:
                    await write(connection, study_id, expected)
                    assert await trials.list_trials(connection, study_id, range(2**41)) == expected

    run_with_store(db, write_and_read)


def test_commits_of_a_study_with_many_arms_are_small_and_its_status_is_exact(db):
    async def run_scenario():
        async with start_replica(db, run_maintenance=False) as replica:
            await create_study(replica, "s", [f"arm-{index}" for index in range(500)])
            reward_by_arm = {}
            for index in range(40):
                [trial] = await open_trials(replica, "s")
                await replica.Report(pb.ReportRequest(study="s", trial_id=trial.id, reward=index))
                reward_by_arm[trial.arm] = index
            [(length,)] = execute_sql(db, "SELECT length(summary) FROM qomax_studies")
            assert length < 2000

            arms = (await replica.GetStudy(pb.GetStudyRequest(study="s"))).study.arms
            assert {arm.name: arm.best_reward for arm in arms if arm.completed} == reward_by_arm
            assert {arm.name: arm.qomax for arm in arms if arm.HasField("qomax")} == reward_by_arm

    asyncio.run(run_scenario())


def test_cached_trial_does_not_expire_after_another_replica_renews_it(db):
    async def run_scenario():
        async with (
            start_replica(db, run_maintenance=False) as replica,
            asyncio.TaskGroup() as group,
        ):
            other_loop = CommitLoop(replica.store, lambda _: None)
            task = group.create_task(other_loop.run())
            await create_study(replica, "s")
            [trial] = await open_trials(replica, "s", lease_seconds=1e-6)
            await other_loop.submit("s", RenewLeases([trial.id], 600))
            task.cancel()

            assert await replica.commit_loop.submit("s", ExpireLeases([0], 1e9)) == []

    asyncio.run(run_scenario())
