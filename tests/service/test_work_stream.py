"""The Work stream, through the generated stub and through the SDK."""

import asyncio
import json
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import AsyncMock

import grpc
import pytest
from grpc import StatusCode

import qomax
from qomax import _work_streams
from qomax._sync import run_sync
from qomax.v1 import qomax_pb2 as pb
from qomax_server.service.work_stream import WorkStream
from tests.servers import Server, wait_until

MAX_STREAM_MESSAGE_BYTES = 2**20
FORKING_WORKER_SCRIPT = """
import os, sys, warnings, qomax
warnings.simplefilter("ignore", DeprecationWarning)
study = qomax.Client().create_study("s", ["a", "b"])
for _ in range(10):
    study.optimize(lambda trial: 1, n_trials=20)
    if not (pid := os.fork()):
        study.optimize(lambda trial: 2, n_trials=20)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
study.optimize(lambda trial: 1, n_trials=20)  # Exits with its stream open.
"""


@pytest.fixture
def unary_call_counts(monkeypatch):
    """Count the unary calls by method name, on the channels that are opened during the test."""
    counts = Counter()
    create_channel = grpc.insecure_channel

    class CountingInterceptor(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, continuation, client_call_details, request):
            counts[client_call_details.method.rpartition("/")[2]] += 1
            return continuation(client_call_details, request)

    monkeypatch.setattr(
        grpc,
        "insecure_channel",
        lambda *args: grpc.intercept_channel(create_channel(*args), CountingInterceptor()),
    )
    return counts


def open_stream(server):
    """Open a Work stream, and return a function that sends a request and returns the response."""
    requests = SimpleQueue()
    responses = server.create_stub().Work(iter(requests.get, None))

    def send_request(**fields):
        requests.put(pb.WorkRequest(**fields))
        return next(responses, None)

    return send_request


def test_stream_calls_are_served_and_counted_like_unary_calls(server):
    study = server.create_client().create_study("s", ["a"])
    send_request = open_stream(server)
    for reward in range(3):
        [trial] = send_request(next_arm={"study": "s"}).next_arm.trials
        response = send_request(report={"study": "s", "trial_id": trial.id, "reward": reward})
        assert response.HasField("report")
    assert [record.reward for record in study.history()] == [0, 1, 2]
    metrics = server.get_metrics()
    assert metrics["qomax_calls_total", "OK", "NextArm"] == 3
    assert metrics["qomax_calls_total", "OK", "Report"] == 3


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({}, StatusCode.INVALID_ARGUMENT, "set next_arm or report"),
        ({"next_arm": {}}, StatusCode.INVALID_ARGUMENT, "study: a name is required"),
        ({"next_arm": {"study": "absent"}}, StatusCode.NOT_FOUND, "absent"),
        ({"report": {"study": "s" * 2**20}}, StatusCode.INVALID_ARGUMENT, "over 1 MiB"),
    ],
    ids=["empty", "unnamed", "absent", "large"],
)
def test_rejected_request_ends_stream_with_its_status(shared_server, fields, code, message):
    with pytest.raises(grpc.RpcError, match=message) as exc_info:
        open_stream(shared_server)(**fields)
    assert exc_info.value.code() == code


def build_concurrent_request(calls):
    return pb.WorkRequest(concurrent_calls=[{"id": id, **call} for id, call in calls.items()])


def test_concurrent_calls_share_commits_and_fail_independently(server):
    server.create_client().create_study("s", ["a"]).next_arm()
    initial_commit_count = server.get_metrics()["qomax_commit_seconds_count",]
    calls = {id: {"next_arm": {"study": "s"}} for id in range(256)}
    calls |= {0: {}, 1: {"report": {}}, 2: {"next_arm": {"study": "absent"}}}
    responses = server.create_stub().Work(iter([build_concurrent_request(calls)]))
    answers = [answer for response in responses for answer in response.concurrent_answers]

    answers.sort(key=lambda answer: answer.id)
    assert [answer.id for answer in answers] == list(range(256))
    assert [answer.error.code for answer in answers[:3]] == [3, 3, 5]
    assert "absent" in answers[2].error.message
    assert len({answer.next_arm.trials[0].id for answer in answers[3:]}) == 253
    metrics = server.get_metrics()
    assert metrics["qomax_calls_total", "OK", "NextArm"] == 254
    assert metrics["qomax_calls_total", "INVALID_ARGUMENT", "Report"] == 1
    assert metrics["qomax_commit_seconds_count",] - initial_commit_count < 10


