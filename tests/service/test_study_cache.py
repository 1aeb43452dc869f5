"""Eviction and reloading of in-memory studies."""

import asyncio

from qomax_server.service import study_cache
from qomax_server.service.commands import StudyWriter
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.store import open_store
from qomax_server.study.arm import Arm
from qomax_server.study.requests import TrialRequest, TrialResult
from qomax_server.study.settings import StudySpec


def test_evicted_study_reloads_with_the_same_decisions(monkeypatch):
    async def run_scenario():
        store = await open_store(":memory:")
        commit_loop = CommitLoop(store, lambda seconds: None)
        commit_task = asyncio.create_task(commit_loop.run())
        writer = StudyWriter(store, commit_loop)

        async def run_study(name, expected_cache_size):
            await writer.create_study(name, StudySpec(arms=[Arm("a"), Arm("b")], seed=1))
            arms = []
            results = []
            for _ in range(300):
                [trial] = (await writer.report_and_assign(name, results, TrialRequest())).trials
                arms.append(trial.arm)
                results = [TrialResult.from_reward(trial.id, trial.seed)]
                commit_loop.study_cache.evict_idle_studies()
                assert len(commit_loop.study_cache) == expected_cache_size
            return arms

        expected_arms = await run_study("cached", expected_cache_size=1)
        monkeypatch.setattr(study_cache, "IDLE_TIMEOUT_SECONDS", -1)
        assert await run_study("evicted", expected_cache_size=0) == expected_arms
        commit_task.cancel()
        await store.close()

    asyncio.run(run_scenario())
