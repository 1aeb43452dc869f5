"""Imports: each trial counts once, and a failed import leaves no rows."""

import asyncio
import itertools
import signal
import sqlite3
import threading
from contextlib import closing

import pytest

import qomax
from qomax.v1 import qomax_pb2 as pb
from qomax_server.errors import Conflict, InvalidArgument
from tests.servers import wait_until
from tests.service.replicas import create_study, poll_until, start_replica


def run_trials(study, rewards):
    trial_ids = [trial.id for trial in study.next_arms(len(rewards))]
    study.report_many(dict(zip(trial_ids, rewards, strict=True)), costs=dict.fromkeys(trial_ids, 2))
    return trial_ids


def list_rewards(study):
    return sorted(record.reward for record in study.history(state="completed"))


def build_request(trial_ids, last=False):
    trials = [pb.TrialRecord(id=trial_id, arm="a", reward=1) for trial_id in trial_ids]
    return pb.ImportTrialsRequest(study="s", trials=trials, last=last)


async def generate_requests(*requests):
    for request in requests:
        yield request


async def has_row_count(replica, expected_count):
    """Return whether there are `expected_count` trials and as many idempotency keys."""
    async with replica.store.open_reader() as db:
        query = "SELECT (SELECT count(*) FROM qomax_trials), (SELECT count(*) FROM qomax_receipts)"
        return await db.fetch(query) == [(expected_count, expected_count)]


def test_trial_counts_once_in_any_order_of_imports(client, study_name):
    studies = [client.create_study(f"{study_name}-{index}", ["a"]) for index in range(3)]
    first_ids = run_trials(studies[0], [1, 2])
    studies[1].import_records(studies[0].history())
    run_trials(studies[1], [3])
    studies[2].import_records(studies[1].history())
    histories = [list(study.history()) for study in studies]
    assert [record.source_id for record in histories[2][:2]] == first_ids

    for index, ordered_histories in enumerate(itertools.permutations(histories)):
        merged = client.create_study(f"{study_name}-merged-{index}", ["a"])
        assert sum(map(merged.import_records, ordered_histories)) == 3
        assert list_rewards(merged) == [1, 2, 3]
    merged = client.create_study(f"{study_name}-one-call", ["a"])
    assert merged.import_records(itertools.chain(*histories)) == 3
    assert [study.import_records(merged.history()) for study in studies] == [1, 0, 0]


def test_trial_from_export_without_source_ids_is_not_imported_again(client, study_name):
    first, second, merged = (client.create_study(f"{study_name}-{i}", ["a"]) for i in range(3))
    run_trials(first, [1])
    second.import_records(first.history())
    assert merged.import_records(r._replace(source_id=None) for r in second.history()) == 1
    assert merged.import_records(second.history()) == 0


def test_voided_imported_trial_is_imported_again(client, study_name):
    source, target = (client.create_study(f"{study_name}-{index}", ["a"]) for index in range(2))
    source_ids = run_trials(source, [1, 2])
    target.import_records(source.history())
    target.void([target.status().best.id])
    assert [target.import_records(source.history()) for _ in range(2)] == [1, 0]
    assert list_rewards(target) == [1, 2]

    source.void(source_ids[1:])
    assert source.import_records(target.history()) == 0
    assert list_rewards(source) == [1]


def test_imported_cost_is_stored_but_does_not_count_for_max_cost(client, study_name):
    source = client.create_study(study_name, ["a"])
    run_trials(source, [1, 2])
    target = client.create_study(f"{study_name}-target", ["a"], max_cost=1)
    target.import_records(source.history())
    assert [record.cost for record in target.history()] == [2, 2]
    status = target.status()
    assert (status.arms["a"].cost, status.cost, status.finished) == (4, 0, False)


@pytest.mark.parametrize(
    "fields", [{"cost": -1}, {"cost": float("nan")}, {"cost": "1"}, {"source_id": "a\n"}]
)
def test_invalid_field_is_rejected_by_name(client, study_name, fields):
    study = client.create_study(study_name, ["a"])
    run_trials(study, [1])
    [record] = study.history()
    with pytest.raises(qomax.InvalidArgument, match=f"{next(iter(fields))}: "):
        study.import_records([record._replace(id="other", **fields)])


