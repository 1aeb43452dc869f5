"""Write the fixtures in `v1/` with the release, and record its responses.

    python -m tests.compatibility.generate_fixtures RELEASE_CHECKOUT

RELEASE_CHECKOUT is a checkout of commit 84b384c. Use PostgreSQL 15, the oldest version that must
load the dump. Run this only to extend `scenario.py`, never to make a failing test pass.
"""

import argparse
import json
import lzma
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import grpc

from qomax.v1 import qomax_pb2 as pb
from tests.compatibility import scenario
from tests.compatibility.databases import (
    FIXTURE_DIRECTORY,
    execute_sql,
    get_schema_version,
    get_store_kind,
    restore_fixture,
)
from tests.compatibility.release import create_release_server
from tests.compatibility.scenario import list_trials, report_rewards, request_trials, run_trials
from tests.postgres import Postgres, find_postgres_directory
from tests.servers import wait_until

# The release saves a snapshot after 1,000 results.
_BULK_COUNTS_BY_STUDY = frozendict({"qomax-sda": [25] * 41, "extreme-hunter": [1350, 30, 30]})


def populate_policy_study(stub, name):
    def report_outcome(trial, **outcome):
        stub.Report(pb.ReportRequest(study=name, trial_id=trial.id, **outcome))

    def open_trial(**fields):
        return request_trials(stub, name, **fields).trials[0]

    run_trials(stub, name, [1] * 15 + [5] * 3)
    report_outcome(open_trial(), reward=0.1 + 0.2, metadata_json='{"note": "a,\\"b\\"\\n森"}')
    report_outcome(open_trial(), failure="=error; exit\ncode 1", metadata_json='{"code": [1, 2.5]}')
    report_outcome(open_trial(), reward=float("nan"))
    report_outcome(open_trial(), release=True)
    report_outcome(voided_failure := open_trial(), failure="voided failure")
    report_rewards(stub, name, [open_trial(key="completed-key")])
    scenario.import_trials(stub, name, "published")

    stub.UpdateStudy(scenario.build_update_request(name))
    run_trials(stub, name, [1] * 5 + [10])
    update = pb.UpdateStudyRequest(
        study=name, resume_arms=["svm"], pause_arms=[scenario.PAUSED_ARM]
    )
    if name == "tail-rank":
        update.no_budget = True
    else:
        update.budget = scenario.POLICY_STUDIES[name].get("budget", 2000) + 50
    stub.UpdateStudy(update)

    imported_id = list_trials(stub, name)[1].id
    voided_ids = [scenario.get_status(stub, name).best.id, voided_failure.id, imported_id]
    stub.VoidTrials(pb.VoidTrialsRequest(study=name, trial_ids=voided_ids))
    run_trials(stub, name, [*_BULK_COUNTS_BY_STUDY.get(name, [20]), 1, 1, 1])

    request_trials(stub, name, 2, lease_seconds=0.01)
    wait_until(lambda: not list_trials(stub, name, pb.TRIAL_STATE_OPEN))
    report_outcome(open_trial(key="released-key"), release=True)
    open_trial(key="open-key")
    request_trials(stub, name, 3, request_id="stored-request")
    with suppress(grpc.RpcError):
        scenario.import_trials(stub, name, "abandoned", last=False)


def populate_database(server, directory):
    stub = server.create_stub()
    for name in [*scenario.POLICY_STUDIES, *scenario.OTHER_STUDIES]:
        stub.CreateStudy(scenario.build_create_request(name))
    for name in scenario.POLICY_STUDIES:
        populate_policy_study(stub, name)
    for _ in range(40):
        trials = request_trials(stub, "time-cost").trials
        time.sleep(0.03 if trials[0].arm == "svm" else 0)
        report_rewards(stub, "time-cost", trials)
    run_trials(stub, "budget-reached", [1] * 12)
    run_trials(stub, "target-reached", [1] * 5)
    [trial] = request_trials(stub, "target-reached").trials
    stub.Report(pb.ReportRequest(study="target-reached", trial_id=trial.id, reward=-6))
    for file_name, content in scenario.RESULT_FILES.items():
        (directory / file_name).write_bytes(content)
        server.run_cli("import", "files", directory / file_name)


def kill_before_purge(server):
    """Delete a study, and kill the server before it removes that study's rows."""
    name = scenario.DELETED_STUDY
    while True:
        stub = server.create_stub()
        stub.CreateStudy(scenario.build_create_request(name))
        run_trials(stub, name, [5])
        request_trials(stub, name, key="open-key")
        stub.DeleteStudy(pb.DeleteStudyRequest(study=name))
        server.kill()
        query = "SELECT 1 FROM qomax_trials JOIN qomax_studies s ON s.id = study WHERE name IS NULL"
        if execute_sql(server.db, query):
            return
        server.start()


def dump_postgres(url):
    """Return plain SQL without psql's meta-commands, so that any client can execute it."""
    command = [find_postgres_directory() / "pg_dump", "--no-owner", "--rows-per-insert=1000", url]
    lines = subprocess.run(command, check=True, capture_output=True).stdout.splitlines(True)
    return b"".join(line for line in lines if not line.startswith((b"\\restrict", b"\\unrestrict")))


def write_fixture(name, content):
    (FIXTURE_DIRECTORY / name).write_bytes(lzma.compress(content, preset=9))


def generate_store_fixture(checkout, directory, db, restored_db):
    """Write the fixture for the store of `db`. Return the release's responses for a copy."""
    with create_release_server(checkout, directory, db) as server:
        if (version := get_schema_version(db)) != 1:
            raise SystemExit(f"{checkout} writes schema version {version}, not 1")
        populate_database(server, directory)
        kill_before_purge(server)
    if get_store_kind(db) == "postgres":
        write_fixture("postgres.sql.xz", dump_postgres(db))
    else:
        execute_sql(db, "PRAGMA wal_checkpoint(TRUNCATE)")
        write_fixture("sqlite.db.xz", Path(db).read_bytes())

    restore_fixture(restored_db)
    with create_release_server(checkout, directory, restored_db) as server:
        if get_store_kind(db) == "sqlite":
            for file_name in ("export.csv.gz", "export.jsonl.gz"):
                server.run_cli("export", scenario.EXPORTED_STUDY, FIXTURE_DIRECTORY / file_name)
        stub = server.create_stub()
        studies = scenario.read_studies(stub)
        continuations = {name: scenario.continue_study(stub, name) for name in studies}
    return {"studies": studies, "continuations": continuations}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release_checkout", type=Path)
    checkout = parser.parse_args().release_checkout
    with tempfile.TemporaryDirectory() as directory_name, Postgres() as postgres:
        directory = Path(directory_name)
        expected_results = {
            "sqlite": generate_store_fixture(
                checkout, directory, str(directory / "original.db"), str(directory / "restored.db")
            ),
            "postgres": generate_store_fixture(
                checkout, directory, postgres.create_database(), postgres.create_database()
            ),
        }
    write_fixture("expected.json.xz", json.dumps(expected_results).encode())


if __name__ == "__main__":
    main()
