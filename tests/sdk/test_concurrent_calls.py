"""Many threads or tasks on one client, beside calls that stall, time out or are interrupted."""

import asyncio
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import qomax
from qomax import _waiters, _work_streams
from qomax._sync import run_sync
from tests.sdk.throttled_proxy import run_throttled_proxy
from tests.servers import Server, wait_until

# grpcio logs this if a client cancels an RPC just before its handler starts, or as it ends.
GRPC_CANCELLATION_TRACEBACK = re.compile(
    r"Traceback.*\n.*_schedule_rpc_coro\nasyncio.exceptions.CancelledError"
)

# While the file STUDY.stall exists, each call on that study appends a byte to it and waits.
STALLING_SERVER_SCRIPT = """
import asyncio, pathlib, runpy
from qomax_server.service.commands import StudyWriter
report_and_assign = StudyWriter.report_and_assign
async def stall_call(writer, name, *args):
    if (path := pathlib.Path(f"{name}.stall")).exists():
        with path.open("a") as file:
            file.write("x")
    while path.exists():
        await asyncio.sleep(0.01)
    return await report_and_assign(writer, name, *args)
StudyWriter.report_and_assign = stall_call
runpy.run_module("qomax_server", run_name="__main__")
"""
INTERRUPTED_WORKER_SCRIPT = """
import sys, qomax
qomax._work_streams._MIN_BURST_CALL_COUNT = 0
client = qomax.Client()
try:
    client.study(sys.argv[1]).next_arm()
except KeyboardInterrupt:
    client.create_study(f"{sys.argv[1]}-other", ["a"]).next_arm().report(1)
    input()
"""
FORKING_WORKER_SCRIPT = """
import asyncio, os, sys, warnings, qomax
warnings.simplefilter("ignore", DeprecationWarning)
async def run_worker(study, is_forking):
    for _ in range(5):
        trial = await study.next_arm()
        if is_forking:
            if not (pid := os.fork()):
                qomax.Client().study(study.name).next_arm().report(2)
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        await trial.report(1)
async def run_workers():
    study = await qomax.AsyncClient().create_study(sys.argv[1], ["a"])
    await asyncio.gather(*[run_worker(study, index == 10) for index in range(20)])
asyncio.run(run_workers())
"""


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("stalling-server")


@pytest.fixture(scope="module")
def shared_server(server_directory):
    with Server(server_directory, command=[sys.executable, "-c", STALLING_SERVER_SCRIPT]) as server:
        yield server
    assert "Traceback" not in GRPC_CANCELLATION_TRACEBACK.sub("", server.log)


@pytest.fixture
def stall_path(server_directory, study_name):
    path = server_directory / f"{study_name}.stall"
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def _always_use_streams(monkeypatch):
    monkeypatch.setattr(_work_streams, "_MIN_BURST_CALL_COUNT", 0)


def count_calls(server, code):
    return server.get_metrics().get(("qomax_calls_total", code, "NextArm"), 0)


def test_stalled_and_rejected_calls_do_not_affect_other_threads(client, study_name, stall_path):
    stalled_study = client.create_study(study_name, ["a"])
    study = client.create_study(f"{study_name}-other", ["a"])
    stall_path.touch()

    def run_trial(_):
        trial = study.next_arm()
        trial.report(trial.seed)
        with pytest.raises(qomax.Conflict, match=trial.id):
            study.report(trial.id, -1)
        return trial.id, trial.seed

    with ThreadPoolExecutor(100) as pool:
        stalled_futures = [pool.submit(stalled_study.next_arm) for _ in range(50)]
        wait_until(lambda: len(stall_path.read_text()) == 50)
        assert sum(thread.name == "qomax-stream" for thread in threading.enumerate()) < 10
        reward_by_id = dict(pool.map(run_trial, range(200)))
        assert not any(future.done() for future in stalled_futures)
        stall_path.unlink()
        assert len({future.result().id for future in stalled_futures}) == 50
    assert {record.id: record.reward for record in study.history()} == reward_by_id
    assert len(reward_by_id) == 200


@pytest.mark.parametrize(("poll_seconds", "absent_index"), [(600, None), (0.01, 1)])
def test_every_thread_is_woken_even_if_one_stops_waiting(monkeypatch, poll_seconds, absent_index):
    monkeypatch.setattr(_waiters, "_POLL_SECONDS", poll_seconds)
    waiters = [_waiters.SyncWaiter() for _ in range(5)]
    with ThreadPoolExecutor(len(waiters)) as pool:
        future_by_index = {
            index: pool.submit(run_sync, waiter.wait_for_result(20))
            for index, waiter in enumerate(waiters)
            if index != absent_index
        }
        assert not wait(future_by_index.values(), timeout=0.05).done
        _waiters.resolve_waiters([(waiter, index) for index, waiter in enumerate(waiters)])
        assert all(future.result(10) == index for index, future in future_by_index.items())


