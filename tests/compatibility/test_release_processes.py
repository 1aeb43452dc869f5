"""Servers and workers of the release, running beside the current server."""

import json
import subprocess
import sys
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from qomax.v1 import qomax_pb2 as pb
from qomax_server.store.migrations import SCHEMA_VERSION
from tests.compatibility import scenario
from tests.compatibility.databases import (
    dump_database,
    get_schema_version,
    initialize_database,
    load_fixture,
)
from tests.compatibility.release import build_release_env, create_release_server
from tests.servers import Server, wait_until

_WORKER = """
import json, sys, time, qomax

reward_by_id = {}

def compute_reward(trial):
    time.sleep(0.02)
    reward_by_id[trial.id] = trial.seed
    return trial.seed

with qomax.Client(sys.argv[1]) as client:
    client.study("failover").optimize(compute_reward)
print(json.dumps(reward_by_id))
"""

_SDK_SCRIPT = """
import sys, qomax

checkout, name = sys.argv[1:]
assert qomax.__file__.startswith(checkout), qomax.__file__
arms = {"a": {"x": 1}, "b": {"x": 2}}
with qomax.Client() as client:
    study = client.create_study(name, arms, budget=60, seed=1)
    study.optimize(lambda trial: trial.params["x"], n_trials=10)
    study.report_many({trial.id: 3 for trial in study.next_arms(20)})
    study.next_arm().fail("out of memory")
    study.next_arm().release()
    keyed_trial = study.next_arm(key="key")
    assert study.next_arm(key="key").id == keyed_trial.id
    keyed_trial.report(100, {"note": "outlier"})
    assert study.status().best.metadata == {"note": "outlier"}

    study.void([keyed_trial.id])
    study.update(add_arms={"c": {"x": 4}}, pause_arms=["a"], budget=50)
    client.create_study(name, arms, budget=60).optimize(lambda trial: trial.params["x"])
    status = study.status()
    assert (status.finished, status.completed, status.failed) == (True, 49, 1), status
    assert (status.best.arm, status.arms["a"].paused) == ("c", True), status

    events = list(study.watch())
    assert [event.sequence for event in events] == list(range(1, len(events) + 1)), events
    assert events[-1].kind == "finished", events
    history = list(study.history())
    assert len(history) == 52, history
    assert [record.reason for record in study.history(state="failed")] == ["out of memory"]

    other = client.create_study(f"{name}-import", list(status.arms))
    assert other.import_records(history) == 50
    assert other.import_records(history) == 0
    assert other.status().best.reward == 4
    client.delete_study(other.name)
    names = [listed.name for listed in client.list_statuses()]
    assert name in names and other.name not in names, names
try:
    qomax.Client().get_study(other.name)
except qomax.NotFound:
    print("passed")
"""


def build_requests(name, open_trial, completed_trial):
    """Return a valid request for every RPC of the release, in an order in which all succeed."""
    report = pb.ReportRequest(study=name, trial_id=open_trial.id, reward=1)
    record = pb.TrialRecord(id="imported", arm="svm", state=pb.TRIAL_STATE_COMPLETED, reward=1)
    return [
        ("CreateStudy", scenario.build_create_request("new")),
        ("GetStudy", pb.GetStudyRequest(study=name)),
        ("ListStudies", pb.ListStudiesRequest()),
        ("ListTrials", pb.ListTrialsRequest(study=name)),
        ("WatchStudy", pb.WatchStudyRequest(study=name)),
        ("UpdateStudy", pb.UpdateStudyRequest(study=name, budget=100)),
        ("NextArm", pb.NextArmRequest(study=name)),
        ("RenewLeases", pb.RenewLeasesRequest(study=name, trial_ids=[open_trial.id])),
        ("Report", report),
        ("Work", pb.WorkRequest(report=report)),
        ("Work", pb.WorkRequest(next_arm=pb.NextArmRequest(study=name))),
        ("VoidTrials", pb.VoidTrialsRequest(study=name, trial_ids=[completed_trial.id])),
        ("ImportTrials", pb.ImportTrialsRequest(study=name, trials=[record], last=True)),
        ("DeleteStudy", pb.DeleteStudyRequest(study=name)),
    ]