@pytest.mark.parametrize("failure", ["truncation", "cancellation", "newer import"])
def test_failed_import_leaves_no_rows(db, failure):
    async def run_scenario():
        async with start_replica(db, run_maintenance=False) as replica:
            await create_study(replica, "s")
            await replica.ImportTrials(generate_requests(build_request(["kept"], last=True)))
            resume_event = asyncio.Event()

            async def generate_stalled_requests():
                yield build_request(["kept", *map(str, range(1100))])
                await resume_event.wait()
                if failure == "newer import":
                    yield build_request([], last=True)

            task = asyncio.create_task(replica.ImportTrials(generate_stalled_requests()))
            await poll_until(lambda: has_row_count(replica, 1101))
            expected_count = 1
            if failure == "cancellation":
                task.cancel()
            elif failure == "newer import":
                await replica.ImportTrials(generate_requests(build_request(["7"], last=True)))
                expected_count = 2
            resume_event.set()
            with pytest.raises((InvalidArgument, Conflict, asyncio.CancelledError)):
                await task
            await replica._writer.wait_for_cleanups()
            assert await has_row_count(replica, expected_count)

    asyncio.run(run_scenario())


def test_cancellation_at_any_step_keeps_all_rows_or_none(tmp_path):
    async def run_scenario():
        async with start_replica(str(tmp_path / "db"), run_maintenance=False) as replica:
            await create_study(replica, "s")
            for step_count in itertools.count():
                request = build_request([f"{step_count}-a", f"{step_count}-b"], last=True)
                task = asyncio.create_task(replica.ImportTrials(generate_requests(request)))
                for _ in range(step_count):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
                await replica._writer.wait_for_cleanups()
                study = (await replica.GetStudy(pb.GetStudyRequest(study="s"))).study
                assert await has_row_count(replica, study.arms[0].completed)
                if study.arms[0].completed:
                    break

    asyncio.run(run_scenario())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_client_leaves_no_rows(shared_server, client, study_name, signal_number):
    script = """
import sys, time, qomax
class Records:
    def __iter__(self):
        for index in range(2500):
            yield record._replace(id=f"{study.name}:{index}")
        time.sleep(600)
with qomax.Client() as client:
    study = client.study(sys.argv[1])
    [record] = study.history()
    study.import_records(Records())
"""

    def count_rows():
        query = """SELECT (SELECT count(*) FROM qomax_trials WHERE source_id LIKE ?1)
                   + (SELECT count(*) FROM qomax_receipts WHERE name LIKE 'i:' || ?1)"""
        with closing(sqlite3.connect(shared_server.db)) as connection:
            return connection.execute(query, [f"{study_name}:%"]).fetchone()[0]

    run_trials(client.create_study(study_name, ["a"]), [1])
    with shared_server.start_python(script, study_name) as process:
        try:
            wait_until(count_rows)
        finally:
            process.send_signal(signal_number)
    wait_until(lambda: count_rows() == 0)


def test_stopping_server_completes_cleanup(server):
    def generate_stalled_requests():
        yield from (build_request(f"{part}:{i}" for i in range(10_000)) for part in range(2))
        stop_event.wait()

    def count_trials():
        with closing(sqlite3.connect(server.db)) as connection:
            return connection.execute("SELECT count(*) FROM qomax_trials").fetchone()[0]

    stub = server.create_stub()
    stub.CreateStudy(pb.CreateStudyRequest(study="s", arms=[pb.Arm(name="a")]))
    stop_event = threading.Event()
    call = stub.ImportTrials.future(generate_stalled_requests())
    wait_until(lambda: count_trials() == 20_000)
    call.cancel()
    stop_event.set()
    assert server.kill(signal.SIGTERM) == 0
    assert count_trials() == 0


def test_copy_keeps_costs_limits_priors_and_source_ids(server, db, tmp_path_factory):
    with server.create_client() as client:
        source = client.create_study("source", ["a"])
        run_trials(source, [1, 2])
        limits = {"max_cost": 99, "max_seconds": 1e6, "max_trials_without_improvement": 9}
        study = client.create_study("s", ["a"], prior=["source"], **limits)
        study.import_records(source_records := list(source.history()))
        run_trials(study, [3])
        expected = study.status(), list(study.history())
    server.kill()
    directory = tmp_path_factory.mktemp("copy")
    target_db = directory / "copy.db" if db == server.db else db
    server.run_cli("copy", "s", "--db", server.db, "--to", target_db)
    with type(server)(directory, db=target_db) as target, target.create_client() as client:
        study = client.study("s")
        assert (study.status(), list(study.history())) == expected
        assert study.import_records(source_records) == 0