def test_burst_of_tasks_above_server_call_limit_is_not_rejected(shared_server, study_name):
    async def run_trial(study):
        await (await study.next_arm()).report(1)

    async def run_scenario():
        async with qomax.AsyncClient(shared_server.address, retry_seconds=0) as client:
            study = await client.create_study(study_name, ["a"])
            await asyncio.gather(*[run_trial(study) for _ in range(2500)])
            assert (await study.status()).completed == 2500

    asyncio.run(run_scenario())


def test_timed_out_calls_are_cancelled_on_server(shared_server, client, study_name, stall_path):
    study = client.create_study(study_name, ["a"])
    stall_path.touch()
    cancelled_count = count_calls(shared_server, "CANCELLED")

    def request_in_thread():
        return study.next_arm(timeout=0.1)

    async def run_scenario():
        async with qomax.AsyncClient(shared_server.address) as async_client:
            errors = await asyncio.gather(
                *[asyncio.to_thread(request_in_thread) for _ in range(3)],
                *[async_client.study(study_name).next_arm(timeout=0.1) for _ in range(3)],
                return_exceptions=True,
            )
            assert [type(error) for error in errors] == [TimeoutError] * 6
            wait_until(lambda: count_calls(shared_server, "CANCELLED") == cancelled_count + 6, 10)

    asyncio.run(run_scenario())
    stall_path.unlink()
    trial = study.next_arm()
    assert [record.id for record in study.history()] == [trial.id]


def test_reports_of_cancelled_tasks_are_stored(shared_server, study_name, stall_path):
    async def run_scenario():
        async with qomax.AsyncClient(shared_server.address) as client:
            study = await client.create_study(study_name, ["a"])
            trials = await study.next_arms(4)
            stall_path.touch()
            tasks = [asyncio.create_task(trial.report(1)) for trial in trials]
            await asyncio.to_thread(wait_until, lambda: len(stall_path.read_text()) == 4)
            for task in tasks[:3]:
                task.cancel()
            await asyncio.wait(tasks[:3])
            stall_path.unlink()
            await tasks[3]
            blocking_study = shared_server.create_client().study(study_name)
            wait_until(lambda: blocking_study.status().completed == 4, seconds=10)

    asyncio.run(run_scenario())


def test_sigint_cancels_stalled_call(shared_server, client, study_name, stall_path):
    client.create_study(study_name, ["a"])
    stall_path.touch()
    cancelled_count = count_calls(shared_server, "CANCELLED")
    with shared_server.start_python(
        INTERRUPTED_WORKER_SCRIPT, study_name, stdin=subprocess.PIPE
    ) as worker:
        wait_until(stall_path.read_text)
        worker.send_signal(signal.SIGINT)
        wait_until(lambda: count_calls(shared_server, "CANCELLED") > cancelled_count, seconds=10)
        worker.communicate("\n")
    assert worker.returncode == 0


def test_timeout_error_of_signal_handler_is_not_retried(client, study_name, stall_path):
    def raise_timeout(*_):
        raise TimeoutError("from the handler")

    def interrupt_call():
        wait_until(stall_path.read_text)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    study = client.create_study(study_name, ["a"])
    stall_path.touch()
    previous_handler = signal.signal(signal.SIGUSR1, raise_timeout)
    try:
        threading.Thread(target=interrupt_call).start()
        with pytest.raises(TimeoutError, match="from the handler"):
            study.next_arm(timeout=5)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)


def test_close_ends_calls_of_other_threads(shared_server, study_name, stall_path):
    with ThreadPoolExecutor(3) as pool, shared_server.create_client() as client:
        study = client.create_study(study_name, ["a"])
        stall_path.touch()
        futures = [pool.submit(study.next_arm) for _ in range(3)]
        wait_until(lambda: len(stall_path.read_text()) == 3)
    assert [str(future.exception()) for future in futures] == ["the client is closed"] * 3


def test_pending_calls_fail_over_from_frozen_server_and_share_warnings(
    shared_server, study_name, monkeypatch, caplog
):
    monkeypatch.setattr(qomax._channel, "_PING_TIMEOUT_MS", 500)
    monkeypatch.setattr("random.SystemRandom.randrange", lambda *_: 0)
    with (
        run_throttled_proxy(shared_server.address, 10**9) as (address, freeze_event),
        qomax.Client(f"{address},{shared_server.address}") as client,
        ThreadPoolExecutor(20) as pool,
    ):
        study = client.create_study(study_name, ["a"])
        trials = study.next_arms(20)
        freeze_event.set()
        list(pool.map(lambda trial: trial.report(1), trials, timeout=20))
        assert study.status().completed == 20
    assert 1 <= caplog.text.count("Retrying") < 10


def test_task_forks_while_other_tasks_have_calls_in_flight(shared_server, client, study_name):
    worker = shared_server.start_python(FORKING_WORKER_SCRIPT, study_name, stderr=subprocess.PIPE)
    try:
        assert worker.communicate(timeout=30) == (None, "")  # A blocked fork waits for 35 s.
    finally:
        worker.kill()
    assert client.study(study_name).status().completed == 105