def call_rpc(stub, method_name, request):
    """Return the status code of the call, or of its first response if it streams."""
    method = pb.DESCRIPTOR.services_by_name["QoMaxService"].methods_by_name[method_name]
    try:
        call = getattr(stub, method_name)
        response = call(iter([request]) if method.client_streaming else request, timeout=60)
        if method.server_streaming:
            next(response)
            response.cancel()
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def is_not_serving(server):
    with server.create_channel() as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return response.status == response.NOT_SERVING


def test_release_replica_cannot_write_after_migration(release_checkout, postgres, tmp_path):
    db = postgres.create_database()
    with create_release_server(release_checkout, tmp_path, db) as old_replica:
        assert get_schema_version(db) == 1
        old_stub = old_replica.create_stub()
        old_stub.CreateStudy(scenario.build_create_request("cached"))
        trials = scenario.request_trials(old_stub, "cached", 2, lease_seconds=600).trials
        scenario.report_rewards(old_stub, "cached", trials[1:])
        requests = build_requests("cached", *trials)
        assert not is_not_serving(old_replica)

        with Server(tmp_path, db=db) as new_replica:
            migrated_dump = dump_database(db)
            for method_name, request in requests:
                code = call_rpc(old_stub, method_name, request)
                assert code == grpc.StatusCode.UNAVAILABLE, method_name
            wait_until(lambda: is_not_serving(old_replica))
            with pytest.raises(OSError, match="503"):
                old_replica.http_get("/healthz")
            assert dump_database(db) == migrated_dump

            new_stub = new_replica.create_stub()
            for method_name, request in requests:
                assert call_rpc(new_stub, method_name, request) == grpc.StatusCode.OK, method_name
            assert is_not_serving(old_replica)


def test_release_worker_fails_over_to_new_replica(release_checkout, postgres, tmp_path):
    db = postgres.create_database()
    new_replica = Server(tmp_path, db=db)
    with ExitStack() as stack:
        old_replica = stack.enter_context(create_release_server(release_checkout, tmp_path, db))
        old_stub = old_replica.create_stub()
        old_stub.CreateStudy(scenario.build_create_request("failover"))
        addresses = f"{old_replica.address},{new_replica.address}"
        worker = old_replica.start_python(_WORKER, addresses, stdout=subprocess.PIPE)
        stack.enter_context(worker)
        stack.callback(worker.kill)
        wait_until(lambda: scenario.get_status(old_stub, "failover").spent >= 3)

        new_stub = stack.enter_context(new_replica).create_stub()
        budget = scenario.get_status(new_stub, "failover").spent + 20
        new_stub.UpdateStudy(pb.UpdateStudyRequest(study="failover", budget=budget))
        reward_by_id = json.loads(worker.communicate(timeout=60)[0])

        history = scenario.list_trials(new_stub, "failover")
    assert len(history) >= budget
    assert {record.id: record.reward for record in history} == reward_by_id


def test_release_refuses_to_start_on_migrated_database(release_checkout, db, tmp_path):
    load_fixture(db)
    initialize_database(db)
    migrated_dump = dump_database(db)
    server = create_release_server(release_checkout, tmp_path, db)

    with ExitStack() as stack:
        stack.callback(server.launch().kill)
        assert server.process.wait(timeout=60) == 1

    assert f"schema version {SCHEMA_VERSION}, and this qomax reads version 1" in server.log
    assert dump_database(db) == migrated_dump


def test_release_sdk_works_against_current_server(release_checkout, shared_server, study_name):
    result = subprocess.run(
        [sys.executable, "-c", _SDK_SCRIPT, release_checkout.resolve(), study_name],
        env=shared_server.env | build_release_env(release_checkout),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.stdout == "passed\n", result.stderr
