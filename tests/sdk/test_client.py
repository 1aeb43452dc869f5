"""The blocking SDK, against a real server."""

import math
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from itertools import islice

import grpc
import numpy as np
import psutil
import pytest

import qomax
import qomax_server
from qomax._retry import generate_retry_delays
from qomax.v1 import qomax_pb2 as pb
from tests.ports import reserve_port
from tests.servers import wait_until


def list_states(study):
    return [record.state for record in study.history()]


def test_next_arm_loop_finishes_study(client, study_name):
    study = client.create_study(
        study_name, ["svm", "forest", "knn"], budget=30, direction="minimize"
    )
    while trial := study.next_arm():
        trial.metadata["length"] = len(trial.arm)
        trial.report(-len(trial.arm), {"seed": trial.seed})
    status = study.status()
    assert (status.finished, status.completed, status.open) == (True, 30, 0)
    assert (status.best.arm, status.best.reward, status.leader) == ("forest", -6, "forest")
    assert status.best.metadata == {"length": 6, "seed": status.best.seed}
    assert status.arms["svm"].best_reward == -3
    assert status.arms["svm"].seconds > 0


def test_each_trial_has_its_own_copy_of_params(client, study_name):
    first_trial, second_trial = client.create_study(study_name, {"a": {"depth": [3]}}).next_arms(2)
    first_trial.params["depth"].append(4)
    assert second_trial.params == {"depth": [3]}


def test_numpy_and_decimal_values_are_converted(client, study_name):
    study = client.create_study(
        study_name, np.array(["a"]), budget=np.int64(9), target=np.float32(99)
    )
    metadata = {"n": np.int64(2**62), "x": np.float32(0.5), "v": np.arange(2), "d": Decimal("1.5")}
    study.next_arm().report(np.float32(0.25), metadata | {"ok": np.True_, "loss": math.inf})
    best = study.status().best
    assert best.reward == 0.25
    assert best.metadata == {
        "n": 2**62,
        "x": 0.5,
        "v": [0, 1],
        "d": 1.5,
        "ok": True,
        "loss": math.inf,
    }
    assert type(best.metadata["n"]) is int


def test_invalid_argument_error_names_field_and_trial_stays_open(client, study_name):
    study = client.create_study(study_name, ["a"])
    trial = study.next_arm()
    for field, call in [
        ("reward", lambda: trial.report("0.5")),
        ("reward", lambda: trial.report(None)),
        ("reward", lambda: trial.report(np.ones(2))),
        ("metadata", lambda: trial.report(1, {"model": object()})),
        ("metadata", lambda: trial.report(1, ["a"])),
        ("metadata", lambda: trial.report(1, {"log": "x" * 2**18})),
        ("trial_id", lambda: study.report(7, 1)),
        ("count", lambda: study.next_arms(1.5)),
        ("state", lambda: list(study.history(state="done"))),
        ("arms", lambda: client.create_study("other", "abc")),
        ("arms", lambda: client.create_study("other", [1, 2])),
        ("budget", lambda: client.create_study("other", ["a"], budget=1.5)),
        ("seed", lambda: client.create_study("other", ["a"], seed=2**64)),
        ("direction", lambda: client.create_study("other", ["a"], direction="max")),
        ("study", lambda: client.get_study("\ud800")),
        ("address", lambda: qomax.Client("http://localhost:1")),
        ("the request has", lambda: study.report("x" * 2**24, 1)),
    ]:
        with pytest.raises(qomax.InvalidArgument, match=f"^{field}"):
            call()
    trial.report(1)
    with pytest.raises(qomax.Conflict):
        trial.report(2)


def test_any_mapping_is_merged_over_trial_metadata(client, study_name):
    study = client.create_study(study_name, ["a"])
    trial = study.next_arm()
    trial.metadata.update(kept=1, replaced=1)
    trial.report(1, frozendict(replaced=2))
    assert study.status().best.metadata == {"kept": 1, "replaced": 2}


def test_duration_is_zero_after_clock_is_set_back():
    message = pb.TrialRecord(state=pb.TRIAL_STATE_COMPLETED, started=3600, finished=1)
    assert qomax.Record.from_message(message).seconds == 0


def test_joining_finished_study_logs_warning(client, study_name, caplog):
    client.create_study(study_name, ["a"], budget=1).optimize(lambda trial: 1)
    assert not caplog.text
    client.create_study(study_name, ["a"], budget=1)
    assert "already finished" in caplog.text


def test_context_manager_closes_trial(client, study_name):
    study = client.create_study(study_name, ["a"])
    for error in (ValueError("invalid \udcff byte"), KeyboardInterrupt(), SystemExit()):
        with pytest.raises(type(error)), study.next_arm():
            raise error
    with study.next_arm():
        pass
    with study.next_arm() as trial:
        trial.report(1)
    assert list_states(study) == ["failed", "released", "released", "released", "completed"]
    assert next(study.history()).reason == r"ValueError: invalid \udcff byte"


def test_next_arm_waits_only_for_trials_of_other_threads(client, study_name):
    study = client.create_study(study_name, ["a"], budget=1)
    open_trial = study.next_arm()
    assert study.next_arm() is None
    assert study.next_arms(3) == []
    with ThreadPoolExecutor() as pool:
        with pytest.raises(TimeoutError):
            pool.submit(study.next_arm, timeout=0.1).result()
        next_arm_future = pool.submit(study.next_arm)
        open_trial.release()
        assert next_arm_future.result().id != open_trial.id


