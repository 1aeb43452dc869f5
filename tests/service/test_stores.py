"""The store contract, tested through a real server on SQLite and on PostgreSQL."""

import itertools
import random
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import psycopg
import pytest

import qomax
from qomax.v1 import qomax_pb2 as pb
from qomax_server.policies import POLICIES, create_policy
from qomax_server.store.codec import decode_snapshot
from tests.servers import QOMAX, Server, wait_until

SPECIAL_NAMES = [
    'it\'s "quoted" \\ %s ? {a,b}',
    "日本語 🎲",
    "NULL",
    "; DROP TABLE qomax_trials; --",
]


@pytest.fixture
def server(tmp_path, db):
    with Server(tmp_path, db=db) as server:
        yield server


@pytest.fixture
def client(server):
    with server.create_client() as client:
        yield client


def execute_sql(db, statement, *params):
    if db.startswith("postgresql"):
        connection = psycopg.connect(db, autocommit=True)
        statement = statement.replace("?", "%s")
    else:
        connection = sqlite3.connect(db, autocommit=True)
    with closing(connection):
        cursor = connection.execute(statement, params)
        return cursor.fetchall() if cursor.description else None


def compute_reward(trial):
    return random.Random(trial.seed).paretovariate(1 + ord(trial.arm[0]) % 3)


def run_trials(study, trial_count, bulk_size=50):
    """Run `trial_count` trials, and return their arms."""
    arms = []
    while len(arms) < trial_count:
        trials = study.next_arms(bulk_size)
        study.report_many({trial.id: compute_reward(trial) for trial in trials})
        arms += [trial.arm for trial in trials]
    return arms


def test_all_data_is_unchanged_after_a_kill(server, client):
    rewards = [0.0, -1.7976931348623157e308, 5e-324, 0.1 + 0.2, float(2**63), -3.0]
    metadata = {"text": "a\0b\n'\"\\ 🎲", "big": 2**80, "nested": [{"x": None}], "rate": 1e-7}
    for name in SPECIAL_NAMES:
        study = client.create_study(
            name, {arm: {"of": arm} for arm in SPECIAL_NAMES}, seed=-(2**63)
        )
        for reward in rewards:
            trial = study.next_arm(key=name)
            assert trial.params == {"of": trial.arm}
            trial.report(reward, metadata)
        study.next_arm().fail("nul \0 and\nnewline %s ?")
        study.next_arm().release()
    expected_states = [(study.status(), list(study.history())) for study in client.list_studies()]

    server.restart()
    assert [
        (study.status(), list(study.history())) for study in client.list_studies()
    ] == expected_states
    assert {status.name for status, _ in expected_states} == set(SPECIAL_NAMES)
    for status, history in expected_states:
        assert [record.reward for record in history] == [*rewards, None, None]
        assert status.best.metadata == metadata
        assert history[-2].reason == "nul \ufffd and\nnewline %s ?"
        assert history[-1].state == "released"


def test_retried_requests_are_idempotent_across_a_restart(server, client):
    study = client.create_study("s", ["a", "b"])
    next_arm_request = pb.NextArmRequest(study="s", count=3, request_id="first")
    next_arm_response = server.create_stub().NextArm(next_arm_request)
    report_request = pb.ReportRequest(
        study="s",
        trial_id=next_arm_response.trials[0].id,
        reward=1,
        next=pb.NextArmRequest(request_id="next"),
    )
    report_response = server.create_stub().Report(report_request)
    status = study.status()

    server.restart()
    assert server.create_stub().NextArm(next_arm_request) == next_arm_response
    assert server.create_stub().Report(report_request) == report_response
    assert study.status() == status
    assert (status.completed, status.open) == (1, 3)


def delete_commits_before_snapshots(db):
    """Delete the commits that each snapshot covers, so that recovery requires the snapshot."""
    for (body,) in execute_sql(db, "SELECT body FROM qomax_snapshots"):
        snapshot = decode_snapshot(body)
        statement = "DELETE FROM qomax_changes WHERE study_id = ? AND sequence <= ? RETURNING 1"
        assert execute_sql(db, statement, snapshot.study_id, snapshot.sequence)


