"""The optimize loop, and the parity of the blocking and asyncio classes."""

import asyncio
import inspect
import json
import pickle
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import qomax
from qomax import _outages, _sync


def build_objective(failing_arms=()):
    def objective(trial):
        if trial.arm in failing_arms:
            raise KeyError("typo")
        return trial.seed

    return objective


def test_slow_trials_use_one_round_trip_each(server):
    with server.create_client() as client:
        study = client.create_study("s", ["a", "b"])
        study.optimize(lambda trial: time.sleep(0.04) or trial.seed, n_trials=10)
        assert (study.status().completed, study.status().open) == (10, 0)
    metrics = server.get_metrics()
    assert [metrics["qomax_calls_total", "OK", method] for method in ("NextArm", "Report")] == [
        1,
        10,
    ]


def test_timeout_stops_loop_while_waiting_for_budget(client, study_name):
    study = client.create_study(study_name, ["a"], budget=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(study.next_arm).result()
        study.optimize(build_objective(), timeout=0.2)
        assert study.status().completed == 0


@pytest.fixture
def short_outage_timeout(monkeypatch):
    monkeypatch.setattr(_outages, "NEW_STUDY_TIMEOUT_SECONDS", 0.1)


@pytest.mark.usefixtures("short_outage_timeout")
@pytest.mark.parametrize("arms", ["a", "abc", "abcdefghijklmnopqrst"])
def test_broken_objective_stops_worker_and_uses_no_budget(client, study_name, arms, caplog):
    study = client.create_study(study_name, list(arms), policy="qomax-sda", budget=500)
    with pytest.raises(KeyError, match="typo") as exc_info:
        study.optimize(build_objective(failing_arms=list(arms)))
    assert "qomax stopped this worker" in exc_info.value.__notes__[0]
    status = study.status()
    assert (status.failed, status.open, status.spent) == (0, 0, 0)
    [outage] = status.outages
    assert (outage.arm, outage.host) == (None, None)
    assert [record.state for record in study.history()] == ["voided"] * outage.failures
    assert outage.failures <= 20
    assert "KeyError: 'typo'" in caplog.text


def test_broken_objective_stops_worker_that_only_pulls_leader(shared_server, study_name):
    with shared_server.create_client(retry_seconds=0.1) as client:
        study = client.create_study(study_name, ["good", "poor"])
        study.optimize(lambda trial: trial.seed * (trial.arm == "good"), n_trials=200)
        with pytest.raises(KeyError):
            study.optimize(build_objective(failing_arms=["good", "poor"]))
        status = study.status()
    assert (status.failed, status.spent) == (0, 200)
    assert 0 < sum(arm.voided for arm in status.arms.values()) <= 20


@pytest.mark.usefixtures("short_outage_timeout")
def test_objective_returning_none_is_an_error(client, study_name):
    with pytest.raises(qomax.InvalidArgument, match="reward: must be a number, not None"):
        client.create_study(study_name, ["a", "b"]).optimize(lambda trial: None)


@pytest.mark.parametrize("failing_arms", [["x"], ["x", "y"]])
def test_failing_arms_do_not_stop_worker(client, study_name, failing_arms):
    study = client.create_study(study_name, ["good", *failing_arms], policy="qomax-sda", budget=150)
    study.optimize(build_objective(failing_arms=failing_arms))
    status = study.status()
    assert status.finished
    assert all(status.arms[arm].failed >= 10 for arm in failing_arms)


def test_expected_failures_use_budget(client, study_name):
    study = client.create_study(study_name, ["a"], budget=30)
    study.optimize(lambda trial: trial.fail("diverged", expected=True))
    assert [(r.state, r.reason) for r in study.history()] == [("failed", "diverged")] * 30


@pytest.mark.usefixtures("short_outage_timeout")
def test_failures_without_exception_raise_worker_stopped(client, study_name):
    study = client.create_study(study_name, ["a"], budget=30)
    with pytest.raises(qomax.WorkerStopped, match="diverged"):
        study.optimize(lambda trial: trial.fail("diverged"))
    assert study.status().spent == 0


@pytest.mark.parametrize(("depth", "is_stored"), [(100, True), (101, False), (150, False)])
def test_reward_is_stored_despite_deep_metadata(client, study_name, depth, is_stored):
    def objective(trial):
        trial.metadata["text"] = '\\"[' * 200
        trial.metadata["tree"] = json.loads("[" * (depth - 1) + "]" * (depth - 1))
        return 3

    study = client.create_study(study_name, ["a"], budget=1)
    study.optimize(objective)
    assert study.status().best.reward == 3
    assert ("tree" if is_stored else "metadata_error") in study.status().best.metadata


def test_failed_trials_memory_is_freed_before_next_trial(client, study_name):
    class Model:
        def fit(self):
            self.cycle = self
            raise MemoryError

    models = weakref.WeakSet()

    def objective(trial):
        if trial.id.startswith("0-"):
            models.add(model := Model())
            model.fit()
        return len(models)

    study = client.create_study(study_name, ["a"], budget=2)
    study.optimize(objective)
    assert [record.reward for record in study.history()] == [None, 0]


@pytest.mark.parametrize("loop", ["optimize", "with"])
@pytest.mark.parametrize("outcome", ["return", "raise"])
def test_caught_sigint_releases_trial_and_stops_worker(client, study_name, loop, outcome):
    def objective(trial):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        if outcome == "raise":
            raise ValueError("the model is not fitted")
        return 1

    def run_worker():
        if loop == "optimize":
            study.optimize(objective)
        else:
            with study.next_arm() as trial:
                trial.report(objective(trial))

    study = client.create_study(study_name, ["a"], budget=1)
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_worker()
    finally:
        assert signal.signal(signal.SIGINT, original_handler) is signal.default_int_handler
    study.optimize(lambda trial: 1)
    assert [record.state for record in study.history()] == ["released", "completed"]


def test_reward_is_stored_despite_invalid_metadata(client, study_name):
    def objective(trial):
        trial.metadata["model"] = object()
        return 3

    study = client.create_study(study_name, ["a"], budget=1)
    study.optimize(objective)
    assert study.status().best.reward == 3
    assert "object is not JSON" in study.status().best.metadata["metadata_error"]


@pytest.mark.parametrize("class_name", ["Client", "Study", "Trial"])
def test_async_class_has_same_public_members(class_name):
    def list_public_members(cls):
        return {name for name in dir(cls) if not name.startswith("_")}

    assert list_public_members(getattr(qomax, f"Async{class_name}")) == list_public_members(
        getattr(qomax, class_name)
    )


@pytest.mark.parametrize(
    "cls",
    [qomax.Client, qomax.Study, qomax.Trial, qomax.AsyncClient, qomax.AsyncStudy, qomax.AsyncTrial],
)
def test_methods_have_public_names_docstrings_and_signatures(cls):
    for name, method in vars(cls).items():
        if not name.startswith("_"):
            assert method.__qualname__ == f"{cls.__name__}.{name}"
            assert pickle.loads(pickle.dumps(method)) is method
            assert method.__doc__
            assert inspect.signature(method).return_annotation is not inspect.Signature.empty


@pytest.mark.parametrize("client_type", [qomax.Client, qomax.AsyncClient])
def test_type_error_names_public_method(shared_server, client_type):
    study = client_type(shared_server.address).study("s")
    with pytest.raises(TypeError, match=rf"^{type(study).__name__}\.next_arm\(\) takes 1 "):
        study.next_arm(5)
    with pytest.raises(TypeError, match=rf"^{type(study).__name__}\.history\(\) takes 1 "):
        study.history("failed")


def test_tasks_share_study_and_cancelled_task_releases_trial(shared_server, study_name):
    async def objective(trial):
        await asyncio.sleep(0)
        return trial.seed

    async def run_scenario():
        async with qomax.AsyncClient(shared_server.address) as client:
            study = await client.create_study(study_name, ["a", "b"], budget=60)
            started_event = asyncio.Event()

            async def block_forever(trial):
                started_event.set()
                await asyncio.Event().wait()

            cancelled_task = asyncio.create_task(study.optimize(block_forever))
            await started_event.wait()
            cancelled_task.cancel()
            with pytest.raises(ZeroDivisionError):
                async with await study.next_arm():
                    raise ZeroDivisionError

            async def collect_events():
                return [event async for event in study.watch()]

            events, *_ = await asyncio.gather(
                collect_events(), *(study.optimize(objective) for _ in range(8))
            )
            return events, await study.status(), [record.state async for record in study.history()]

    events, status, states = asyncio.run(run_scenario())
    assert states == ["released", "failed"] + ["completed"] * 59
    assert [event.trial_id for event in events if event.kind == "best"][-1] == status.best.id
    assert events[-1].kind == "finished"


def test_timeout_error_of_a_signal_handler_is_not_mistaken_for_the_deadline(
    client, study_name, monkeypatch
):
    def raise_timeout(seconds):
        raise TimeoutError("alarm")

    study = client.create_study(study_name, ["a"])
    study.pause_arm("a")
    monkeypatch.setattr(_sync, "time", SimpleNamespace(sleep=raise_timeout))
    with pytest.raises(TimeoutError, match="alarm"):
        study.optimize(build_objective(), timeout=60)


def test_valid_metadata_entries_are_stored_despite_invalid_ones(client, study_name):
    def objective(trial):
        trial.metadata.update(counts=[{np.int64(3): 1}], model=object(), text="x" * 2**18, path="m")
        return 1

    study = client.create_study(study_name, ["a"], budget=1)
    study.optimize(objective)
    metadata = study.status().best.metadata
    assert "object is not JSON" in metadata.pop("metadata_error")
    assert metadata == {"counts": [{"3": 1}], "path": "m"}


def test_repeated_releases_are_logged_once(client, study_name, caplog):
    client.create_study(study_name, ["a"]).optimize(lambda trial: trial.release(), n_trials=25)
    assert caplog.text.count("has released 20 trials, the latest of arm 'a'") == 1


def test_report_by_the_objective_stores_its_own_duration(client, study_name, monkeypatch):
    study = client.create_study(study_name, ["a"], budget=1)
    monkeypatch.setattr(time, "perf_counter", lambda: 7.0)
    study.optimize(lambda trial: trial.report(1))
    assert study.status().best.seconds == 0