def test_next_arm_waits_after_another_client_closes_callers_trial(
    shared_server, client, study_name
):
    study = client.create_study(study_name, ["a"], budget=2)
    delegated_trial = study.next_arm(lease_seconds=600)
    with shared_server.create_client() as other_client, ThreadPoolExecutor(1) as pool:
        other_client.get_study(study_name).report(delegated_trial.id, 1)
        pool.submit(other_client.get_study(study_name).next_arm).result()
        with pytest.raises(TimeoutError):
            study.next_arm(timeout=0.1)


def test_close_releases_only_renewable_unshared_trials(shared_server, client, study_name):
    with shared_server.create_client() as closing_client:
        study = closing_client.create_study(study_name, ["a"])
        study.next_arm()
        study.next_arm(lease_seconds=600)
        with study.next_arm(key="ranks"):
            pass
    assert list_states(client.get_study(study_name)) == ["released", "open", "open"]
    with pytest.raises(qomax.Error, match="closed"):
        study.status()


@pytest.mark.parametrize(
    "statement", ["study.optimize(block_worker)", "block_worker(study.next_arm())"]
)
def test_sigint_releases_trial(shared_server, client, study_name, statement):
    script = f"""
import sys, time, qomax
def block_worker(trial):
    print(flush=True)
    for _ in range(6000):  # A single long sleep would miss a signal delivered just before it.
        time.sleep(0.01)
study = qomax.Client().create_study(sys.argv[1], ["a"])
{statement}"""
    with shared_server.start_python(script, study_name, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        worker.send_signal(signal.SIGINT)
    assert list_states(client.get_study(study_name)) == ["released"]


def test_history_is_paginated_filtered_and_resumable(client, study_name):
    study = client.create_study(study_name, ["a"])
    trials = study.next_arms(2500)
    study.report_many({trial.id: math.nan if trial is trials[-1] else 1 for trial in trials})
    assert [record.id for record in study.history()] == [trial.id for trial in trials]
    assert [record.id for record in study.history(state="failed")] == [trials[-1].id]
    assert len(list(study.history(start=trials[700].id))) == 1800


def test_list_studies_reads_every_page(server):
    with server.create_client() as client:
        names = [client.create_study(f"{index:03}", ["a"]).name for index in range(205)]
        assert [study.name for study in client.list_studies()] == names


def test_client_study_and_trial_are_picklable(client, study_name):
    study = client.create_study(study_name, ["a"])
    pickled = pickle.dumps((client, study, study.next_arm()))
    client_copy, study_copy, trial_copy = pickle.loads(pickled)
    trial_copy.report(1)
    assert client_copy.get_study(study_name).status() == study_copy.status() == study.status()
    assert pickle.loads(pickle.dumps(study.status))().completed == 1


def test_unreachable_server_raises_unavailable():
    with pytest.raises(qomax.Unavailable, match="qomax serve"):
        qomax.Client(f"127.0.0.1:{reserve_port()}", connect_seconds=0.2).list_studies()


def test_client_retries_until_retry_timeout(server, caplog):
    long_timeout_client = server.create_client(connect_seconds=0, retry_seconds=600)
    short_timeout_client = server.create_client(connect_seconds=0, retry_seconds=0.2)
    assert long_timeout_client.list_studies() == short_timeout_client.list_studies() == []
    server.kill()
    with pytest.raises(qomax.Unavailable, match="has been unavailable"):
        short_timeout_client.list_studies()
    threading.Timer(0.5, server.start).start()
    assert long_timeout_client.list_studies() == []
    assert "Retrying" in caplog.text


def test_backoff_grows_slower_for_unavailable_than_for_overload():
    unavailable_delays = list(islice(generate_retry_delays(grpc.StatusCode.UNAVAILABLE), 30))
    overload_delays = list(islice(generate_retry_delays(grpc.StatusCode.RESOURCE_EXHAUSTED), 30))
    assert sum(unavailable_delays[:15]) < 1.5
    assert all(0.5 <= delay <= 1 for delay in unavailable_delays[22:] + overload_delays[6:])


def test_client_fails_over_and_ignores_http_proxy(shared_server, monkeypatch):
    unreachable_address = f"127.0.0.1:{reserve_port()}"
    for variable in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(variable, f"http://{unreachable_address}")
    monkeypatch.delenv("no_proxy", raising=False)
    for _ in range(5):
        with (
            qomax.Client(f"{unreachable_address}, {shared_server.address}") as client,
            pytest.raises(qomax.NotFound),
        ):
            client.get_study("absent")


def test_local_server_stops_on_close_and_persists_studies(tmp_path):
    existing_children = set(psutil.Process().children())
    with qomax_server.local(tmp_path / "local.db") as client:
        [server] = set(psutil.Process().children()) - existing_children
        client.create_study("s", ["a"], budget=3).optimize(lambda trial: 1)
        pickle.loads(pickle.dumps(client)).close()
        assert len(client.list_studies()) == 1
        with pytest.raises(qomax.Unavailable, match="another server"):
            qomax_server.local(tmp_path / "local.db")
    assert not server.is_running()
    with qomax_server.local(tmp_path / "local.db") as client:
        assert client.get_study("s").status().completed == 3


@pytest.mark.parametrize(
    ("option", "error_type"), [("lease_seconds", qomax.InvalidArgument), ("unknown", TypeError)]
)
def test_invalid_option_stops_local_server(tmp_path, option, error_type):
    existing_children = set(psutil.Process().children())
    with pytest.raises(error_type, match=option):
        qomax_server.local(tmp_path / "local.db", **{option: 0})
    assert set(psutil.Process().children()) <= existing_children


def test_local_server_stops_when_parent_is_killed():
    script = "import qomax_server; client = qomax_server.local(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        [server] = psutil.Process(parent.pid).children()
        parent.kill()
    wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
