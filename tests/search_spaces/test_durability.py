"""Sampled parameters across retries, restarts and replicas."""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from qomax import Int
from qomax.v1 import qomax_pb2 as pb
from qomax_server.service import sampling
from qomax_server.service.commands import StudyWriter
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.store import open_store
from qomax_server.study.arm import Arm
from qomax_server.study.requests import TrialRequest
from qomax_server.study.settings import StudySpec
from tests.search_spaces.spaces import ARMS, compute_loss, list_configurations
from tests.servers import Server

SPEC = StudySpec(arms=[Arm("a", space='{"x":{"type":"float","low":0,"high":1,"when":{}}}')])


def test_repeated_request_and_key_give_the_same_params_after_a_restart(tmp_path, db):
    with Server(tmp_path, db=db) as server, server.create_client() as client:
        study = client.create_study("s", ARMS)
        request = pb.NextArmRequest(study="s", count=3, request_id="first")
        response = server.create_stub().NextArm(request)
        keyed_trial = study.next_arm(key="job")
        keyed_trial.release()
        server.restart()
        assert server.create_stub().NextArm(request) == response
        assert study.next_arm(key="job").params == keyed_trial.params
        expected_params = [json.loads(trial.params_json) for trial in response.trials]
        assert [r.params for r in study.history()] == [*expected_params, keyed_trial.params]
        assert all(expected_params)


def test_restarts_do_not_change_a_seeded_study(tmp_path, db):
    with Server(tmp_path, db=db) as server, server.create_client() as client:
        studies = [client.create_study(name, ARMS, seed=5, direction="minimize") for name in "xy"]
        for study in studies:
            study.optimize(compute_loss, n_trials=30)
        studies[0].optimize(compute_loss, n_trials=370)
        server.restart()  # Replays the journal.
        studies[1].optimize(compute_loss, n_trials=350)
        server.restart()  # Restores a snapshot.
        studies[1].optimize(compute_loss, n_trials=20)
        assert list_configurations(studies[1]) == list_configurations(studies[0])


def test_replicas_share_the_sampler_state(tmp_path, postgres):
    url = postgres.create_database()
    with (
        Server(tmp_path, db=url) as first,
        Server(tmp_path, db=url) as second,
        first.create_client() as first_client,
        second.create_client() as second_client,
    ):
        clients = [first_client, second_client]
        single = first_client.create_study("single", ARMS, seed=2)
        single.optimize(compute_loss, n_trials=60)
        handles = [client.create_study("alternating", ARMS, seed=2) for client in clients]
        for index in range(60):
            handles[index % 2].optimize(compute_loss, n_trials=1)
        assert list_configurations(handles[0]) == list_configurations(single)

        arms = {"a": {"k": Int(1, 60)}}
        handles = [client.create_study("finite", arms, budget=60) for client in clients]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda study: study.optimize(lambda t: t.params["k"]), handles * 4))
        assert sorted(record.params["k"] for record in handles[0].history()) == [*range(1, 61)]


def run_with_writer(run_scenario):
    async def run():
        store = await open_store(":memory:")
        commit_loop = CommitLoop(store, lambda seconds: None)
        commit_task = asyncio.create_task(commit_loop.run())
        writer = StudyWriter(store, commit_loop)
        for name in ("first", "second"):
            await writer.create_study(name, SPEC)
        try:
            await asyncio.wait_for(run_scenario(writer), 60)
        finally:
            commit_task.cancel()
            await store.close()

    asyncio.run(run())


def test_slow_fit_blocks_no_other_call_and_survives_cancellation(monkeypatch):
    fit_started = threading.Event()
    fit_may_finish = threading.Event()
    run_sampling_task = sampling.run_sampling_task

    def block_first_task(task):
        if not fit_started.is_set():
            fit_started.set()
            assert fit_may_finish.wait(60)
        return run_sampling_task(task)

    async def run_scenario(writer):
        request = TrialRequest(request_id="once")
        call = asyncio.create_task(writer.report_and_assign("first", [], request))
        await asyncio.to_thread(fit_started.wait, 60)
        [trial] = (await writer.report_and_assign("second", [], TrialRequest())).trials
        assert "x" in json.loads(trial.params)
        assert await writer.renew_leases("first", ["0-unknown"], 10) == ["0-unknown"]
        assert not call.done()
        call.cancel()
        retry = asyncio.create_task(writer.report_and_assign("first", [], request))
        fit_may_finish.set()
        [trial] = (await retry).trials
        assert trial.number == 0
        assert "x" in json.loads(trial.params)

    monkeypatch.setattr(sampling, "run_sampling_task", block_first_task)
    run_with_writer(run_scenario)


def test_sampler_error_falls_back_to_uniform_sampling(monkeypatch, caplog):
    async def run_scenario(writer):
        [trial] = (await writer.report_and_assign("first", [], TrialRequest())).trials
        assert 0 <= json.loads(trial.params)["x"] <= 1

    monkeypatch.setattr("qomax_server.samplers.gaussian_process.propose", lambda *_, **__: 1 / 0)
    run_with_writer(run_scenario)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("module", ["qomax_server.service.server", "qomax_server.cli.run", "qomax"])
def test_numpy_is_not_loaded_until_a_study_needs_it(module):
    script = f"import sys, {module}; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
