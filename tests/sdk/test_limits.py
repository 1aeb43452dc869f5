"""Limits, costs, subsets, timeouts and best trials, through a real server."""

import asyncio
import math
import threading
import time

import pytest

import qomax
from tests.servers import Server


def test_study_finishes_on_time_with_no_call_after_a_restart(tmp_path, db):
    with Server(tmp_path, db=db) as server, server.create_client() as client:
        study = client.create_study("s", ["a"], max_seconds=1)
        trial_id = study.next_arm(lease_seconds=3600).id
    with Server(tmp_path, db=db) as server, server.create_client() as client:
        study = client.study("s")
        [event] = study.watch()
        assert (event.kind, event.reason) == ("finished", "max_seconds")
        assert (event.time - study.status().started).total_seconds() >= 1
        study.report(trial_id, 1, cost=0.5)
        status = study.status()
        assert (status.finish_reason, status.best.cost, status.cost) == ("max_seconds", 0.5, 0.5)
        study.update(max_seconds=None, max_cost=2)
        study.optimize(lambda trial: trial.report(0, cost=0.5))
        status = study.status()
        assert (status.finish_reason, status.max_seconds, status.spent) == ("max_cost", None, 4)


def test_costs_are_stored_through_every_call(client, study_name):
    study = client.create_study(study_name, ["a"])
    first, second, third, fourth = study.next_arms(4)
    first.fail("refused", cost=1)
    study.fail(second.id, "refused", cost=2)
    study.report_many({third.id: 1, fourth.id: 2}, costs={third.id: 0})

    def objective(trial):
        trial.cost = 4
        raise KeyError

    study.optimize(objective, n_trials=1)
    assert [record.cost for record in study.history()] == [1, 2, 0, None, 4]
    study.void([first.id])
    assert (study.status().cost, study.status().arms["a"].cost) == (7, 7)


@pytest.mark.parametrize("cost", [-1, math.nan, math.inf, "1"])
def test_invalid_cost_is_rejected_by_name_and_loses_no_result(client, study_name, cost, caplog):
    study = client.create_study(study_name, ["a"], max_cost=10)
    trial = study.next_arm()
    for call in (trial.report, trial.fail):
        with pytest.raises(qomax.InvalidArgument, match=r"^cost: "):
            call(1, cost=cost)
    trial.report(1, cost=1)

    def objective(trial):
        trial.cost = cost
        return 2

    study.optimize(objective, n_trials=2)
    best = study.status().best
    assert (best.reward, best.cost, list(best.metadata)) == (2, None, ["cost_error"])
    assert caplog.text.count("does not count towards max_cost") == 1


def test_an_uncaught_rejection_of_the_cost_keeps_the_reward(client, study_name):
    study = client.create_study(study_name, ["a"])
    with pytest.raises(qomax.InvalidArgument, match=r"^cost: "), study.next_arm() as trial:
        trial.report(3, {"model": "x"}, cost=-1)
    study.optimize(lambda trial: trial.report(4, cost=math.nan), n_trials=1)
    records = list(study.history())
    assert [(record.reward, record.cost) for record in records] == [(3, None), (4, None)]
    assert list(records[0].metadata) == ["model", "cost_error"]


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        ([], "arms: the subset is empty"),
        (["a", "z"], "arms: .* no arm 'z'"),
        ("a", "arms: must be"),
    ],
)
def test_invalid_subset_is_rejected_by_name(client, study_name, arms, message):
    study = client.create_study(study_name, ["a", "b"])
    with pytest.raises(qomax.InvalidArgument, match=message):
        study.optimize(lambda _: 1, arms=arms)
    assert list(study.history()) == []


def test_subset_and_retry_after(client, study_name):
    study = client.create_study(study_name, ["cpu", "gpu"])
    study.optimize(lambda trial: trial.seed, arms=iter(["cpu"]), n_trials=50)
    assert {record.arm for record in study.history()} == {"cpu"}
    study.next_arm(arms=["cpu"]).release(retry_after_seconds=3600)
    with pytest.raises(TimeoutError, match="suspended"):
        study.next_arm(arms=["cpu"], timeout=0.05)
    assert {trial.arm for trial in study.next_arms(10)} == {"gpu"}
    status = study.status()
    assert 3600 < (status.arms["cpu"].suspended_until - status.started).total_seconds() < 3900
    assert status.arms["gpu"].suspended_until is None
    study.resume_arm("cpu")
    assert study.status().arms["cpu"].suspended_until is None
    study.optimize(lambda _: -1, arms=["cpu"], n_trials=1, trial_timeout=math.inf)
    assert study.status().completed == 51


def test_trial_timeout_fails_a_hung_function_and_stops_its_thread(client, study_name):
    study = client.create_study(study_name, ["hangs", "spins", "works"], budget=3)
    never_set = threading.Event()
    has_stopped = threading.Event()

    def objective(trial):
        if trial.arm == "hangs":
            never_set.wait()
        try:
            while trial.arm == "spins":
                time.sleep(0.001)
        except SystemExit:
            has_stopped.set()
            raise
        return 1

    study.optimize(objective, trial_timeout=0.3)
    reason = "TimeoutError: the trial ran for longer than trial_timeout=0.3 s"
    reason_by_arm = {record.arm: record.reason for record in study.history()}
    assert reason_by_arm == {"hangs": reason, "spins": reason, "works": None}
    assert has_stopped.wait(10)
    never_set.set()


