"""Which trials a client renews, and which it waits for."""

import asyncio
import pickle
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import qomax
from qomax._retry import RetryingStub
from tests.servers import wait_until

# `PyDLL` calls a C function without releasing the GIL.
GIL_HOLDING_WORKER_SCRIPT = """
import ctypes, sys, qomax
def objective(trial):
    print(flush=True)
    ctypes.PyDLL(None).sleep(5)
    return 1
qomax.Client(lease_seconds=3).study(sys.argv[1]).optimize(objective)
"""
SUSPENDING_WORKER_SCRIPT = """
import os, signal, sys, qomax
study = qomax.Client(lease_seconds=1).study(sys.argv[1])
def objective(trial):
    if trial.id.startswith("0-"):
        os.kill(os.getpid(), signal.SIGSTOP)
    return 1
if sys.argv[2] == "optimize":
    study.optimize(objective)
while trial := study.next_arm():
    trial.report(objective(trial))
"""


def list_states(study):
    return [record.state for record in study.history()]


def test_lease_is_renewed_while_gil_is_held_until_worker_is_killed(
    shared_server, client, study_name
):
    studies = [client.create_study(f"{study_name}-{index}", ["a"], budget=1) for index in range(2)]
    live_worker, killed_worker = [
        shared_server.start_python(GIL_HOLDING_WORKER_SCRIPT, study.name, stdout=subprocess.PIPE)
        for study in studies
    ]
    killed_worker.stdout.readline()
    killed_worker.kill()
    killed_worker.communicate()
    live_worker.communicate()
    arm = studies[0].status().arms["a"]
    assert (arm.completed, arm.expired) == (1, 0)
    wait_until(lambda: list_states(studies[1]) == ["expired"])


def test_suspended_worker_continues_after_its_trial_is_voided(shared_server, client, study_name):
    workers = {}
    for loop in ("optimize", "next_arm"):
        study = client.create_study(f"{study_name}-{loop}", ["a"], budget=2)
        workers[study] = shared_server.start_python(SUSPENDING_WORKER_SCRIPT, study.name, loop)
    try:
        for study, worker in workers.items():
            [record] = wait_until(lambda study=study: list(study.history(state="expired")))
            study.void([record.id])
            worker.send_signal(signal.SIGCONT)
            assert worker.wait() == 0
            assert list_states(study) == ["voided", "completed", "completed"]
    finally:
        for worker in workers.values():
            worker.kill()


def test_only_unreachable_trials_of_ended_owners_expire(shared_server, study_name):
    retained_objects = []

    def drop_trial_in_cycle():
        trial = study.next_arm()
        trial.metadata["cycle"] = trial

    async def fail_with_trial(async_study):
        trial = await async_study.next_arm()
        raise ValueError(trial.id)

    async def run_failing_task():
        task = asyncio.create_task(fail_with_trial(async_client.study(study_name)))
        with suppress(ValueError):
            await task
        return task

    async_client = qomax.AsyncClient(shared_server.address, lease_seconds=1.5)
    with shared_server.create_client(lease_seconds=1.5) as client:
        study = client.create_study(study_name, ["a", "b"])
        study.next_arm()  # A live thread may keep only the id.
        for target in (
            lambda: retained_objects.append(study.next_arm()),
            lambda: retained_objects.append(pickle.dumps(study.next_arm())),
            drop_trial_in_cycle,
        ):
            thread = threading.Thread(target=target)
            thread.start()
            thread.join()
        retained_objects.append(asyncio.run(run_failing_task()))
        wait_until(lambda: list_states(study)[3:] == ["expired"] * 2, seconds=15)
        assert list_states(study)[:3] == ["open"] * 3


def test_failing_renewal_does_not_delay_other_studies(client, study_name, monkeypatch):
    call_method = RetryingStub.call_method
    renewed_studies = []
    unblock_event = threading.Event()

    async def call_with_faults(stub, backend, method, request, *args):
        if method == "RenewLeases":
            if request.study.endswith("damaged"):
                raise qomax.Error("INTERNAL")
            if request.study.endswith("blocked"):
                unblock_event.wait()
            renewed_studies.append(request.study)
        return await call_method(stub, backend, method, request, *args)

    monkeypatch.setattr(RetryingStub, "call_method", call_with_faults)
    with qomax.Client(client.address, lease_seconds=0.3) as worker:
        for suffix in ("damaged", "blocked", "healthy"):
            worker.create_study(f"{study_name}-{suffix}", ["a"]).next_arm()
        try:
            wait_until(lambda: renewed_studies.count(f"{study_name}-healthy") >= 3, seconds=10)
        finally:
            unblock_event.set()


def test_second_client_does_not_wait_for_its_threads_trial(shared_server, client, study_name):
    trial = client.create_study(study_name, ["a"], budget=1).next_arm()
    with shared_server.create_client() as second_client:
        assert second_client.study(study_name).next_arm(timeout=5) is None
        trial.release()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(client.study(study_name).next_arm).result()
            with pytest.raises(TimeoutError):
                second_client.study(study_name).next_arm(timeout=0.1)


def test_async_calls_wait_neither_for_watches_nor_for_user_threads(shared_server, study_name):
    unblock_event = threading.Event()

    async def run_scenario():
        async with qomax.AsyncClient(shared_server.address) as client:
            idle_study = await client.create_study(f"{study_name}-idle", ["a"])
            study = await client.create_study(study_name, ["a"], budget=20)
            tasks = [asyncio.ensure_future(anext(idle_study.watch())) for _ in range(40)]
            tasks += [asyncio.create_task(asyncio.to_thread(unblock_event.wait)) for _ in range(40)]
            try:
                await asyncio.wait_for(study.optimize(lambda trial: time.time()), 10)
            finally:
                unblock_event.set()
                for task in tasks:
                    task.cancel()
            assert (await study.status()).finished

    asyncio.run(run_scenario())