def delete_snapshots(db):
    execute_sql(db, "DELETE FROM qomax_snapshots")


def truncate_snapshots(db):
    execute_sql(db, "UPDATE qomax_snapshots SET body = substr(body, 1, 300)")


def clear_snapshot_bodies(db):
    execute_sql(db, "UPDATE qomax_snapshots SET body = ?", b"\0\0\0\0")  # The CRC-32 of no bytes.


@pytest.mark.parametrize(
    ("modify_database", "expects_warning"),
    [
        pytest.param(delete_commits_before_snapshots, False, id="intact"),
        pytest.param(delete_snapshots, False, id="missing"),
        pytest.param(truncate_snapshots, True, id="truncated"),
        pytest.param(clear_snapshot_bodies, True, id="empty"),
    ],
)
def test_restart_uses_an_intact_snapshot_or_else_the_journal(
    server, client, db, modify_database, expects_warning
):
    reference_study = client.create_study("x", list("abc"), seed=5)
    restarted_study = client.create_study("y", list("abc"), seed=5)
    expected_arms = run_trials(reference_study, 2500)
    arms_before_restart = run_trials(restarted_study, 1500)
    server.kill()
    assert execute_sql(db, "SELECT count(*) FROM qomax_snapshots") == [(2,)]
    modify_database(db)
    server.start()
    assert arms_before_restart + run_trials(restarted_study, 1000) == expected_arms
    assert restarted_study.status().rounds == reference_study.status().rounds
    assert ("The snapshot of study 'y' is damaged" in server.log) == expects_warning


def test_every_policy_selects_the_same_arms_in_the_server_and_standalone(server, client):
    studies = {
        name: client.create_study(name, list("abc"), policy=name, budget=2000, seed=3)
        for name in POLICIES
    }
    standalone_policies = {name: create_policy(name, 3, seed=3, budget=2000) for name in POLICIES}
    for step in range(80):
        if step in (8, 60):
            server.restart()
        for name, policy in standalone_policies.items():
            trials = studies[name].next_arms(25)
            arms = []
            while len(arms) < 25:
                for arm, count in policy.select_arms(25 - len(arms)):
                    policy.start_pulls(arm, count)
                    arms += [arm] * count
            assert [trial.arm for trial in trials] == ["abc"[arm] for arm in arms], name
            studies[name].report_many({trial.id: compute_reward(trial) for trial in trials})
            for arm in dict.fromkeys(arms):
                scores = [compute_reward(trial) for trial in trials if trial.arm == "abc"[arm]]
                policy.observe_scores(arm, scores, 0)
    assert all(study.status().finished for study in studies.values())


def test_concurrent_workers_create_one_study_and_respect_the_budget(server):
    def run_worker(_):
        with server.create_client() as client:
            client.create_study("race", ["a", "b"], budget=200).optimize(compute_reward)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_worker, range(8)))
    with server.create_client() as client:
        [study] = client.list_studies()
        history = list(study.history())
    assert len({record.seed for record in history}) == len(history) == 200


def test_deleted_study_leaves_no_rows_and_its_trial_ids_are_not_reused(client, db):
    study = client.create_study("s", ["a"])
    old_trial = study.next_arm()
    run_trials(study, 2500, bulk_size=500)
    client.delete_study("s")
    assert client.list_studies() == []
    wait_until(lambda: execute_sql(db, "SELECT count(*) FROM qomax_studies") == [(0,)])
    for table in ("trials", "changes", "events", "receipts", "snapshots", "settings"):
        assert execute_sql(db, f"SELECT count(*) FROM qomax_{table}") == [(0,)]

    client.create_study("s", ["a"]).next_arm()
    with pytest.raises(qomax.NotFound, match="trial_id"):
        old_trial.report(1)


