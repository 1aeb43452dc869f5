"""A corrupt or large study must not affect other studies, or exceed a client's message limit."""

import asyncio
import json

import grpc
import pytest

from qomax.v1 import qomax_pb2 as pb
from qomax_server.errors import DataLossError
from qomax_server.policies import POLICIES, base, create_policy
from qomax_server.policies.prng import hash_counter
from qomax_server.policies.qomax_sda import QoMaxSDA
from qomax_server.store import codec
from qomax_server.study.journal import PullsCancelled
from tests.servers import Server
from tests.service.replicas import create_study, open_trials, start_replica, wait_for_state
from tests.service.test_stores import execute_sql

DEFAULT_GRPC_MESSAGE_BYTES = 4 * 2**20
CORRUPT_STUDY_ID = "(SELECT id FROM qomax_studies WHERE study_name = 'corrupt')"
UPDATE_SUMMARY = "UPDATE qomax_studies SET summary = ? WHERE study_name = 'corrupt'"
UPDATE_JOURNAL = f"UPDATE qomax_changes SET body = ? WHERE study_id = {CORRUPT_STUDY_ID}"
INVALID_BLOB = b"\xc1"


def test_undecodable_study_is_omitted_from_lists_and_can_be_deleted(tmp_path, db):
    update_settings = f"UPDATE qomax_settings SET body = ? WHERE study_id = {CORRUPT_STUDY_ID}"
    with Server(tmp_path, db=db) as server, server.create_client() as client:
        client.create_study("intact", ["a"])
        [(intact_summary,)] = execute_sql(db, "SELECT summary FROM qomax_studies")
        stub = server.create_stub()
        for statement in [
            (UPDATE_SUMMARY, INVALID_BLOB),
            (UPDATE_SUMMARY, intact_summary),  # It has another arm count.
            (update_settings, b"\x81\xa6policy\xa1\xff"),  # The string is not UTF-8.
            (f"DELETE FROM qomax_settings WHERE study_id = {CORRUPT_STUDY_ID}",),
        ]:
            client.create_study("corrupt", ["a", "b"])
            execute_sql(db, *statement)

            assert [study.name for study in client.list_studies()] == ["intact"]
            assert 'study="intact"' in server.http_get("/metrics")
            assert "intact" in server.http_get("/")
            for method, request in [
                (stub.GetStudy, pb.GetStudyRequest(study="corrupt")),
                (stub.NextArm, pb.NextArmRequest(study="corrupt")),
            ]:
                with pytest.raises(
                    grpc.RpcError, match="study 'corrupt' are damaged"
                ) as error_info:
                    method(request)
                assert error_info.value.code() == grpc.StatusCode.DATA_LOSS
            client.delete_study("corrupt")
        assert "study 'corrupt' are damaged" in server.log


def test_corrupt_study_does_not_block_other_expiries(db, monkeypatch):
    monkeypatch.setattr("qomax_server.study.limits.MAX_TRIALS_PER_CALL", 100)

    async def run_scenario():
        async with start_replica(db) as replica:
            for name in ("corrupt", "intact"):
                await create_study(replica, name)
            await open_trials(replica, "corrupt", count=100)
            replica.commit_loop.study_cache.clear()
            execute_sql(db, UPDATE_JOURNAL, INVALID_BLOB)
            execute_sql(db, "UPDATE qomax_trials SET deadline = 1")
            [trial] = await open_trials(replica, "intact", lease_seconds=0.01)
            await wait_for_state(replica, "intact", trial.id, pb.TRIAL_STATE_EXPIRED)

    asyncio.run(run_scenario())


@pytest.mark.parametrize(
    "statement",
    [
        (UPDATE_SUMMARY, INVALID_BLOB),
        (UPDATE_JOURNAL, INVALID_BLOB),
        (UPDATE_JOURNAL, codec.encode_records([PullsCancelled(arm=99, count=1)])),
    ],
    ids=["summary", "journal", "unknown arm"],
)
def test_corruption_during_catch_up_fails_only_that_study(postgres, statement):
    db = postgres.create_database()

    async def run_scenario():
        async with start_replica(db) as replica, start_replica(db) as other_replica:
            for name in ("corrupt", "intact"):
                await create_study(replica, name)
                await open_trials(replica, name)
            await open_trials(other_replica, "corrupt")
            execute_sql(db, *statement)

            error, trials = await asyncio.gather(
                open_trials(replica, "corrupt"),
                open_trials(replica, "intact"),
                return_exceptions=True,
            )

            assert isinstance(error, DataLossError)
            assert len(trials) == 1
            assert not replica.commit_loop.is_failing

    asyncio.run(run_scenario())