def test_concurrent_answers_fit_default_message_limit(shared_server, client, study_name):
    client.create_study(study_name, {"a": {"text": "x" * 200_000}})
    request = build_concurrent_request(
        {id: {"next_arm": {"study": study_name}} for id in range(30)}
    )
    responses = shared_server.create_stub().Work(iter([request]))
    assert sum(len(response.concurrent_answers) for response in responses) == 30


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"concurrent_calls": [{}] * 257}, "257 calls is over the limit of 256"),
        ({"concurrent_calls": [{}], "next_arm": {}}, "cannot be set with next_arm"),
        ({"next_arm": {}}, "required in a concurrent stream"),
    ],
    ids=["many", "both", "sequential"],
)
def test_malformed_message_ends_concurrent_stream(shared_server, fields, message):
    send_request = open_stream(shared_server)
    assert send_request(concurrent_calls=[{"id": 7}]).concurrent_answers[0].id == 7
    with pytest.raises(grpc.RpcError, match=message) as exc_info:
        send_request(**fields)
    assert exc_info.value.code() == StatusCode.INVALID_ARGUMENT


def test_disconnection_during_write_leaves_no_pending_cancellation():
    """gRPC logs a traceback if a cancellation outlives the handler."""
    request = build_concurrent_request({1: {"next_arm": {"study": "s"}}}).SerializeToString()

    async def run_handler():
        handler_task = asyncio.current_task()

        async def read_request():
            await asyncio.sleep(0)
            return request

        async def fail_write(_):
            asyncio.get_running_loop().call_soon(handler_task.cancel)
            raise grpc.aio.InternalError

        context = SimpleNamespace(read=read_request, write=fail_write)
        run_call = AsyncMock(return_value=pb.NextArmResponse())
        with pytest.raises(asyncio.CancelledError):
            await WorkStream(context, run_call, lambda: False).serve()

    asyncio.run(run_handler())


def test_stream_requires_token(tmp_path):
    with Server(tmp_path, token="secret") as server, server.create_client() as client:
        study = client.create_study("s", ["a"], budget=50)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            open_stream(server)(next_arm={"study": "s"})
        study.optimize(lambda trial: 1)
        assert study.status().completed == 50


def test_stream_error_raises_sdk_error_and_worker_continues(client, study_name):
    study = client.create_study(study_name, ["a"])
    for _ in range(30):
        trial = study.next_arm()
        trial.report(1)
        with pytest.raises(qomax.NotFound):
            client.study(f"{study_name}-absent").next_arm()
    assert study.status().completed == 30


def test_sdk_uses_stream_at_high_call_rate(shared_server, study_name, unary_call_counts):
    with shared_server.create_client() as client:
        study = client.create_study(study_name, ["a"])
        for _ in range(200):
            study.next_arm().report(1)
        assert study.status().completed == 200
    # The first calls are unary, and so are a few after each stall of a loaded machine.
    assert 0 < unary_call_counts["NextArm"] < 100
    assert 0 < unary_call_counts["Report"] < 100


def test_sdk_sends_request_above_stream_limit_as_unary_call(
    shared_server, study_name, unary_call_counts, monkeypatch
):
    # Make every call eligible for the stream, regardless of timing.
    monkeypatch.setattr(_work_streams, "_MIN_BURST_CALL_COUNT", 0)
    with shared_server.create_client() as client:
        study = client.create_study(study_name, ["a"])
        study.optimize(lambda trial: 1, n_trials=20)
        study.report_many({trial.id: 1 for trial in study.next_arms(10_000)})
        study.next_arm().report(2, metadata={"log": "x" * 250_000})
        assert study.status().completed == 10_021

        # No public method sends a valid request of this size, so use the connection directly.
        metadata_json = json.dumps({"log": "x" * 250_000})
        results = [
            pb.Result(trial_id=trial.id, reward=3, metadata_json=metadata_json)
            for trial in study.next_arms(5)
        ]
        assert pb.ReportRequest(results=results).ByteSize() > MAX_STREAM_MESSAGE_BYTES
        unary_call_counts.clear()
        run_sync(client._connection.report_results(study_name, results))
        assert unary_call_counts == {"Report": 1}
        assert study.status().completed == 10_026


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_threads_survive_restart_and_store_each_result_once(server, signum):
    rewards = []

    def objective(trial):
        rewards.append(float(trial.seed))
        return trial.seed

    with server.create_client() as client, ThreadPoolExecutor(4) as pool:
        study = client.create_study("s", ["a", "b"], budget=1500)
        workers = [pool.submit(study.optimize, objective) for _ in range(4)]
        wait_until(lambda: len(rewards) > 100)
        assert server.kill(signum) == (0 if signum == signal.SIGTERM else -signum)
        server.start()
        for worker in workers:
            worker.result()
        assert sorted(record.reward for record in study.history()) == sorted(rewards)
    assert len(rewards) == 1500
    assert "Traceback" not in server.log


def test_streaming_worker_forks_and_exits_without_stderr_output(server):
    worker = server.start_python(FORKING_WORKER_SCRIPT, stderr=subprocess.PIPE)
    assert worker.communicate(timeout=120) == (None, "")
    assert worker.returncode == 0
    assert server.create_client().study("s").status().completed == 420
