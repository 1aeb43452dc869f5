"""The gRPC API, called through generated stubs without the SDK."""

import math
import random

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from qomax.v1 import qomax_pb2 as pb
from tests.servers import Server

SERVICE = pb.DESCRIPTOR.services_by_name["QoMaxService"]
ARMS = [{"name": "a"}, {"name": "b"}]


@pytest.fixture
def call_rpc(shared_server, study_name):
    """Return a function that calls an RPC on a new study, as in `call_rpc("NextArm", count=2)`."""
    stub = shared_server.create_stub()

    def call_rpc(method, **fields):
        request = getattr(pb, f"{method}Request")(**{"study": study_name} | fields)
        return getattr(stub, method)(request)

    call_rpc("CreateStudy", arms=ARMS)
    return call_rpc


def get_rpc_error(function, *args, **kwargs):
    with pytest.raises(grpc.RpcError) as error_info:
        function(*args, **kwargs)
    return error_info.value.code(), error_info.value.details()


def test_study_name_suffices_for_next_arm_and_zero_is_a_valid_reward(call_rpc):
    [trial] = call_rpc("NextArm").trials
    call_rpc("Report", trial_id=trial.id, reward=0)
    best = call_rpc("GetStudy").study.best
    assert best.id == trial.id
    assert best.HasField("reward")
    assert best.state == pb.TRIAL_STATE_COMPLETED


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"study": ""}, "study: a name is required"),
        ({"study": "a\0b"}, "study: .* control character"),
        ({"study": "é" * 513}, "study: 1,026 bytes"),
        ({"arms": []}, "arms: give at least one"),
        ({"arms": ARMS * 2}, "arms: 'a' is repeated"),
        ({"arms": [{"name": " "}]}, "arms: a name is required"),
        ({"arms": [{"name": str(index)} for index in range(10_001)]}, "arms: 10,001 arms"),
        ({"arms": [{"name": "a", "params_json": "{"}]}, "arms: params of 'a': not JSON"),
        ({"arms": [{"name": "a", "params_json": "[" * 500 + "]" * 500}]}, "500 levels"),
        ({"policy": "qomax"}, "policy: 'qomax' is unknown; use one of qomax-sda"),
        ({"policy_options_json": '{"p": 1}'}, "policy_options: .*`p`"),
        ({"policy_options_json": '{"q": 2}'}, r"policy_options: .*\.q"),
        ({"policy_options_json": '{"q": NaN}'}, r"policy_options: .*\.q"),
        ({"policy_options_json": r'{"\ud800": 1}'}, "policy_options"),
        ({"policy_options_json": "[]"}, "policy_options: must be a JSON object"),
        ({"policy": "qomax-etc"}, "budget"),
        ({"budget": 0}, "budget: must be from 1"),
        ({"target": math.nan}, "target: must be finite"),
        ({"direction": 7}, "direction"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_study_is_rejected_and_not_created(call_rpc, study_name, fields, message):
    with pytest.raises(grpc.RpcError, match=message) as error_info:
        call_rpc(
            "CreateStudy",
            **{"study": f"{study_name}-new", "arms": ARMS, "policy": "qomax-sda"} | fields,
        )
    assert error_info.value.code() == StatusCode.INVALID_ARGUMENT
    assert get_rpc_error(call_rpc, "GetStudy", study=f"{study_name}-new")[0] == StatusCode.NOT_FOUND


def test_invalid_request_names_the_field_and_changes_nothing(call_rpc):
    [trial] = call_rpc("NextArm").trials
    valid_result = {"trial_id": trial.id, "reward": 1}
    initial_response = call_rpc("GetStudy")
    invalid = StatusCode.INVALID_ARGUMENT
    not_found = StatusCode.NOT_FOUND
    for method, fields, code, field in [
        ("NextArm", {"study": "doesn't exist"}, not_found, "study"),
        ("NextArm", {"count": 0}, invalid, "count"),
        ("NextArm", {"count": 10_001}, invalid, "count"),
        ("NextArm", {"count": 2, "key": "k"}, invalid, "key"),
        ("NextArm", {"lease_seconds": 0}, invalid, "lease_seconds"),
        ("NextArm", {"lease_seconds": math.nan}, invalid, "lease_seconds"),
        ("NextArm", {"worker": "\0"}, invalid, "worker"),
        ("Report", {}, invalid, "trial_id"),
        ("Report", {"trial_id": trial.id}, invalid, "reward"),
        ("Report", {"trial_id": trial.id, "release": False}, invalid, "reward"),
        ("Report", {"trial_id": "9" * 5000, "reward": 1}, not_found, "trial_id"),
        (
            "Report",
            {"results": [valid_result, {"trial_id": "1-x", "reward": 1}]},
            not_found,
            "trial_id",
        ),
        ("Report", {"results": [valid_result] * 10_001}, invalid, "results"),
        ("Report", valid_result | {"metadata_json": "[]"}, invalid, "metadata"),
        (
            "Report",
            valid_result | {"metadata_json": f'{{"a": "{"x" * 2**18}"}}'},
            invalid,
            "metadata",
        ),
        ("Report", valid_result | {"next": {"count": -1}}, invalid, "count"),
        ("Report", valid_result | {"next": {"study": "another"}}, invalid, "next.study"),
        ("RenewLeases", {}, invalid, "trial_ids"),
        ("VoidTrials", {"trial_ids": [trial.id]}, invalid, "trial_ids"),
        ("UpdateStudy", {"budget": 5, "pause_arms": ["z"]}, invalid, "pause_arms"),
        ("UpdateStudy", {"pause_arms": ["a"], "resume_arms": ["a"]}, invalid, "pause_arms"),
        ("ListTrials", {"page_token": "x"}, invalid, "page_token"),
        ("ListTrials", {"state": 99}, invalid, "state"),
        ("DeleteStudy", {"study": "doesn't exist"}, not_found, "study"),
    ]:
        actual_code, message = get_rpc_error(call_rpc, method, **fields)
        assert (actual_code, message[: len(field)]) == (code, field), message
    assert call_rpc("GetStudy") == initial_response


def test_requests_at_the_documented_limits_succeed(call_rpc, study_name):
    study_name = f"{study_name}-large"
    arms = [{"name": f"arm {index}", "params_json": f'{{"n": {index}}}'} for index in range(10_000)]
    call_rpc("CreateStudy", study=study_name, arms=arms)
    trials = call_rpc("NextArm", study=study_name, count=10_000).trials
    assert len({trial.arm for trial in trials}) == 10_000
    results = [{"trial_id": trial.id, "reward": trial.seed} for trial in trials]
    for result in results[:50]:
        result["metadata_json"] = f'{{"a":"{"x" * (2**18 - 8)}"}}'
    call_rpc("Report", study=study_name, results=results)
    assert call_rpc("GetStudy", study=study_name).study.spent == 10_000
    assert call_rpc("ListTrials", study=study_name).ByteSize() < 4 * 2**20


def test_retried_delete_does_not_delete_a_recreated_study(call_rpc):
    old_id = call_rpc("GetStudy").study.id
    call_rpc("DeleteStudy", id=old_id)
    call_rpc("DeleteStudy", id=old_id)
    call_rpc("CreateStudy", arms=ARMS)
    call_rpc("DeleteStudy", id=old_id)
    assert call_rpc("GetStudy").study.id != old_id


def test_retried_update_does_not_overwrite_a_later_update(call_rpc):
    call_rpc("UpdateStudy", budget=5, request_id="first")
    call_rpc("UpdateStudy", budget=9, request_id="second")
    assert call_rpc("UpdateStudy", budget=5, request_id="first").study.budget == 9


def test_cancelled_calls_leave_the_study_consistent(shared_server, call_rpc, study_name):
    stub = shared_server.create_stub()
    futures = [
        stub.NextArm.future(pb.NextArmRequest(study=study_name, count=2)) for _ in range(200)
    ]
    for future in futures[::2]:
        future.cancel()
    assert all(len(future.result().trials) == 2 for future in futures[1::2])
    call_rpc("NextArm")
    assert sum(arm.open for arm in call_rpc("GetStudy").study.arms) == len(
        call_rpc("ListTrials").trials
    )


def test_event_stream_stays_open_until_the_study_finishes(call_rpc, study_name):
    call_rpc("UpdateStudy", budget=2)
    stream = call_rpc("WatchStudy")
    events = []
    for reward in (1, 2):
        call_rpc("Report", trial_id=call_rpc("NextArm").trials[0].id, reward=reward)
        while reward not in [event.reward for event in events]:
            events += next(stream).events
    events += [event for response in stream for event in response.events]
    assert [event.sequence for event in events] == list(range(1, len(events) + 1))
    assert events[-1].kind == pb.EVENT_KIND_FINISHED
    assert [
        event for response in call_rpc("WatchStudy", after=1) for event in response.events
    ] == events[1:]


def test_health_checks_and_reflection(shared_server):
    channel = shared_server.create_channel()
    for service in ("", SERVICE.full_name):
        response = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert response.status == response.SERVING
    descriptor_database = ProtoReflectionDescriptorDatabase(channel)
    assert SERVICE.full_name in descriptor_database.get_services()
    assert descriptor_database.FindFileContainingSymbol(SERVICE.full_name).package == "qomax.v1"


def test_malformed_and_oversized_requests_are_rejected_within_a_memory_limit(tmp_path):
    resource = pytest.importorskip("resource")
    rng = random.Random(0)
    valid_requests = [
        pb.CreateStudyRequest(study="s", arms=ARMS, policy_options_json='{"q": 0.5}', budget=900),
        pb.NextArmRequest(study="s", count=3, lease_seconds=5, request_id="r", key=""),
        pb.ReportRequest(study="s", results=[{"trial_id": "0-a", "reward": 1}], next={}),
        pb.UpdateStudyRequest(
            study="s", add_arms=[{"name": "c", "params_json": "[1]"}], budget=800
        ),
        pb.ImportTrialsRequest(study="s", trials=[{"id": "i", "arm": "a", "reward": 1}], last=True),
    ]

    def generate_mutated_request():
        data = bytearray(rng.choice(valid_requests).SerializeToString())
        for _ in range(rng.randrange(3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data)

    # Millions of empty entries, in each repeated field.
    flood_payloads = [b"\n\x01s" + bytes([field << 3 | 2, 0]) * (2**23 - 2) for field in (2, 7)]
    with Server(tmp_path) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (2**30, 2**30))
        channel = server.create_channel()
        codes = set()
        for method in SERVICE.methods:
            send_requests = channel.stream_stream(f"/{SERVICE.full_name}/{method.name}")
            for payload in [
                b"\xff",
                b"",
                b"x" * (2**24 + 1),
                *flood_payloads,
                *(generate_mutated_request() for _ in range(60)),
            ]:
                if method.name != "DeleteStudy" or not payload.startswith(b"\n\x01s"):
                    response = send_requests(
                        iter([payload]), timeout=0.5 if method.server_streaming else 60
                    )
                    codes.add(
                        response.code() if method.server_streaming else _drain_stream(response)
                    )
        rejection_codes = {"INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"}
        assert rejection_codes <= {code.name for code in codes}
        other_codes = {"OK", "ALREADY_EXISTS", "DEADLINE_EXCEEDED"}
        assert {code.name for code in codes} <= rejection_codes | other_codes
        assert "Traceback" not in server.log
        assert server.http_get("/healthz") == "SERVING\n"


def _drain_stream(response):
    """Consume the response stream, and return its status code."""
    try:
        list(response)
    except grpc.RpcError as error:
        return error.code()
    return StatusCode.OK