def test_leases_expire_and_renew(server):
    with server.create_client(lease_seconds=2) as client:
        study = client.create_study("s", ["a"])
        renewed_trial = study.next_arm()
        abandoned_trial = study.next_arm(lease_seconds=3)
        wait_until(lambda: study.status().open < 2)
        state_by_id = {record.id: record.state for record in study.history()}
        assert state_by_id == {renewed_trial.id: "open", abandoned_trial.id: "expired"}


def test_voids_imports_and_updates_survive_a_restart(server, client):
    study = client.create_study("s", ["a", "b"], direction="minimize", budget=10)
    now = datetime.now(UTC)
    records = [
        qomax.Record(
            f"old-{index}", "b", "completed", index, None, {"n": index}, None, "", now, None, None
        )
        for index in range(1200)
    ]
    assert study.import_records(records) == 1200
    study.update(add_arms={"c": [1]}, pause_arms=["a", "b"], budget=20)
    voided_trial = study.next_arm()
    voided_trial.report(-99)
    study.void([voided_trial.id, next(study.history()).id])

    server.restart()
    assert study.import_records(records[1:]) == 0  # The voided one would be imported again.
    status = study.status()
    assert (status.completed, status.spent, status.budget) == (1199, 0, 20)
    assert status.best.metadata == {"n": 1}
    assert study.next_arm().params == [1]
    best_rewards = (event.reward for event in study.watch() if event.kind == "best")
    assert list(itertools.islice(best_rewards, 3)) == [0, -99, 1]


def test_newer_schema_is_rejected_and_not_modified(server, client, db, tmp_path):
    client.create_study("s", ["a"])
    server.kill()
    execute_sql(db, "UPDATE qomax_schema SET version = 99")
    command = [*QOMAX, "serve", "--db", db, "--listen", server.address, "--http", "off"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "schema version 99" in result.stderr
    assert execute_sql(db, "SELECT version, study_name FROM qomax_schema, qomax_studies") == [
        (99, "s")
    ]


@pytest.mark.parametrize("analyzed", [False, True])
def test_postgres_reads_few_rows_of_a_study_without_planner_statistics(
    postgres, tmp_path, analyzed
):
    db = postgres.create_database()
    trial_count = 5000

    def count_rows_read(action):
        """Return the rows that `action` reads. A backend flushes its statistics on exit."""
        execute_sql(db, "SELECT pg_stat_reset()")
        with Server(tmp_path, db=db) as server, server.create_client() as client:
            action(client)
        server_backends = (
            "FROM pg_stat_activity WHERE datname = current_database() AND application_name = ?"
        )
        wait_until(lambda: not execute_sql(db, f"SELECT 1 {server_backends}", "qomax"))
        return execute_sql(
            db,
            """SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)
                    + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)""",
        )[0][0]

    def populate_database(client):
        for table in "trials", "receipts":
            execute_sql(db, f"ALTER TABLE qomax_{table} SET (autovacuum_enabled = off)")
        if analyzed:
            run_trials(client.create_study("old", ["a", "b"]), trial_count)
            execute_sql(db, "ANALYZE")
        run_trials(client.create_study("new", ["a", "b"]), trial_count)
        execute_sql(
            db,
            """INSERT INTO qomax_receipts SELECT study_id, 'k:' || number, number, number + 1
               FROM qomax_trials
               WHERE study_id = (SELECT id FROM qomax_studies WHERE study_name = 'new')""",
        )

    def run_workload(client):
        run_trials(client.study("new"), 50, bulk_size=10)
        client.study("new").next_arms(10)

    def delete_study(client):
        client.delete_study("new")
        wait_until(
            lambda: not execute_sql(db, "SELECT 1 FROM qomax_studies WHERE study_name IS NULL")
        )

    count_rows_read(populate_database)
    # The first scan of the open trials reads the dead index entries, and marks them for skipping.
    execute_sql(
        db,
        """SET enable_seqscan = off; SET enable_bitmapscan = off;
           SELECT id FROM qomax_trials WHERE deadline IS NOT NULL""",
    )
    assert count_rows_read(run_workload) < trial_count
    assert count_rows_read(delete_study) < 20 * trial_count
