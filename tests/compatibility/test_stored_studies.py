"""The current server reads and continues the studies that the release stored."""

import json
from collections import namedtuple

import pytest

from qomax.v1 import qomax_pb2 as pb
from tests.compatibility import scenario
from tests.compatibility.comparison import assert_matches_release, assert_studies_match
from tests.compatibility.databases import (
    FIXTURE_DIRECTORY,
    dump_database,
    execute_sql,
    get_schema_version,
    load_expected_results,
    load_fixture,
)
from tests.servers import Server, wait_until

STUDY_NAMES = [*scenario.POLICY_STUDIES, *scenario.OTHER_STUDIES]

Upgrade = namedtuple("Upgrade", "server studies expected")


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def upgrade(request, tmp_path_factory):
    """A server on a fixture, and its studies as they were before any test wrote to them."""
    directory = tmp_path_factory.mktemp("upgrade")
    db = str(directory / "qomax.db")
    if request.param == "postgres":
        db = request.getfixturevalue("postgres").create_database()
    expected = load_fixture(db)
    with Server(directory, db=db) as server:
        yield Upgrade(server, scenario.read_studies(server.create_stub()), expected)
        assert "damaged" not in server.log
        assert "Traceback" not in server.log


def import_file(server, name, path):
    return json.loads(server.run_cli("import", name, path, "--json").stdout)


def test_fixture_has_every_kind_of_stored_data(db):
    studies = load_fixture(db)["studies"]

    def select_values(query):
        return {value for (value,) in execute_sql(db, query)}

    assert get_schema_version(db) == 1
    assert studies.keys() == set(STUDY_NAMES)
    assert len(select_values("SELECT state FROM qomax_trials")) == 6
    assert select_values("SELECT kind FROM qomax_events") == {"best", "leader", "finished"}
    assert select_values("SELECT substr(name, 1, 1) FROM qomax_receipts") == set("nkui")
    assert len(select_values("SELECT study FROM qomax_snapshots")) == 2
    assert None in select_values("SELECT name FROM qomax_studies")
    # The rows of the abandoned imports and of the deleted study are stored, but not listed.
    listed_count = sum(len(study["history"]) for study in studies.values())
    unlisted_count = 6 * len(scenario.POLICY_STUDIES) + 6
    assert select_values("SELECT count(*) FROM qomax_trials") == {listed_count + unlisted_count}


def test_status_history_and_events_match_release(upgrade):
    assert_studies_match(upgrade.studies, upgrade.expected["studies"])


@pytest.mark.parametrize("name", STUDY_NAMES)
def test_study_continues_with_decisions_of_release(upgrade, name):
    responses = scenario.continue_study(upgrade.server.create_stub(), name)
    assert_matches_release(responses, upgrade.expected["continuations"][name], name)


def test_deleted_study_is_purged_and_name_is_reusable(upgrade):
    db = upgrade.server.db
    wait_until(lambda: not execute_sql(db, "SELECT 1 FROM qomax_studies WHERE study_name IS NULL"))
    query = "SELECT 1 FROM qomax_trials WHERE study_id NOT IN (SELECT id FROM qomax_studies)"
    assert not execute_sql(db, query)
    request = scenario.build_create_request(scenario.DELETED_STUDY)
    assert upgrade.server.create_stub().CreateStudy(request).created


@pytest.mark.parametrize("file_name", scenario.RESULT_FILES)
def test_file_that_release_imported_is_skipped(upgrade, tmp_path, file_name):
    (tmp_path / file_name).write_bytes(scenario.RESULT_FILES[file_name])
    counts = import_file(upgrade.server, "files", tmp_path / file_name)
    assert counts["imported"] == 0
    assert counts["skipped"] >= 2


def test_row_appended_to_file_that_release_imported_is_added(upgrade, tmp_path):
    (tmp_path / "in.csv").write_bytes(scenario.RESULT_FILES["comma.csv"] + b"svm,0.25,\n")
    counts = import_file(upgrade.server, "files", tmp_path / "in.csv")
    assert (counts["imported"], counts["skipped"]) == (1, 3)


@pytest.mark.parametrize("file_name", ["export.csv.gz", "export.jsonl.gz"])
def test_export_of_release_imports_every_result(shared_server, study_name, file_name):
    history = load_expected_results()["sqlite"]["studies"][scenario.EXPORTED_STUDY]["history"]
    expected_records = [
        {key: value for key, value in parse_record(record).items() if key != "id"}
        for record in history
        if record["state"] in (pb.TRIAL_STATE_COMPLETED, pb.TRIAL_STATE_FAILED)
    ]
    for record in expected_records:  # An export has microseconds.
        record["started"] = pytest.approx(record["started"], abs=2e-6, rel=0)
        record["finished"] = pytest.approx(record["finished"], abs=2e-6, rel=0)
    stub = shared_server.create_stub()
    arms = [*scenario.INITIAL_ARMS, scenario.ADDED_ARM]
    stub.CreateStudy(pb.CreateStudyRequest(study=study_name, arms=arms))

    counts = import_file(shared_server, study_name, FIXTURE_DIRECTORY / file_name)

    assert_matches_release(counts, {"imported": len(expected_records), "skipped": 0})
    records = scenario.convert_to_json(scenario.list_trials(stub, study_name))
    assert_matches_release(list(map(parse_record, records)), expected_records, "history")


def parse_record(record):
    """Wrap the parsed metadata in a tuple, so that an added key is a difference."""
    return record | {"metadata_json": (json.loads(record["metadata_json"] or "{}"),)}


def test_copy_moves_version_1_file_to_postgres(shared_server, postgres, tmp_path):
    source = str(tmp_path / "source.db")
    expected = load_fixture(source)
    target = postgres.create_database()
    original_dump = dump_database(source)

    shared_server.run_cli("copy", "--db", source, "--to", target)

    assert dump_database(source) == original_dump
    assert not list(tmp_path.glob(".qomax-*"))
    with Server(tmp_path, db=target) as server:
        stub = server.create_stub()
        assert_studies_match(scenario.read_studies(stub), expected["studies"])
        responses = scenario.continue_study(stub, "qomax-sda")
    assert_matches_release(responses, expected["continuations"]["qomax-sda"])


def test_backup_copies_version_1_file_without_migrating(shared_server, tmp_path):
    source = str(tmp_path / "source.db")
    backup = str(tmp_path / "backup.db")
    expected = load_fixture(source)
    original_dump = dump_database(source)

    shared_server.run_cli("backup", "--db", source, backup)

    assert dump_database(source) == original_dump
    assert dump_database(backup) == original_dump
    with Server(tmp_path, db=backup) as server:
        assert_studies_match(scenario.read_studies(server.create_stub()), expected["studies"])
