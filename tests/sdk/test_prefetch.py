"""`optimize` with trials that are faster than a round trip, through a real server."""

import asyncio
import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import qomax
from qomax._retry import RetryingStub
from qomax.v1 import qomax_pb2 as pb
from tests.servers import Server, wait_until

ARMS = list("abcde")


def sample_reward(trial):
    return random.Random(trial.seed).paretovariate(1.5 + ARMS.index(trial.arm) / 2)


def build_objective(trial_index, action):
    """Return a fast objective that also calls `action` in one trial."""
    indices = itertools.count()

    def objective(trial):
        if next(indices) == trial_index:
            action()
        return sample_reward(trial)

    return objective


def list_trials(study):
    return [(record.arm, record.seed, record.state, record.reward) for record in study.history()]


def count_states(study):
    return Counter(record.state for record in study.history())


def test_fast_trials_share_calls_and_match_single_calls(server):
    with server.create_client() as client:
        study = client.create_study("bulk", ARMS, seed=1, budget=3000)
        study.optimize(build_objective(1500, lambda: time.sleep(0.1)))
        assert server.get_metrics()["qomax_calls_total", "OK", "Report"] < 600
        reference = client.create_study("single", ARMS, seed=1)
        for _ in range(300):
            trial = reference.next_arm()
            trial.report(sample_reward(trial))
        assert list_trials(study)[:300] == list_trials(reference)

    async def optimize_async():
        async with qomax.AsyncClient(server.address) as client:
            study = await client.create_study("async", ARMS, seed=1, budget=3000)
            await study.optimize(sample_reward)

    asyncio.run(optimize_async())
    with server.create_client() as client:
        assert list_trials(client.study("async")) == list_trials(client.study("bulk"))


def test_a_slow_trial_holds_back_no_result_and_no_trial(shared_server, client, study_name):
    study = client.create_study(study_name, ARMS, policy="tail-rank", budget=3000)
    stub = shared_server.create_stub()

    def get_counts():
        # A raw call, because a call through the SDK would itself send the results.
        arms = stub.GetStudy(pb.GetStudyRequest(study=study_name)).study.arms
        return sum(arm.completed for arm in arms), sum(arm.open for arm in arms)

    study.optimize(build_objective(2500, lambda: wait_until(lambda: get_counts() == (2500, 1))))
    assert count_states(study) == {"completed": 3000}


def test_an_objective_that_reads_or_changes_the_study_sees_every_result(client, study_name):
    study = client.create_study(study_name, ARMS, policy="tail-rank")
    study.optimize(build_objective(2500, lambda: study.set_budget(study.status().spent + 1)))
    assert count_states(study) == {"completed": 2501}


def test_interrupt_sends_the_results_and_returns_the_unstarted_trials(client, study_name):
    def interrupt():
        raise KeyboardInterrupt

    study = client.create_study(study_name, ARMS, policy="tail-rank")
    with pytest.raises(KeyboardInterrupt):
        study.optimize(build_objective(2500, interrupt))
    assert count_states(study) == {"completed": 2500, "released": 1}


@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
def test_no_trial_starts_after_the_target_is_reached(client, study_name, direction, sign):
    study = client.create_study(study_name, ARMS, direction=direction, target=sign * 2500)
    indices = itertools.count(1)
    study.optimize(lambda _: sign * next(indices))
    assert (count_states(study), next(indices)) == ({"completed": 2500}, 2501)


def test_n_trials_is_exact_and_durations_are_the_objectives_own(client, study_name):
    study = client.create_study(study_name, ARMS)
    study.optimize(build_objective(1000, lambda: time.sleep(0.02)), n_trials=1234)
    durations = [record.seconds for record in study.history()]
    assert len(durations) == 1234
    assert durations[1000] >= 0.02 > sorted(durations)[-50]


def test_large_metadata_stays_below_the_request_limit(client, study_name):
    indices = itertools.count()

    def objective(trial):
        if next(indices) >= 3000:
            trial.metadata["log"] = "x" * 250_000
        return sample_reward(trial)

    study = client.create_study(study_name, ["a"], policy="round-robin", budget=3100)
    study.optimize(objective)
    assert study.status().completed == 3100


def test_a_conflict_discards_only_its_own_result(shared_server, client, study_name):
    study = client.create_study(study_name, ARMS, policy="tail-rank", budget=3000)
    stub = shared_server.create_stub()
    indices = itertools.count()

    def objective(trial):
        if next(indices) == 2500:
            stub.Report(pb.ReportRequest(study=study_name, trial_id=trial.id, reward=-1))
        return sample_reward(trial)

    study.optimize(objective)
    assert count_states(study) == {"completed": 3000}
    assert [record.reward for record in study.history()][2500] == -1