def test_bulk_pause_updates_the_policy_once_and_is_replayed(monkeypatch):
    arms = [str(index) for index in range(10_000)]
    active_arm_counts = []
    handle_arms_change = QoMaxSDA._handle_arms_change

    def record_arms_change(policy):
        active_arm_counts.append(len(policy.active_arms))
        handle_arms_change(policy)

    async def run_scenario():
        async with start_replica(":memory:") as replica:
            await create_study(replica, "s", arms)
            await replica.UpdateStudy(pb.UpdateStudyRequest(study="s", pause_arms=arms[-100:]))
            monkeypatch.setattr(QoMaxSDA, "_handle_arms_change", record_arms_change)
            response = await replica.UpdateStudy(
                pb.UpdateStudyRequest(study="s", pause_arms=arms[:300], resume_arms=arms[-100:])
            )
            assert active_arm_counts == [9700]
            assert [arm.name for arm in response.study.arms if arm.paused] == arms[:300]
            replica.commit_loop.study_cache.clear()
            trials = await open_trials(replica, "s", count=9700)
            assert {trial.arm for trial in trials} == set(arms[300:])

    asyncio.run(run_scenario())


@pytest.mark.parametrize("policy_name", POLICIES)
def test_single_pauses_keep_the_seeded_order_without_a_sort(policy_name, monkeypatch):
    policy = create_policy(policy_name, 200, seed=7, budget=10**6)
    hashed_counters = []

    def record_hash(seed, counter):
        hashed_counters.append(counter)
        return hash_counter(seed, counter)

    monkeypatch.setattr(base, "hash_counter", record_hash)
    for arm, is_paused in [(3, True), (5, True), (3, False), (9, False)]:
        policy.set_paused(arm, is_paused)

    assert policy.active_arms == sorted(set(range(200)) - {5}, key=lambda a: hash_counter(7, ~a))
    assert len(hashed_counters) < 20


async def read_pages(method, request):
    pages = []
    while not pages or request.page_token:
        pages.append(await method(request))
        request.page_token = pages[-1].next_page_token
        assert pages[-1].ByteSize() < DEFAULT_GRPC_MESSAGE_BYTES
    return pages


@pytest.mark.parametrize("large_field", ["metadata", "params"])
def test_trial_pages_fit_a_default_grpc_client(large_field):
    large_json = json.dumps({"text": "汉" * 20_000}, ensure_ascii=False)

    async def run_scenario():
        async with start_replica(":memory:") as replica:
            await create_study(replica, "s", params_json=large_json * (large_field == "params"))
            trials = await open_trials(replica, "s", count=120)
            metadata = large_json * (large_field == "metadata")
            results = [pb.Result(trial_id=t.id, reward=1, metadata_json=metadata) for t in trials]
            await replica.Report(pb.ReportRequest(study="s", results=results))
            pages = await read_pages(replica.ListTrials, pb.ListTrialsRequest(study="s"))
            assert [record.id for page in pages for record in page.trials] == [t.id for t in trials]

    asyncio.run(run_scenario())


def test_study_pages_fit_a_default_grpc_client():
    params_json = json.dumps({"text": "x" * 100_000})
    arm_count_by_study = {"a": 19, "b": 30, "c": 1, "d": 35}

    async def run_scenario():
        async with start_replica(":memory:") as replica:
            for name, arm_count in arm_count_by_study.items():
                await create_study(replica, name, map(str, range(arm_count)), params_json)
            pages = await read_pages(replica.ListStudies, pb.ListStudiesRequest())
            assert [study.name for page in pages for study in page.studies] == list("abcd")

    asyncio.run(run_scenario())