@pytest.mark.parametrize("is_coroutine", [True, False])
def test_trial_timeout_under_asyncio(shared_server, study_name, is_coroutine):
    async def run_coroutine(trial):
        return await asyncio.sleep(3600 * (trial.arm == "hangs"), 1)

    def run_function(trial):
        return time.sleep(2 * (trial.arm == "hangs")) or 1

    async def run_study():
        async with qomax.AsyncClient(shared_server.address) as client:
            study = await client.create_study(study_name, ["hangs", "works"], budget=2)
            objective = run_coroutine if is_coroutine else run_function
            await study.optimize(objective, trial_timeout=0.3)
            return {record.arm: record.state async for record in study.history()}

    assert asyncio.run(run_study()) == {"hangs": "failed", "works": "completed"}


def test_progress_bar_shows_the_count_and_the_best_reward(client, study_name, capsys):
    study = client.create_study(study_name, ["a"], budget=7)
    rewards = iter(range(7))
    study.optimize(lambda _: next(rewards), n_trials=3, show_progress=True)
    last_line = capsys.readouterr().err.split("\r")[-1]
    assert "3/3" in last_line
    assert "best 2 (a)" in last_line
    study.optimize(lambda _: next(rewards), show_progress=True)
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize("direction", ["maximize", "minimize"])
def test_best_trials_match_the_sorted_history(client, study_name, direction):
    study = client.create_study(study_name, ["a", "b"], direction=direction, policy="round-robin")
    assert study.list_best_trials() == []
    study.report_many({trial.id: trial.seed % 200 for trial in study.next_arms(600)})
    study.next_arm().fail()
    study.void([record.id for record in study.list_best_trials(5)])
    expected = sorted(
        study.history(state="completed"),
        key=lambda record: record.reward,
        reverse=direction == "maximize",
    )
    assert study.list_best_trials() == expected[:10]
    assert study.list_best_trials(100, arm="b") == [r for r in expected if r.arm == "b"][:100]
    for arguments, message in [({"count": 101}, "count: "), ({"arm": "z"}, "arm: ")]:
        with pytest.raises(qomax.InvalidArgument, match=message):
            study.list_best_trials(**arguments)


def test_a_worker_with_exhausted_arms_leaves_the_budget_to_other_workers(client, study_name):
    arms = {"cpu": {"k": qomax.Int(1, 3)}, "gpu": {"rate": qomax.Float(0, 1)}}
    study = client.create_study(study_name, arms, sampler="random", budget=10)
    gpu_trial = study.next_arm(arms=["gpu"])
    study.optimize(lambda trial: trial.params["k"], arms=["cpu"])
    assert study.status().completed == 4  # One repeat shows that the rewards are deterministic.
    gpu_trial.report(0)
    study.optimize(lambda trial: trial.params["k"], arms=["cpu"])
    assert study.status().finish_reason == "budget"


@pytest.mark.parametrize("is_random", [True, False])
def test_an_exhausted_arm_keeps_running_only_if_its_reward_varies(client, study_name, is_random):
    arms = {"best": {"mode": qomax.Int(1, 3)}, "worse": {"rate": qomax.Float(0, 1)}}
    study = client.create_study(study_name, arms, sampler="random", budget=40, seed=1)
    study.optimize(lambda trial: (trial.arm == "best") + is_random * trial.seed / 2**32)
    trial_count = study.status().arms["best"].completed
    assert trial_count > 20 if is_random else trial_count == 4


def test_optimize_closes_a_trial_that_leaves_its_with_block_unreported(client, study_name):
    actions = iter(["return", "skip", "block"])

    def objective(trial):
        with trial:
            action = next(actions)
            while action == "block":
                time.sleep(0.001)
            return 1 if action == "return" else None

    study = client.create_study(study_name, ["a"])
    study.optimize(objective, n_trials=2)
    study.optimize(objective, n_trials=1, trial_timeout=0.1)
    assert [record.state for record in study.history()] == ["completed", "released", "failed"]
    assert study.status().arms["a"].released == 1


def test_trial_timeout_stores_the_failure_and_cost_of_a_trial_inside_async_with(
    shared_server, study_name
):
    async def objective(trial):
        async with trial:
            trial.cost = 2
            await asyncio.sleep(3600)

    async def run_study():
        async with qomax.AsyncClient(shared_server.address) as client:
            study = await client.create_study(study_name, ["a"])
            await study.optimize(objective, n_trials=1, trial_timeout=0.05)
            return [(record.state, record.cost) async for record in study.history()]

    assert asyncio.run(run_study()) == [("failed", 2)]


def test_optimize_raises_if_a_broken_objective_exhausts_max_cost(client, study_name):
    def objective(trial):
        trial.cost = 1
        raise NameError("typo")

    study = client.create_study(study_name, ["a"], max_cost=12)
    with pytest.raises(NameError, match="finished with no reward"):
        study.optimize(objective)
    assert study.status().finish_reason == "max_cost"


@pytest.mark.parametrize("name", ["n_trials", "timeout"])
@pytest.mark.parametrize("value", ["3", math.nan])
def test_invalid_limit_of_optimize_is_rejected_by_name(client, study_name, name, value):
    with pytest.raises(qomax.InvalidArgument, match=f"^{name}: must be a number"):
        client.study(study_name).optimize(lambda _: 1, **{name: value})


def test_an_exhausted_arm_resumes_when_its_space_becomes_continuous(client, study_name):
    arms = {"a": {"k": qomax.Int(1, 2)}, "b": {"rate": qomax.Float(0, 1)}}
    study = client.create_study(study_name, arms, sampler="random", policy="round-robin")
    study.optimize(lambda _: 1, n_trials=12)
    assert study.status().arms["a"].completed == 3
    study.update_search_space("a", {"k": qomax.Float(1, 2)})
    assert study.next_arm().arm == "a"