def test_several_workers_store_each_result_once_across_server_crashes(tmp_path, db):
    budget = 8000
    reward_by_id = {}

    def objective(trial):
        assert trial.id not in reward_by_id
        reward_by_id[trial.id] = sample_reward(trial)
        if trial.seed % 1000 == 0:
            time.sleep(0.05)  # Withdraws the prefetched trials.
        return reward_by_id[trial.id]

    with Server(tmp_path, db=db) as server, server.create_client() as client:
        study = client.create_study("s", ARMS, budget=budget, seed=1)
        with ThreadPoolExecutor(3) as pool:
            futures = [pool.submit(study.optimize, objective) for _ in range(3)]
            wait_until(lambda: len(reward_by_id) > 4000)
            server.restart()
        assert [future.result() for future in futures] == [None] * 3
        records = list(study.history(state="completed"))
        assert {record.id: record.reward for record in records} == reward_by_id
        assert len({record.seed for record in records}) == budget
        assert (study.status().open, study.status().failed) == (0, 0)


@pytest.mark.parametrize("is_applied", [False, True])
def test_an_interrupted_call_leaves_no_trial_open(client, study_name, monkeypatch, is_applied):
    study = client.create_study(study_name, ARMS, policy="tail-rank")
    call_method = RetryingStub.call_method
    evaluated_ids = []

    async def interrupt_call(stub, backend, method, request, deadline):
        if len(evaluated_ids) < 1000 or not request.HasField("next"):
            return await call_method(stub, backend, method, request, deadline)
        monkeypatch.undo()
        if is_applied:
            await call_method(stub, backend, method, request, deadline)
        raise KeyboardInterrupt

    monkeypatch.setattr(RetryingStub, "call_method", interrupt_call)
    with pytest.raises(KeyboardInterrupt):
        study.optimize(lambda trial: evaluated_ids.append(trial.id) or sample_reward(trial))
    assert count_states(study) == {"completed": len(evaluated_ids)}


def test_a_report_from_another_thread_ends_the_bulk(client, study_name):
    study = client.create_study(study_name, ["a"], target=1)
    indices = itertools.count(1)
    with ThreadPoolExecutor(1) as pool:
        study.optimize(
            lambda trial: pool.submit(trial.report, 1).result() if next(indices) == 300 else 0
        )
    assert count_states(study) == {"completed": 300}


@pytest.mark.parametrize(
    ("deferral_count", "limits"), [(2, {"n_trials": 50}), (10**6, {"timeout": 1})]
)
def test_a_deferred_worker_retries_until_its_limit(
    client, study_name, monkeypatch, deferral_count, limits
):
    study = client.create_study(study_name, ["a"])
    call_method = RetryingStub.call_method
    deferred_counts = []
    deferral = pb.NextArmResponse(wait=True, deferred=True)

    async def defer_request(stub, backend, method, request, deadline):
        next_request = request.next if method == "Report" else request
        if getattr(next_request, "count", 0) < 4 or len(deferred_counts) == deferral_count:
            return await call_method(stub, backend, method, request, deadline)
        deferred_counts.append(next_request.count)
        if method == "NextArm":
            return deferral
        request.ClearField("next")
        await call_method(stub, backend, method, request, deadline)
        return pb.ReportResponse(next=deferral)

    monkeypatch.setattr(RetryingStub, "call_method", defer_request)
    evaluated_ids = []
    study.optimize(lambda trial: evaluated_ids.append(trial.id) or 1, **limits)
    assert set(deferred_counts) == {4}
    assert count_states(study) == {"completed": limits.get("n_trials", len(evaluated_ids))}


def test_a_rejected_request_for_more_trials_loses_no_result(client, study_name, monkeypatch):
    study = client.create_study(study_name, ARMS)
    call_method = RetryingStub.call_method

    async def reject_next(stub, backend, method, request, deadline):
        if method == "Report" and request.HasField("next"):
            request.next.count = 10_001
        return await call_method(stub, backend, method, request, deadline)

    monkeypatch.setattr(RetryingStub, "call_method", reject_next)
    with pytest.raises(qomax.InvalidArgument, match=r"^count: "):
        study.optimize(sample_reward)
    assert count_states(study) == {"completed": 1}


def test_results_are_retried_after_an_interrupt_without_a_server(server, monkeypatch, caplog):
    monkeypatch.setattr("qomax._prefetch.CLOSE_TIMEOUT_SECONDS", 0)
    indices = itertools.count()

    def objective(trial):
        if (index := next(indices)) == 5:
            server.kill()
            monkeypatch.setattr(RetryingStub, "call_method", interrupt_call)
        return index

    call_method = RetryingStub.call_method

    def interrupt_call(*_):
        monkeypatch.setattr(RetryingStub, "call_method", call_method)
        raise KeyboardInterrupt

    monkeypatch.setattr("qomax._prefetch._MAX_BULK_SIZE", 1)
    with server.create_client(retry_seconds=0.01) as client:
        study = client.create_study("s", ["a"])
        with pytest.raises(KeyboardInterrupt):
            study.optimize(objective)
        assert "has not received its last rewards (count 1, from 5.0 to 5.0)" in caplog.text
        with server.start().create_client() as observer:
            wait_until(lambda: count_states(observer.study("s")) == {"completed": 6})
